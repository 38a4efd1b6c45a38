"""The forests as scikit-learn estimators."""

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from cases import trial
from grf_pipeline import (
    ProbabilityForest,
    QuantileForest,
    RegressionForest,
)


def test_works_in_a_scikit_learn_search():
    X, y, _ = trial()
    pipeline = make_pipeline(StandardScaler(), RegressionForest(n_estimators=20))
    search = GridSearchCV(pipeline, {"regressionforest__min_node_size": np.array([5, 400])}, cv=2)
    assert search.fit(X, y).best_params_ == {"regressionforest__min_node_size": 5}


NOT_APPLICABLE = {
    "check_sample_weight_equivalence_on_dense_data": "a weight does not change who is sampled",
    "check_supervised_y_2d": "several outcomes are welcome",
    "check_fit1d": "a lone column is one covariate",
    "check_fit2d_predict1d": "a lone column is one covariate",
    "check_dtype_object": "it wants NumPy's own error for a stray object; ours names the row",
    "check_estimators_empty_data_messages": "it wants scikit-learn's wording",
    "check_n_features_in_after_fitting": "it wants scikit-learn's wording",
}


@pytest.mark.parametrize("kind", [RegressionForest, QuantileForest, ProbabilityForest])
def test_the_scikit_learn_checks_that_apply(kind):
    found = check_estimator(
        kind(n_estimators=20), expected_failed_checks=NOT_APPLICABLE, on_skip=None
    )
    assert sum(check["status"] == "passed" for check in found) > 30
