"""Every node of a grown tree against a brute-force search in NumPy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grf_pipeline import (
    CausalForest,
    CustomMoment,
    InstrumentalForest,
    LinearModelForest,
    MomentForest,
    ProbabilityForest,
    QuantileForest,
    RegressionForest,
)

LEVELS = (0.2, 0.4, 0.6, 0.85)
WHOLE_SAMPLE = {"sample_fraction": 1.0, "honesty": False, "bag_size": 1, "n_estimators": 1}


@pytest.fixture(autouse=True)
def every_column_is_a_candidate(monkeypatch):
    monkeypatch.setattr("scipy.special.pdtr", lambda counts, mean: np.zeros(len(counts)))


def centre(values, s):
    return values - np.average(values, axis=0, weights=s)


def two_stage(y, w, z, s):
    """The slopes, and each row's influence on them; None if they are not identified."""
    y, w, z = centre(y, s), centre(w, s), centre(z, s)
    if np.linalg.matrix_rank(z.T * s @ w, tol=1e-7) < w.shape[1]:
        return None
    fitted = z @ np.linalg.lstsq(z.T * s @ z, z.T * s @ w)[0]
    if np.linalg.matrix_rank(z.T * s @ z, tol=1e-7) < z.shape[1]:
        return None
    leverage = fitted @ np.linalg.inv(fitted.T * s @ w)
    slopes = leverage.T * s @ y
    return slopes, leverage * (y - w @ slopes)[:, None]


def quantiles(y, s):
    order = np.argsort(y)
    reached = np.cumsum(s[order]) / s.sum()
    return y[order][np.searchsorted(reached, np.array(LEVELS) * (1 - 1e-9))]


def solve(kind, data, rows):
    """θ and the pseudo-outcomes of these rows, on the scale on which splits compare them."""
    y, w, z, s = (data[key][rows] for key in "ywzs")
    if kind == "mean":
        return np.average(y, weights=s), y[:, None]
    if kind == "probability":
        classes = np.eye(3)[data["label"][rows]]
        return np.average(classes, axis=0, weights=s), classes
    if kind == "quantile":
        cuts = quantiles(y, s)
        return cuts, np.eye(len(LEVELS) + 1)[(y[:, None] > cuts).sum(axis=1)]
    w = w / data["w"].std(axis=0)
    return {
        "causal": lambda: two_stage(y, w[:, :1], w[:, :1], s),
        "custom": lambda: two_stage(y, w[:, :1], w[:, :1], s),
        "instrumental": lambda: two_stage(y, w[:, :1], z[:, :1], s),
        "overidentified": lambda: two_stage(y, w[:, :1], z, s),
        "linear": lambda: two_stage(y, w, w, s),
    }[kind]()


def partitions(X):
    for column in X.T:
        blank = np.isnan(column)
        yield blank
        for threshold in np.unique(column[~blank]):
            yield column <= threshold
            yield (column <= threshold) | blank


def spread(z, s):
    return (s * centre(z, s) ** 2).sum() if s.sum() else 0.0


def admissible(left, balanced, s, options):
    k, share = options["min_node_size"], options["min_child_fraction"]
    if not balanced.shape[1]:
        return min(left.sum(), (~left).sum()) >= max(1, np.ceil(share * len(left) - 1e-9))
    for z in balanced.T:
        low = centre(z, s) < -1e-9
        for child in (left, ~left):
            if min((low & child).sum(), (~low & child).sum()) < k:
                return False
            if spread(z[child], s[child]) < share * spread(z, s) * (1 - 1e-9):
                return False
    return True


def gain(kind, data, rows, left, pseudo, options):
    s = data["s"][rows]
    if not s[left].sum() or not s[~left].sum():
        return -np.inf
    if options["criterion"] == "gradient":
        return sum((s[c] @ pseudo[c]) @ (s[c] @ pseudo[c]) / s[c].sum() for c in (left, ~left))
    children = [solve(kind, data, rows[child]) for child in (left, ~left)]
    if None in children:
        return -np.inf
    distance = np.sum((children[0][0] - children[1][0]) ** 2)
    return s[left].sum() * s[~left].sum() / s.sum() * distance


def causal_psi(theta, obs):
    residual = obs[0] - theta[0] - theta[1] * obs[1]
    return residual, residual * obs[1]


