"""Forests against NumPy twins built from their exported trees, and against known truth."""

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from scipy.stats import norm
from sklearn.tree import DecisionTreeClassifier

from cases import trial
from grf_kernels.grow.sampling import FILLS, GROWS, SAMPLED
from grf_pipeline import (
    CausalForest,
    EstimationWarning,
    InstrumentalForest,
    LinearModelForest,
    MultiArmCausalForest,
    ProbabilityForest,
    QuantileForest,
    RegressionForest,
)
from grf_pipeline.runtime.context import Context
from grf_pipeline.weightings.base import Queries
from grf_pipeline.weightings.forest import blocks


@pytest.fixture
def roles(monkeypatch):
    """Each block's roles, in order when a fit has one thread."""
    drawn, draw = [], blocks._draw_roles
    monkeypatch.setattr(
        blocks, "_draw_roles", lambda *a: drawn.append(draw(*a).copy()) or drawn[-1]
    )
    return drawn


def leaf_shares(forest, X, queries, roles):
    """(queries, trees, n): 1/|leaf| for the honest rows that share the query's leaf."""
    together = forest.apply(queries)[:, :, None] == forest.apply(X).T[None]
    together &= np.vstack(roles) & FILLS > 0
    return together / np.maximum(together.sum(axis=2, keepdims=True), 1)


@pytest.mark.parametrize("prune", [True, False])
def test_alpha_estimates_and_variances_follow_from_the_trees(roles, prune):
    (X, y, w), random = trial(), np.random.default_rng(1)
    z, s, queries = w + random.normal(size=500), random.uniform(0.5, 2, 500), X[:7] + 0.1
    forest = InstrumentalForest(
        n_estimators=120,
        bag_size=3,
        sample_fraction=0.4,
        prune_leaves=prune,
        min_node_size=2,
        n_jobs=1,
        adaptive=False,
    )
    known = {"outcome_hat": X[:, 1], "treatment_hat": 0.5, "instrument_hat": 0}
    forest.fit(X, y, treatment=w, instrument=z, sample_weight=s, **known)
    table, weights = forest.estimate(queries), forest.weights(queries).toarray()
    for query, shares in enumerate(leaf_shares(forest, X, queries, roles)):
        votes = shares.any(axis=1)
        alpha = shares[votes].mean(axis=0)
        yc, wc, zc = (v - np.average(v, weights=alpha * s) for v in (y - X[:, 1], w, z))
        effect = (alpha * s) @ (zc * yc) / ((alpha * s) @ (zc * wc))
        u = shares @ (s * zc * (yc - effect * wc)) / ((alpha * s) @ (zc * wc))
        bags = u.reshape(-1, 3)[votes.reshape(-1, 3).all(axis=1)]
        between = np.mean(bags.mean(axis=1) ** 2)
        noise = (np.mean(bags**2) - between) / 2
        excess, spread = between - noise, max(between, noise) * np.sqrt(2 / len(bags))
        variance = excess + spread * norm.pdf(excess / spread) / norm.cdf(excess / spread)
        np.testing.assert_allclose(weights[query], alpha, atol=1e-14)
        assert table.estimate[query] == pytest.approx(effect, rel=1e-10)
        assert table.std_error[query] == pytest.approx(np.sqrt(variance), rel=1e-9)
    assert (forest.apply(queries) >= 0).all() == prune


def test_bags_share_a_half_sample_and_clusters_never_straddle(roles):
    X, y, _ = trial(n=606)
    cluster = np.arange(606) % 101
    RegressionForest(
        n_estimators=40, bag_size=20, sample_fraction=0.2, honesty_fraction=0.7, n_jobs=1
    ).fit(X, y, cluster=cluster)
    drawn = np.vstack(roles).reshape(2, 20, 6, 101)
    assert (drawn == drawn[:, :, :1]).all()
    units = drawn[:, :, 0]
    assert set((units & GROWS > 0).sum(axis=2).ravel()) == {14}
    assert set((units & FILLS > 0).sum(axis=2).ravel()) == {6}
    assert not ((units & GROWS > 0) & (units & FILLS > 0)).any()
    assert set(units.any(axis=1).sum(axis=1)) <= {48, 49, 50}


def test_equalised_clusters_count_once_each(roles):
    cluster = np.repeat(np.arange(200), [2, 38] * 100)
    y, X = (cluster % 2 == 0).astype(float), np.zeros((4000, 1))
    by_row = RegressionForest(n_estimators=200).fit(X, y, cluster=cluster)
    roles.clear()
    by_cluster = RegressionForest(n_estimators=200, equalize_cluster_weights=True).fit(
        X, y, cluster=cluster
    )
    assert by_row.predict(X[:1]) == pytest.approx(0.05, abs=0.01)
    assert by_cluster.predict(X[:1]) == pytest.approx(0.5, abs=0.02)
    assert set((np.vstack(roles) > SAMPLED).sum(axis=1)) == {200}
    query, row = by_cluster.weights().nonzero()
    assert (cluster[query] != cluster[row]).all()


