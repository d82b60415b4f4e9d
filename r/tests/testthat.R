testthat::test_check("covstep")
