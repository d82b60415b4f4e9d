# The median CPU seconds of one plain rxSolve() of a study by large_studies.py's design "oral".
suppressMessages(library(rxode2))
study <- read.csv(file.path(commandArgs(TRUE), "pk.csv"), na.strings = ".")
study <- study[c("ID", "TIME", "EVID", "AMT", "ADDL", "II")]
model <- rxode2({
  d/dt(gut) <- -gut
  d/dt(blood) <- gut - (cl + q) * blood / v + q * tissue / vp
  d/dt(tissue) <- q * (blood / v - tissue / vp)
  cp <- blood / v
})
values <- c(cl = 5, v = 60, q = 8, vp = 150)
seconds <- function() {
  used <- system.time(rxSolve(model, values, study, cores = 1, rtol = 1e-7, atol = 1e-9, hmax = 0))
  used[["user.self"]] + used[["sys.self"]]
}
cat(median(c(seconds(), seconds(), seconds())))