def test_honest_outcomes_do_not_move_the_splits(roles):
    X, y, _ = trial()
    forest = RegressionForest(n_estimators=1, bag_size=1)
    before = forest.fit(X, y).tree_table(0)
    after = forest.fit(X, np.where(roles[0][0] & GROWS, y, 50 * y[::-1])).tree_table(0)
    assert len(before) > 10
    pd.testing.assert_frame_equal(before, after)


def test_a_threshold_sits_midway_by_rank(roles):
    x = np.arange(200.0) ** 2
    forest = RegressionForest(n_estimators=1, bag_size=1, sample_fraction=0.2).fit(
        x[:, None], x > x[99]
    )
    growing = np.flatnonzero(roles[0][0] & GROWS)
    middle = (growing[growing <= 99].max() + growing[growing > 99].min()) // 2
    assert forest.tree_table(0).threshold[0] == x[middle]


@pytest.mark.parametrize("prune", [True, False])
def test_rules_reproduce_the_leaves(prune):
    X, y, _ = trial()
    X = X.round(1)
    X[np.random.default_rng(0).random(X.shape) < 0.2] = np.nan
    y = y + 3 * np.isnan(X[:, 2])
    forest = RegressionForest(n_estimators=40, prune_leaves=prune).fit(X, y)
    queries = np.vstack([X[:60], X[:60] + 0.03, np.full((1, 4), 99), np.full((1, 4), -99)])
    for tree in (0, 1, 39):
        program = (
            forest.tree_rules(tree)
            .replace(" is not missing", " > -inf")
            .replace(" is missing", " is None")
        )
        lines = []
        for line in program.splitlines():
            indent, *words = line.replace("  ", "\t").split(" ")
            if indent.endswith("leaf"):
                lines.append(f"{indent[:-4]}leaf = {words[0]}")
            else:
                name, blank = words[0], words[-1] in ("missing:", "None:")
                test = "False" if "None:" in words else " ".join(words[:3]).rstrip(":")
                lines.append(f"{indent} ({blank} if {name} != {name} else {test}):")
        for query, leaf in zip(queries, forest.apply(queries)[:, tree], strict=True):
            scope = {"inf": np.inf} | {f"x{j}": value for j, value in enumerate(query)}
            exec("\n".join(lines), scope)
            assert scope["leaf"] == leaf


def test_neighbouring_seeds_share_no_trees():
    X, y, _ = trial()
    forests = [RegressionForest(n_estimators=60, random_state=seed).fit(X, y) for seed in (0, 1, 2)]
    assert len({forest.tree_rules(tree) for forest in forests for tree in range(60)}) == 180


def test_more_trees_and_other_blocks_keep_the_first_trees():
    X, y, _ = trial()
    few, many = (RegressionForest(n_estimators=trees).fit(X, y) for trees in (40, 1200))
    np.testing.assert_array_equal(few.apply(X), many.apply(X)[:, :40])


def test_noise_columns_are_used_alike_even_when_they_tie():
    random = np.random.default_rng(0)
    X, y = np.tile(random.normal(size=(300, 1)), 6), random.normal(size=300)
    forest = RegressionForest(n_estimators=200, mtry=3).fit(X, y)
    used = pd.concat(forest.tree_table(tree) for tree in range(200)).covariate.value_counts(
        normalize=True
    )
    np.testing.assert_allclose(used, np.full(6, 1 / 6), atol=0.025)


def test_only_a_covariates_order_matters_and_columns_match_by_name():
    X, y, w = trial()
    X = pd.DataFrame(X, columns=list("abcd"))
    plain, bent = (
        CausalForest(n_estimators=50, adaptive=False).fit(table, y, treatment=w)
        for table in (X, np.exp(X))
    )
    np.testing.assert_array_equal(plain.predict(), bent.predict())
    np.testing.assert_array_equal(plain.predict(X[list("dcba")].assign(e="x")), plain.predict(X))


def test_a_tiny_penalty_is_a_tiny_penalty():
    X, y, w = trial()
    found = [
        CausalForest(n_estimators=20, imbalance_penalty=penalty).fit(X, y, treatment=w).predict(X)
        for penalty in (0, 1e-100)
    ]
    np.testing.assert_array_equal(*found)


