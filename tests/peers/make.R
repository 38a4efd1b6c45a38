# Rscript make.R DATA OUTPUT ROWS SEEDS TREES ONLY: grf's answers as JSON. make.py runs it.
suppressPackageStartupMessages(library(grf))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
rows <- seq_len(as.integer(arguments[3]))
seeds <- as.integer(arguments[4])
trees <- as.integer(arguments[5])
train <- data[rows, ]
covariates <- as.matrix(data[c("x0", "x1", "x2", "x3")])
times <- c(0.25, 0.5, 1)
exact <- list()

# Summaries of one causal forest for each design, with the fitted values that they start from.

designs <- list(
  plain = list(),
  weighted = list(sample.weights = train$weight),
  clustered = list(clusters = train$school),
  both = list(sample.weights = train$weight, clusters = train$school)
)
for (design in names(designs)) {
  X <- covariates[rows, ]
  forest <- do.call(causal_forest, c(
    list(X, train$y, train$w, num.trees = trees, num.threads = 1, seed = 1), designs[[design]]
  ))
  coefficients <- function(table) unclass(table)[, 1:4]
  rate <- function(priority, target) {
    rank_average_treatment_effect(forest, priority, target = target, R = 0)
  }
  found <- list(
    outcome_hat = forest$Y.hat,
    treatment_hat = forest$W.hat,
    effect = predict(forest, num.threads = 1)$predictions,
    scores = get_scores(forest),
    subset = t(average_treatment_effect(forest, subset = train$x0 > 0.5)),
    projection = coefficients(best_linear_projection(forest, X[, 1:2])),
    overlap_projection = coefficients(
      best_linear_projection(forest, X[, 1:2], target.sample = "overlap")
    ),
    calibration = coefficients(test_calibration(forest))
  )
  for (target in c("all", "treated", "control", "overlap")) {
    found[[target]] <- t(average_treatment_effect(forest, target.sample = target))
  }
  for (priority in c("x0", "label")) {
    autoc <- rate(train[[priority]], "AUTOC")
    found[[paste0("rate_", priority)]] <- c(autoc$estimate, rate(train[[priority]], "QINI")$estimate)
    found[[paste0("toc_", priority)]] <- autoc$TOC$estimate
  }
  exact[paste("summary", design, names(found), sep = "/")] <- found
}

# Estimates as a matrix: a row for each query and a column for each parameter.

answer <- function(forest, queries, errors = FALSE, ...) {
  found <- if (errors) {
    predict(forest, queries, num.threads = 1, estimate.variance = TRUE, ...)
  } else {
    predict(forest, queries, num.threads = 1, ...)
  }
  shaped <- function(values) matrix(values, NROW(values))
  c(
    list(estimate = shaped(found$predictions)),
    if (errors) list(std_error = sqrt(shaped(found$variance.estimates)))
  )
}

# Single trees. With every row, one covariate and no honesty, nothing is left to chance.

tree <- function(kind, ..., column = "x0", min.node.size = 20, predicting = list()) {
  X <- as.matrix(train[column])
  settings <- list(num.trees = 1, sample.fraction = 1, honesty = FALSE, ci.group.size = 1,
                   min.node.size = min.node.size, num.threads = 1, seed = 1)
  forest <- do.call(kind, c(list(X, ...), settings[names(settings) %in% names(formals(kind))]))
  do.call(answer, c(list(forest, X), predicting))$estimate
}
single <- with(train, list(
  regression = tree(regression_forest, y),
  weighted = tree(regression_forest, y, sample.weights = weight),
  blanks = tree(regression_forest, y, column = "gappy"),
  balanced = tree(regression_forest, y, alpha = 0.2),
  two_outcomes = tree(multi_regression_forest, scale(cbind(y, y_arm))),
  probability = tree(probability_forest, factor(label), min.node.size = 100),
  quantile = tree(quantile_forest, y_spread, min.node.size = 100,
                  quantiles = c(0.1001, 0.5001, 0.9001)),
  causal = tree(causal_forest, y, w, Y.hat = 2 * x1, W.hat = propensity),
  causal_weighted = tree(causal_forest, y, w, Y.hat = 2 * x1, W.hat = propensity,
                         sample.weights = weight),
  dose = tree(causal_forest, y_dose, dose, Y.hat = 2 * x1, W.hat = x1),
  multi_arm = tree(multi_arm_causal_forest, y_arm, factor(arm), Y.hat = 2 * x1,
                   W.hat = c(0.4, 0.3, 0.3)),
  instrumental = tree(instrumental_forest, y_taken, taken, z, Y.hat = 2 * x1, W.hat = 0.5,
                      Z.hat = 0.5),
  # Survival splits differ by design, so these trees are a single leaf.
  kaplan_meier = tree(survival_forest, time, event, min.node.size = 1000,
                      predicting = list(failure.times = times)),
  nelson_aalen = tree(survival_forest, time, event, min.node.size = 1000, sample.weights = weight,
                      prediction.type = "Nelson-Aalen", predicting = list(failure.times = times))
))
exact[paste0("tree/", names(single))] <- single

