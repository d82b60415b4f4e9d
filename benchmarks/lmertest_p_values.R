# Usage: lmertest_p_values.R DATA.csv FORMULA. Prints Satterthwaite's p for x0 in each study.
suppressMessages(library(lmerTest))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
formula <- as.formula(paste(arguments[2], "+ x0"))
p_value <- function(study) anova(suppressWarnings(suppressMessages(lmer(formula, study))))["x0", "Pr(>F)"]
cat(vapply(split(data, data$study), p_value, 0))
