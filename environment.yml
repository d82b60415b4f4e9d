# R with nlmixr2, the compilers that it needs at run time, and covstep from this checkout.
name: covstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - r-nlmixr2=5
  - r-nlmixr2est=5
  - r-lme4
  - rpy2>=3.6
  - c-compiler
  - cxx-compiler
  - fortran-compiler
  - make
  - pip
  - pip:
      - .
      - tox
