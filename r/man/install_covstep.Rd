\name{install_covstep}
\alias{install_covstep}
\title{Install the covstep command}
\description{Installs it into a Python environment of its own, under
\code{tools::R_user_dir("covstep")}. The command is looked for in the option
\code{covstep.command} or the variable \env{COVSTEP_COMMAND}, then on the \env{PATH}, then there.}
\usage{install_covstep(source = ".", python = "python3")}
\arguments{
\item{source}{A clone of covstep.}
\item{python}{Python 3.11 or later.}
}
\value{The command's path, invisibly.}
