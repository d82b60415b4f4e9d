# R with nlmixr2 and glmmTMB, the compilers that nlmixr2 needs at run time, and covstep from this checkout.
name: covstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - r-nlmixr2
  - r-lme4
  - r-lmertest
  - r-haven
  # glmmTMB is compiled against one version of TMB.
  - r-glmmtmb=1.1.14
  - r-tmb=1.9.19
  - r-cli
  - r-jsonlite
  - r-processx
  - r-testthat
  - rpy2>=3.6
  - c-compiler
  - cxx-compiler
  - fortran-compiler
  - make
  - pip
  - pip:
      - .
      - tox
