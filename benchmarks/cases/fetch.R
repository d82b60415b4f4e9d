# Writes each case's data.csv from the R package that holds it. Run from the project's root.
write_case <- function(data, name) {
  write.csv(data, file.path("benchmarks/cases", name, "data.csv"), row.names = FALSE)
}

columns <- c("ID", "TIME", "AMT", "RATE", "EVID", "MDV", "DV", "AGE", "SEX", "WT", "HT")
both <- nlmixr2data::mavoglurant
first <- both[both$OCC == 1, columns]
write_case(first, "mavoglurant")
# The second occasion starts afresh, at time 0.
write_case(transform(both[c(columns, "OCC")], EVID = ifelse(EVID == 1 & OCC == 2, 4, EVID)), "occasions")

# Ten copies of each subject, with noise. Only the first keeps its covariates, so that the search
# is about as long as that of one copy.
set.seed(1)
copies <- lapply(0:9, function(copy) {
  ids <- unique(first$ID)
  donor <- match(if (copy) sample(ids) else ids, first$ID)[match(first$ID, ids)]
  first[c("AGE", "SEX", "WT", "HT")] <- first[donor, c("AGE", "SEX", "WT", "HT")]
  transform(first, ID = ID + 10000 * copy, DV = DV * exp(rnorm(length(DV), 0, 0.05)))
})
write_case(do.call(rbind, copies), "mavoglurant-x10")

write_case(nlmixr2data::warfarin, "warfarin")
write_case(nlmixr2data::theo_md, "theophylline")
write_case(transform(nlmixr2data::nimoData, CYCLE = OCC), "nimotuzumab")
write_case(subset(lme4::InstEval, dept %in% c(5, 7, 10)), "insteval")
write_case(lme4::InstEval, "insteval-all")
pupils <- as.data.frame(nlme::MathAchieve)
write_case(merge(pupils[names(pupils) != "MEANSES"], nlme::MathAchSchool), "schools")
