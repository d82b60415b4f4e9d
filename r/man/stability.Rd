\name{stability}
\alias{stability}
\alias{validate}
\alias{full}
\alias{compare_methods}
\alias{explain}
\alias{report}
\title{Judge a finished search}
\description{\code{stability()} repeats the search on resampled subjects, \code{validate()}
cross-validates it, \code{full()} fits every candidate at once, and \code{compare_methods()} runs
the other methods. Each shares the result's folder and fits. \code{explain()} prints every test of
one effect, and \code{report()} opens the report.}
\usage{
stability(result, ..., quiet = FALSE)
validate(result, ..., quiet = FALSE)
full(result, ..., quiet = FALSE)
compare_methods(result, ..., quiet = FALSE)
explain(result, effect)
report(result, open = interactive())
}
\arguments{
\item{result}{From \code{\link{covstep}}.}
\item{\dots}{Options of the command, such as \code{replicates}, \code{folds} or \code{seed}.}
\item{quiet}{Whether to hide progress.}
\item{effect}{The name of an effect.}
\item{open}{Whether to show the report in a browser.}
}
\value{The four analyses give the result with their tables added. \code{explain()} gives its text
and \code{report()} the path, both invisibly.}