def test_when_all_trees_agree_the_error_is_zero():
    X, _, _ = trial()
    with pytest.warns(EstimationWarning, match="100% of the trees never split"):
        table = RegressionForest(n_estimators=100).fit(X, np.full(500, 0.1)).estimate()
    assert (table.estimate == 0.1).all()
    assert (table.std_error < 1e-15).all()


def test_rows_that_cannot_be_estimated_say_why():
    X, y, w = trial()
    with pytest.warns(EstimationWarning, match="250 of 500 rows have no estimate"):
        table = RegressionForest(n_estimators=2).fit(X, y).estimate()
    assert table.groupby("status").estimate.count().to_dict() == {
        "no_neighbours": 0,
        "no_std_error": 250,
    }
    x = np.linspace(-1, 1, 500)
    untreated = CausalForest(n_estimators=100, stabilize_splits=False, min_child_fraction=0.2)
    untreated.fit(x[:, None], y, treatment=w * (x > 0.5), treatment_hat=(x + 1) / 4)
    table = untreated.estimate([[-0.9], [0.9]])
    assert list(table.status) == ["singular", "ok"]
    assert table.estimate.isna().tolist() == [True, False]


def test_blanks_first_seen_in_queries_are_counted():
    X, y, _ = trial()
    forest = RegressionForest(n_estimators=20).fit(X, y)
    with pytest.warns(EstimationWarning, match="'x1' is blank in 1 query row"):
        blank = forest.predict([[0, np.nan, 0, 0]])
    assert blank == forest.predict([[0, -1e9, 0, 0]])


@pytest.mark.parametrize(
    "options", [{"sampling": "bootstrap"}, {"honesty": False}, {"bag_size": 1}]
)
def test_no_intervals_where_the_theory_gives_none(options):
    X, y, _ = trial()
    with pytest.warns(EstimationWarning, match="no standard errors or intervals: the"):
        table = RegressionForest(n_estimators=60, **options).fit(X, y).estimate()
    assert table.estimate.notna().all()
    assert table[["std_error", "ci_low", "ci_high"]].isna().all().all()


def test_a_bootstrap_tree_without_honesty_is_a_gini_tree(roles):
    X, y, _ = trial()
    X = X[:, :1].astype(np.float32)
    labels = np.array(["low", "mid", "high"])[np.digitize(y, [0, 1.5])]
    options = {
        "sampling": "bootstrap",
        "honesty": False,
        "min_child_fraction": 0,
        "min_node_size": 60,
    }
    forest = ProbabilityForest(n_estimators=1, **options).fit(X, labels)
    copies = (roles[0][0] > 0) + roles[0][0] // 8
    drawn = copies > 0
    cart = DecisionTreeClassifier(min_samples_split=61).fit(
        X[drawn], labels[drawn], sample_weight=copies[drawn]
    )
    assert copies.sum() == 500
    np.testing.assert_allclose(
        forest.predict_proba(X[drawn]), cart.predict_proba(X[drawn]), atol=1e-12
    )
    assert list(forest.classes_) == list(cart.classes_)
    assert (forest.predict_labels(X[drawn]) == cart.predict(X[drawn])).mean() > 0.97  # ties aside


def test_centring_removes_confounding():
    random = np.random.default_rng(0)
    X = random.random((2000, 5))
    dose = 3 * X[:, 0] + random.normal(size=2000)
    y = 6 * X[:, 0] + (X[:, 1] > 0.5) * dose + random.normal(size=2000)
    errors = [
        np.mean(
            (
                CausalForest(n_estimators=200).fit(X, y, treatment=dose, **known).predict()
                - (X[:, 1] > 0.5)
            )
            ** 2
        )
        for known in ({}, {"outcome_hat": 0, "treatment_hat": 0})
    ]
    assert errors[0] < 0.03 < errors[1]


def test_only_the_papers_quantile_splits_find_a_scale_shift():
    random = np.random.default_rng(0)
    X, queries = random.uniform(-1, 1, (2000, 40)), np.zeros((2, 40))
    y, queries[:, 0] = (1 + (X[:, 0] > 0)) * random.normal(size=2000), [-0.5, 0.5]
    options = {"n_estimators": 400, "mtry": 40, "min_node_size": 10}
    truth = np.outer([1, 2], norm.ppf([0.1, 0.5, 0.9]))
    paper, mean = (
        QuantileForest(regression_splits=on, **options).fit(X, y).predict(queries)
        for on in (False, True)
    )
    assert abs(paper - truth).max() < 0.3 < abs(mean - truth).max()


