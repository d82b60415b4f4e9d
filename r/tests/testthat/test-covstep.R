trial <- function(subjects = 40) {
  set.seed(1)
  id <- rep(seq_len(subjects), each = 4)
  data <- data.frame(id, x = (1e6 + rnorm(subjects))[id], arm = factor(c(20, 3, 1), c(20, 3, 1))[id %% 3 + 1])
  eta <- data$x - 1e6 + (data$arm == "1") * 2 + rnorm(subjects, 0, 0.3)[id]
  transform(data, y = eta + rnorm(length(id)), count = rpois(length(id), exp(eta)))
}

test_that("a formula's factors keep their order, and its numbers their digits", {
  data <- trial()
  result <- covstep(y ~ (1 | id), c("x", "arm"), data, report = FALSE, quiet = TRUE)
  plain <- suppressWarnings(lme4::lmer(y ~ I(x - 1e6) + arm + (1 | id), data, REML = FALSE))
  expect_equal(result$loglik, as.numeric(logLik(plain)), tolerance = 1e-7)
  expect_equal(result$estimates$name[result$estimates$effect == "arm"], c("arm[3]", "arm[1]"))
  expect_output(print(result), "Selected: x, arm")
  expect_output(explain(result, "arm"), "arm is in the final model")
  expect_equal(nrow(stability(result, replicates = 3, quiet = TRUE)$stability_replicates), 3)
  expect_true(file.exists(report(result, open = FALSE)))
})

test_that("columns keep their types, and tables their text", {
  data <- transform(trial(), centre = sprintf("%03d", id %% 4), start = as.Date("2020-01-01") + id^2, id = sprintf("%03d", id))
  data$score <- haven::labelled_spss(ifelse(data$id < "004", 99, sin(data$x)), c(Refused = 99), na_values = 99)
  result <- covstep(y ~ start + (1 | id), c("centre", "score"), data, missing = "drop", report = FALSE, quiet = TRUE)
  plain <- suppressWarnings(lme4::lmer(y ~ start + (1 | id), data, REML = FALSE, subset = id > "003"))
  expect_equal(result$base_loglik, as.numeric(logLik(plain)), tolerance = 1e-7)
  expect_equal(result$comparisons[1, c("df", "test")], data.frame(df = 3, test = "F"))
  expect_equal(result$residuals$subject[1], "004")
})

test_that("an lmer fit gives an lmer fit, with the user's columns", {
  data <- transform(trial(), x = x - 1e6, noise = sin(id))
  power <- 3
  fit <- lme4::lmer(y ~ I(sin(id)^power) + noise + (1 | id), data)
  result <- covstep(fit, c("noise", "x"), report = FALSE, quiet = TRUE)
  expect_equal(result$selected, "x")
  plain <- update(fit, . ~ . - noise + x)
  expect_equal(logLik(result$final), logLik(plain), tolerance = 1e-6)
  expect_equal(logLik(update(result$final, . ~ . + arm)), logLik(update(plain, . ~ . + arm)), tolerance = 1e-6)
})

test_that("a glmer fit gives a glmmTMB fit, and progress shows", {
  data <- transform(trial(), x = x - 1e6)
  fit <- lme4::glmer(count ~ x + (1 | id), data, poisson)
  shown <- capture_messages(result <- covstep(fit, candidates("arm"), report = FALSE))
  expect_match(shown, "Step 1", all = FALSE)
  expect_s3_class(result$final, "glmmTMB")
  expect_equal(as.numeric(logLik(result$final)), as.numeric(logLik(update(fit, ~ . + arm))), tolerance = 1e-4)
})

test_that("an nlmixr2 model gives an nlmixr2 fit", {
  model <- function() {
    ini({
      tcl <- log(0.008)
      tv <- log(0.6)
      eta.cl ~ 0.1
      eta.v ~ 0.1
      prop.sd <- 0.15
    })
    model({
      cl <- exp(tcl + eta.cl)
      v <- exp(tv + eta.v)
      linCmt() ~ prop(prop.sd)
    })
  }
  data <- getExportedValue("nlmixr2data", "pheno_sd")
  result <- covstep(model, candidates("v", "WT"), data, jobs = 1, report = FALSE, quiet = TRUE)
  expect_equal(result$selected, "v~power(WT)")
  expect_s3_class(result$final, "nlmixr2FitCore")
  expect_equal(result$loglik, -456.2789, tolerance = 1e-4)
})

test_that("bad input is an error with covstep's message", {
  expect_error(covstep(y ~ (1 | id), "{x}z", trial()), "no column '\\{x\\}z'", class = "covstep_error")
  expect_error(covstep(y ~ (1 | id), "x", trial(), methd = "scm"), "Did you mean", class = "covstep_error")
})

test_that("an interrupt stops the command, and the same call resumes", {
  data <- cbind(trial(300), matrix(rnorm(1200 * 60), 1200, dimnames = list(NULL, paste0("z", 1:60))))
  search <- function() covstep(y ~ (1 | id), c("x", paste0("z", 1:60)), data, enter = 0.3, stay = 0.3, report = FALSE)
  leave <- function(m) if (grepl("Step 1", conditionMessage(m))) stop("interrupted") else invokeRestart("muffleMessage")
  expect_error(withCallingHandlers(search(), message = leave), "interrupted")
  path <- jsonlite::read_json(file.path(suppressMessages(search())$folder, "result.json"))
  expect_gt(path$fits$reused, 60)
  expect_gt(path$fits$new, 0)
})