# Whole forests. `fit` grows one on the training rows, and `Q` holds the queries.

averaged <- function(forest, Q) {
  average <- average_treatment_effect(forest)
  average <- if (is.data.frame(average)) as.matrix(average[1:2]) else t(average)
  c(answer(forest, Q, TRUE), list(average = t(average[, 1]), average_std_error = t(average[, 2])))
}
banded <- function(X) trunc(3 * X[, "x1", drop = FALSE])
cases <- with(train, list(
  regression = function(fit, Q) answer(fit(regression_forest, y), Q, TRUE),
  out_of_bag = function(fit, Q) {
    found <- answer(fit(regression_forest, y, clusters = school), NULL, TRUE)
    lapply(found, head, nrow(Q))
  },
  probability = function(fit, Q) answer(fit(probability_forest, factor(label)), Q, TRUE),
  probability_large_nodes = function(fit, Q) {
    answer(fit(probability_forest, factor(label), min.node.size = 20), Q, TRUE)
  },
  quantile = function(fit, Q) answer(fit(quantile_forest, y_spread), Q),
  causal = function(fit, Q) answer(fit(causal_forest, y, w), Q, TRUE),
  trial = function(fit, Q) {
    forest <- fit(causal_forest, y, w, W.hat = propensity, clusters = school,
                  sample.weights = weight)
    averaged(forest, Q)
  },
  dose = function(fit, Q) answer(fit(causal_forest, y_dose, dose), Q, TRUE),
  multi_arm = function(fit, Q) {
    averaged(fit(multi_arm_causal_forest, y_arm, factor(arm), W.hat = c(0.4, 0.3, 0.3)), Q)
  },
  instrumental = function(fit, Q) answer(fit(instrumental_forest, y_taken, taken, z), Q, TRUE),
  linear = function(fit, Q) answer(fit(lm_forest, y_dose, cbind(dose, other)), Q, TRUE),
  survival = function(fit, Q) answer(fit(survival_forest, time, event), Q, failure.times = times),
  causal_survival = function(fit, Q) {
    averaged(fit(causal_survival_forest, time, w, event, W.hat = propensity, horizon = 1), Q)
  },
  survival_banded = function(fit, Q) {
    answer(fit(survival_forest, time, event, recode = banded), banded(Q), failure.times = times)
  },
  causal_survival_banded = function(fit, Q) {
    forest <- fit(causal_survival_forest, time, w, event, W.hat = propensity, horizon = 1,
                  recode = banded)
    averaged(forest, banded(Q))[c("average", "average_std_error")]
  }
))
cases <- cases[grepl(arguments[6], names(cases))]

# grf puts a threshold on the left of two rows, and we put it midway. So half of the seeds see the
# covariates negated, which moves grf's thresholds to the right, and the mean leans neither way.
forests <- lapply(cases, function(case) {
  lapply(1:2, function(side) {
    X <- c(1, -1)[side] * covariates
    lapply(seq(side, seeds, by = 2), function(seed) {
      # Neighbouring seeds share trees in grf, so they are spaced widely.
      fit <- function(kind, ..., recode = identity) {
        kind(recode(X[rows, ]), ..., num.trees = trees, num.threads = 1, seed = 100000 * seed)
      }
      case(fit, X[-rows, ])
    })
  })
})

versions <- list(R = as.character(getRversion()), grf = as.character(packageVersion("grf")),
                 sandwich = as.character(packageVersion("sandwich")))
jsonlite::write_json(list(exact = exact, forests = forests, versions = versions), arguments[2],
                     digits = I(17), auto_unbox = TRUE)