def test_quantiles_and_the_distribution_function_follow_from_alpha():
    (X, y, _), s = trial(), np.random.default_rng(1).uniform(0.5, 2, 500)
    y = y.round(1)
    forest = QuantileForest(quantiles=[0.8, 0.2], n_estimators=50).fit(X, y, sample_weight=s)
    alpha = forest.weights(X[:20]).toarray() * s
    expected = [np.quantile(y, [0.8, 0.2], weights=row, method="inverted_cdf") for row in alpha]
    assert forest.parameters_ == ["q0.8", "q0.2"]
    np.testing.assert_array_equal(forest.predict(X[:20]), expected)
    shares = alpha @ (y[:, None] <= [-1, 0.5]) / alpha.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(forest.cdf([-1, 0.5], X[:20]), shares, atol=1e-12)


@pytest.mark.parametrize("trees", [20, 600], ids=["terms listed", "terms merged"])
def test_many_quantiles_of_many_values_follow_from_alpha(trees):
    (X, y, _), s = trial(n=2000), np.arange(2000) % 3
    levels = np.linspace(0.001, 0.999, 40) ** 1.01
    forest = QuantileForest(quantiles=levels.tolist(), n_estimators=trees)
    alpha = forest.fit(X, y, sample_weight=s).weights(X[:30]).toarray() * s
    expected = [np.quantile(y, levels, weights=row, method="inverted_cdf") for row in alpha]
    np.testing.assert_array_equal(forest.predict(X[:30]), expected)


def test_out_of_bag_rows_may_come_in_any_order():
    X, y, _ = trial()
    forest = RegressionForest(n_estimators=40).fit(X, y)
    for rows in (np.arange(13, 402), np.arange(500)[::-7]):
        solution = forest._model.solve(Queries(rows=rows), Context(), errors=False)
        np.testing.assert_array_equal(solution.estimate[:, 0], forest.predict()[rows])


def test_several_outcomes_and_regressors_match_least_squares_under_alpha():
    (X, y, w), random = trial(), np.random.default_rng(1)
    R = pd.DataFrame({"w": w, "r": X[:, 0] + 5 + random.normal(size=500)})
    Y = pd.DataFrame({"small": y, "large": 1000 + 50 * R.r + random.normal(size=500)})
    forest = LinearModelForest(n_estimators=60, adaptive=False).fit(X, Y, regressors=R)
    table = forest.estimate(X[:1]).set_index("parameter").estimate
    alpha, fits = forest.weights(X[:1]).toarray()[0], forest._model.sample.nuisances
    design = np.column_stack([np.ones(500), R - fits["regressors"]]) * np.sqrt(alpha)[:, None]
    slopes = np.linalg.lstsq(design, (Y - fits["outcome"]) * np.sqrt(alpha)[:, None])[0][1:]
    expected = np.vstack([alpha @ Y.to_numpy() - alpha @ R.to_numpy() @ slopes, slopes])
    assert list(table.index) == [f"{y}:{r}" for y in Y for r in ("intercept", "w", "r")]
    np.testing.assert_allclose(table, expected.T.ravel(), rtol=1e-9)


def test_two_arms_with_known_chances_are_the_causal_forest():
    X, y, w = trial()
    arms = MultiArmCausalForest(n_estimators=60, baseline="placebo", adaptive=False)
    arms.fit(X, y, treatment=np.where(w, "drug", "placebo"), treatment_hat=[0.5, 0.5])
    causal = CausalForest(n_estimators=60, adaptive=False).fit(X, y, treatment=w, treatment_hat=0.5)
    assert arms.parameters_ == ["drug"]
    np.testing.assert_array_equal(arms.predict(), causal.predict())


def test_a_weak_first_stage_is_flagged_whatever_its_sign():
    random = np.random.default_rng(0)
    x, z = random.uniform(-1.5, 1.5, (6000, 1)), random.normal(size=6000)
    w = x[:, 0].round() * z + random.normal(size=6000)
    forest = InstrumentalForest(n_estimators=600, min_node_size=30)
    forest.fit(x, x[:, 0] * w + random.normal(size=6000), treatment=w, instrument=z)
    assert list(forest.estimate([[-1.2], [0], [1.2]]).status) == ["ok", "weak_instrument", "ok"]


def test_arrow_and_polars_tables_are_read_like_pandas():
    X, y, w = trial()
    table = pd.DataFrame(X).add_prefix("x").assign(kind=np.where(X[:, 0] > 0, "a", "b"), y=y, w=w)
    forest, columns = CausalForest(n_estimators=20), list(table)[:-2]
    expected = forest.fit(table[columns], table.y, treatment=table.w).predict()
    for other in (pa.table(table), polars.from_pandas(table)):
        forest.fit(other.select(columns), other["y"], treatment=other["w"])
        np.testing.assert_array_equal(forest.predict(), expected)
