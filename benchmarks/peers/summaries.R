# Rscript summaries.R FOLDER: fit FOLDER/data.csv; write the fitted values and timed summaries.
suppressPackageStartupMessages(library(grf))
setwd(commandArgs(trailingOnly = TRUE)[1])
table <- data.table::fread("data.csv", data.table = FALSE)
X <- as.matrix(table[, grep("^x", names(table))])
forest <- causal_forest(X, table$y, table$w, num.trees = 200, min.node.size = 50, seed = 1,
                        clusters = if (anyDuplicated(table$cluster)) table$cluster,
                        sample.weights = table$weight, num.threads = 2)
data.table::fwrite(list(outcome_hat = forest$Y.hat, treatment_hat = forest$W.hat,
                        effect = predict(forest)$predictions), "fitted.csv")

timed <- function(summary, expression) {
  seconds <- system.time(found <- expression)[["elapsed"]]
  found <- if (is.matrix(found)) found[, 1:2] else t(unlist(found[1:2]))
  data.frame(summary, estimate = found[, 1], std_error = found[, 2], seconds)
}
averages <- lapply(c("all", "treated", "control", "overlap"), function(target) {
  timed(target, average_treatment_effect(forest, target.sample = target))
})
data.table::fwrite(rbind(
  do.call(rbind, averages),
  timed("projection", best_linear_projection(forest, X)),
  timed("calibration", test_calibration(forest)),
  timed("autoc", rank_average_treatment_effect(forest, X[, 1]))
), "summaries.csv")
