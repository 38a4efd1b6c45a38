# Rscript grf.R JOB TREES OUT DATA...: run one job on each CSV, with two threads.
# GRF_SETTINGS may hold more arguments for the forest, as in "mtry=3, Y.hat=0".
# Appends each fit's estimates to OUT and prints the seconds that the fits took.
suppressPackageStartupMessages(library(grf))
arguments <- commandArgs(trailingOnly = TRUE)
job <- arguments[1]
trees <- as.integer(arguments[2])
settings <- eval(str2lang(sprintf("list(%s)", Sys.getenv("GRF_SETTINGS"))))
results <- list()
seconds <- 0

for (index in seq_len(length(arguments) - 3)) {
  table <- data.table::fread(arguments[3 + index], data.table = FALSE)
  covariates <- function(rows) as.matrix(rows[, grep("^x", names(rows))])
  train <- if (is.null(table$test)) table else table[table$test == 0, ]
  queries <- if (is.null(table$test)) NULL else covariates(table[table$test == 1, ])
  X <- covariates(train)
  # Neighbouring seeds share trees in grf, so they are spaced widely.
  fit <- function(forest, ...) {
    fixed <- list(num.trees = trees, num.threads = 2, seed = 100000 * index,
                  compute.oob.predictions = FALSE)
    do.call(forest, c(list(X, ...), fixed, settings))
  }
  # With every distinct time, grf's causal survival forest needs over 24 GB at 20,000 rows.
  grid <- if (nrow(X) > 10000) seq(0, 1, length.out = 100)
  score <- function(forest, ...) predict(forest, queries, num.threads = 2, ...)
  started <- proc.time()[["elapsed"]]
  if (job %in% c("weights", "predict")) {
    forest <- if (job == "weights") fit(regression_forest, train$y) else fit(causal_forest, train$y, train$w)
    started <- proc.time()[["elapsed"]]
  }
  found <- switch(job,
    causal = score(fit(causal_forest, train$y, train$w), estimate.variance = TRUE),
    causal_tuned = score(fit(causal_forest, train$y, train$w, tune.parameters = "all")),
    instrumental_tuned = score(fit(instrumental_forest, train$y, train$w, train$z, tune.parameters = "all")),
    instrumental_uncentred = score(fit(instrumental_forest, train$y, train$w, train$z, Y.hat = 0, W.hat = 0, Z.hat = 0)),
    instrumental_bags = score(fit(instrumental_forest, train$y, train$w, train$z, ci.group.size = 10), estimate.variance = TRUE),
    causal_uncentred = score(fit(causal_forest, train$y, train$w, Y.hat = 0, W.hat = 0)),
    survival = score(fit(survival_forest, train$y, train$d), failure.times = c(0.25, 0.5, 1)),
    survival_fast = score(fit(survival_forest, train$y, train$d, fast.logrank = TRUE), failure.times = c(0.25, 0.5, 1)),
    causal_survival = score(fit(causal_survival_forest, train$y, train$w, train$d, horizon = 1, failure.times = grid), estimate.variance = TRUE),
    causal_survival_fast = score(fit(causal_survival_forest, train$y, train$w, train$d, horizon = 1, failure.times = grid, fast.logrank = TRUE), estimate.variance = TRUE),
    predict = score(forest, estimate.variance = TRUE),
    regression = score(fit(regression_forest, train$y), estimate.variance = TRUE),
    instrumental = score(fit(instrumental_forest, train$y, train$w, train$z), estimate.variance = TRUE),
    probability = score(fit(probability_forest, factor(train$label)), estimate.variance = TRUE),
    multi_arm = score(fit(multi_arm_causal_forest, train$y, factor(train$arm)), estimate.variance = TRUE),
    linear = score(fit(lm_forest, train$y, cbind(train$r1, train$r2)), estimate.variance = TRUE),
    outcomes = score(fit(multi_regression_forest, cbind(train$y, train$y2))),
    quantile = score(fit(quantile_forest, train$y)),
    weights = list(predictions = sum(get_forest_weights(forest, num.threads = 2)))
  )
  seconds <- seconds + proc.time()[["elapsed"]] - started
  estimate <- as.vector(found$predictions)
  variance <- if (is.null(found$variance.estimates)) NA else as.vector(found$variance.estimates)
  results[[index]] <- data.frame(file = index - 1, estimate, std_error = sqrt(variance))
}
data.table::fwrite(do.call(rbind, results), arguments[3])
cat(seconds, "\n")
