\name{covstep}
\alias{covstep}
\alias{candidates}
\alias{print.covstep}
\title{Search for the covariates of a mixed-effects model}
\description{Runs the covstep command, with this session's R and library, and reads its result.
After an interrupt the same call resumes. Bad input is an error of class \code{covstep_error}.}
\usage{
covstep(model, candidates, data = NULL, ..., out = NULL, quiet = FALSE)
candidates(parameters, covariates, ...)
}
\arguments{
\item{model}{An nlmixr2 model or fit, a glmmTMB or lme4 fit, or a formula.}
\item{candidates}{Names of effects, or blocks from \code{candidates()} joined with \code{c()}.}
\item{data}{A data frame or a file. A fit brings its own.}
\item{\dots}{For \code{covstep()}, any key of a plan's \code{[search]}, \code{[data]} or
\code{[model]} table, such as \code{method} or \code{family}, and \code{jobs}. For
\code{candidates()}, any other key of a block, such as \code{forms} or \code{forced}.}
\item{out}{The run folder. By default it is temporary, and ends with the session.}
\item{quiet}{Whether to hide progress.}
\item{parameters}{The parameters of an nlmixr2 model; or, if given alone, names of effects.}
\item{covariates}{Columns of the data.}
}
\value{A list with \code{selected}, \code{complete}, \code{diagnostics} and the rest of the run's
\file{result.json}; each of its tables, such as \code{comparisons} and \code{estimates}, as a data
frame; and \code{final}, an ordinary nlmixr2, lmer or glmmTMB fit. A formula with normal errors is fitted
without R, and has a \code{final} only with \code{backend = "glmmtmb"}.}
\seealso{\code{\link{stability}}, \code{\link{install_covstep}}}
\examples{
\dontrun{
result <- covstep(fit, candidates(c("cl", "v"), c("WT", "AGE")), method = "scm")
result$final
}
}
