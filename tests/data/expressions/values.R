# Usage: values.R FOLDER. Evaluates each line of expressions.txt on data.csv, and writes a line of
# values for each: its kind, and its cells.
library(splines)
setwd(commandArgs(trailingOnly = TRUE))
data <- read.csv("data.csv")
describe <- function(text) {
  value <- tryCatch(suppressWarnings(eval(str2lang(text), data)), error = function(e) NULL)
  kind <- if (is.factor(value)) "factor" else if (is.character(value)) "text" else
    if (is.logical(value)) "logical" else if (is.numeric(value)) "number" else "error"
  cells <- if (kind %in% c("factor", "text")) as.character(value) else sprintf("%.17g", as.numeric(value))
  paste(c(kind, cells), collapse = "\t")
}
writeLines(vapply(readLines("expressions.txt"), describe, ""), "values.txt")