def fit(kind, data, options):
    X, y, w, z = (data[key] for key in "Xywz")
    known = {"treatment": w[:, 0], "outcome_hat": 0, "treatment_hat": 0}
    moment = CustomMoment(causal_psi, parameters=["a", "b"], interest=["b"])
    forest, arguments, balanced = {
        "mean": (RegressionForest(), {}, w[:, :0]),
        "probability": (ProbabilityForest(), {}, w[:, :0]),
        "quantile": (QuantileForest(quantiles=LEVELS), {}, w[:, :0]),
        "causal": (CausalForest(), known, w[:, :1]),
        "custom": (MomentForest(moment), {"treatment": w[:, 0]}, w[:, :1]),
        "instrumental": (
            InstrumentalForest(),
            known | {"instrument": z[:, 0], "instrument_hat": 0},
            z[:, :1],
        ),
        "overidentified": (InstrumentalForest(), known | {"instrument": z, "instrument_hat": 0}, z),
        "linear": (LinearModelForest(), {"regressors": w, "outcome_hat": 0}, w),
    }[kind]
    forest.set_params(**WHOLE_SAMPLE, **options, prune_leaves=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grf_pipeline.moments.linear.Linear.centred", ("outcome",))
        patch.setattr(
            "grf_pipeline.weightings.forest.growth.sorts_on_demand", lambda *_: data["on_demand"]
        )
        patch.setattr(
            "grf_pipeline.weightings.forest.covariates.FEWEST_DUMMIES", data["fewest_dummies"]
        )
        outcome = data["label"] if kind == "probability" else y
        forest.fit(X, outcome, sample_weight=data["s"], **arguments)
    return forest, balanced if options["stabilize_splits"] else balanced[:, :0]


@st.composite
def problems(draw, most_rows):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, p = draw(st.integers(20, most_rows)), draw(st.integers(1, 4))
    X = random.normal(size=(n, p))
    for column in X.T:
        column[:] = (column * draw(st.sampled_from([1, 3, 1e9]))).round()
        column[random.random(n) < draw(st.sampled_from([0, 0, 0.1, 0.6]))] = np.nan
    shares = draw(st.lists(st.sampled_from([0.05, 0.5, 0.9]), max_size=3))
    X = np.hstack([X, random.random((n, len(shares))) < shares])
    z = random.normal(size=(n, 2))
    w = z + random.normal(size=(n, 2))
    if draw(st.booleans()):
        z[:, 0], w[:, 0] = random.permutation(n) % 2, random.permutation(n) % 3
    y = np.nan_to_num(X[:, 0]).clip(-1, 1) * (1 + w[:, 0]) + random.standard_t(3, n)
    s = {
        "none": np.ones(n),
        "spread": random.lognormal(0, 1.5, n),
        "zeros": (np.arange(n) % 5 > 0) * random.integers(1, 4, n).astype(float),
    }[draw(st.sampled_from(["none", "spread", "zeros"]))]
    options = {
        "min_node_size": draw(st.integers(2, 5)),
        "min_child_fraction": draw(st.sampled_from([0, 0.05, 0.25])),
        "stabilize_splits": draw(st.booleans()),
    }
    return {
        "X": X,
        "y": y,
        "w": w,
        "z": z,
        "s": s,
        "label": random.permutation(n) % 3,
        "on_demand": draw(st.booleans()),
        "fewest_dummies": draw(st.sampled_from([1, 99])),
    }, options


def check_tree(kind, data, options, depth):
    forest, balanced = fit(kind, data, options)
    table, pending = forest.tree_table(0), [(0, np.arange(len(data["y"])))]
    while pending:
        index, rows = pending.pop()
        node, s = table.iloc[index], data["s"][rows]
        solved = solve(kind, data, rows) if len(rows) > options["min_node_size"] else None
        best, pseudo = 0.0, None
        if solved is not None:
            pseudo = centre(solved[1], s)
            cuts = {left.tobytes(): left for left in partitions(data["X"][rows])}.values()
            allowed = [left for left in cuts if admissible(left, balanced[rows], s, options)]
            best = max([0.0] + [gain(kind, data, rows, left, pseudo, options) for left in allowed])
        if not pd.isna(node.leaf):
            assert best < 1e-7
            assert node["size"] == np.count_nonzero(s)
            continue
        column = data["X"][rows, int(node.covariate[1:])]
        left = np.where(np.isnan(column), node.missing == "left", column <= node.threshold)
        assert admissible(left, balanced[rows], s, options)
        assert gain(kind, data, rows, left, pseudo, options) == pytest.approx(best, rel=1e-6)
        if node.depth < depth:
            pending += [(node.left, rows[left]), (node.right, rows[~left])]


KINDS = [
    "mean",
    "probability",
    "quantile",
    "causal",
    "instrumental",
    "overidentified",
    "linear",
    "custom",
]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=30)
@given(problem=problems(most_rows=90))
def test_every_gradient_split_is_the_best(kind, problem):
    data, options = problem
    check_tree(kind, data, options | {"criterion": "gradient"}, depth=4)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10)
@given(problem=problems(most_rows=50))
def test_every_exact_split_is_the_best(kind, problem):
    data, options = problem
    check_tree(kind, data, options | {"criterion": "exact"}, depth=1)


