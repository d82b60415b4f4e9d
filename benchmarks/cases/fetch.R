# Writes each case's data.csv from the R package that holds it. Run from the project's root.
mavoglurant <- subset(nlmixr2data::mavoglurant, OCC == 1,
                      c(ID, TIME, AMT, RATE, EVID, MDV, DV, AGE, SEX, WT, HT))
write.csv(mavoglurant, "benchmarks/cases/mavoglurant/data.csv", row.names = FALSE)
write.csv(subset(lme4::InstEval, dept %in% c(5, 7, 10)), "benchmarks/cases/insteval/data.csv",
          row.names = FALSE)