def test_an_exact_split_leaves_no_child_without_weight():
    """Such a child's weight is a difference of sums, which can round to below 0."""
    random = np.random.default_rng(0)
    X, (y, w) = random.normal(size=(1000, 3)), random.normal(size=(2, 1000))
    s = (np.arange(1000) % 3 > 0) * random.lognormal(size=1000)
    options = {"criterion": "exact", "min_child_fraction": 0, "prune_leaves": False}
    forest = LinearModelForest(**WHOLE_SAMPLE, **options)
    forest.fit(X, y, regressors=w, sample_weight=s, outcome_hat=0)
    assert forest.tree_table(0)["size"].min() > 0


@pytest.mark.parametrize("weighted", [False, True])
def test_the_single_precision_screen_hides_nothing_in_a_large_node(weighted):
    random = np.random.default_rng(1)
    X, y = random.normal(size=(200_000, 12)), random.normal(size=200_000)
    s = random.lognormal(size=len(y)) if weighted else np.ones(len(y))
    forest = RegressionForest(**WHOLE_SAMPLE, min_node_size=len(y) - 1, min_child_fraction=0)
    root = forest.fit(X, y, sample_weight=s).tree_table(0).iloc[0]
    order = np.argsort(X, axis=0)
    left, weight = (np.cumsum(v[order], axis=0)[:-1] for v in (s * centre(y, s), s))
    cut, column = np.unravel_index(np.argmax(left**2 / weight / (s.sum() - weight)), left.shape)
    assert (root.covariate, root.threshold) == (f"x{column}", X[order[cut, column], column])


@pytest.mark.parametrize("causal", [False, True])
def test_the_imbalance_penalty_is_charged_on_counts_or_spreads(causal):
    random = np.random.default_rng(2)
    x, w, y = np.arange(80.0), random.normal(size=80), random.normal(size=80)
    y, w = centre(y, None) / y.std(), centre(w, None) / w.std()
    pseudo = w * (y - w * (w @ y) / 80) if causal else y
    cuts = []
    for penalty in (0, 12):
        options = WHOLE_SAMPLE | {
            "min_node_size": 1,
            "imbalance_penalty": penalty,
            "min_child_fraction": 0,
        }
        known = {"treatment": w, "outcome_hat": 0, "treatment_hat": 0} if causal else {}
        forest = (CausalForest if causal else RegressionForest)(**options).fit(
            x[:, None], y, **known
        )
        gains = {}
        for cut in range(79):
            sides = x <= cut, x > cut
            if admissible(sides[0], w[:, None][:, : int(causal)], np.ones(80), options):
                sizes = [w[c].var() * c.sum() if causal else c.sum() for c in sides]
                gains[cut] = sum(pseudo[c].sum() ** 2 / c.sum() for c in sides) - penalty * sum(
                    1 / np.array(sizes)
                )
        cuts.append(max(gains, key=gains.get))
        assert forest.tree_table(0).threshold[0] == cuts[-1]


@pytest.mark.parametrize("levels", [2, 300, 70_000])
@pytest.mark.parametrize("outcomes", [1, 4])
def test_sorting_on_demand_grows_the_same_trees(monkeypatch, levels, outcomes):
    """Large nodes sort bit by bit, in two rounds if ranks are long; small ones by a network."""
    random = np.random.default_rng(levels)
    X = random.integers(0, levels, (160_000, 3)).astype(float)
    X[random.random(len(X)) < 0.1, 0] = np.nan
    y, found = random.normal(size=(len(X), outcomes)) + X[:, [1]] / levels, []
    for on_demand in (False, True):
        monkeypatch.setattr(
            "grf_pipeline.weightings.forest.growth.sorts_on_demand", lambda *_, b=on_demand: b
        )
        forest = RegressionForest(n_estimators=2, adaptive=False).fit(X, y)
        found.append(forest.apply(X[:5000]))
    np.testing.assert_array_equal(*found)
    assert len(np.unique(found[0])) >= min(levels, 100)


@pytest.mark.parametrize("columns", [40, 200])
@pytest.mark.parametrize("weighted", [False, True])
def test_dummies_as_bits_grow_the_same_trees(monkeypatch, columns, weighted):
    random = np.random.default_rng(columns)
    X = (random.random((3000, columns)) < np.linspace(0.01, 0.99, columns)).astype(float)
    X[:, 5], X[::7, 20] = random.normal(size=len(X)), np.nan
    y, found = random.normal(size=(len(X), 2)) + X[:, [35]], []
    for fewest in (1, columns + 1):
        monkeypatch.setattr("grf_pipeline.weightings.forest.covariates.FEWEST_DUMMIES", fewest)
        forest = RegressionForest(n_estimators=6)
        found.append(
            forest.fit(X, y, sample_weight=np.arange(len(X)) % 3 if weighted else None).apply(X)
        )
    np.testing.assert_array_equal(*found)
    assert found[0].max() > 50
