"""Actions against a linear program, and a policy's SQL against two real engines."""

import json
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

import grf_pipeline as grf
from grf_pipeline.inference.policy import actions_at
from grf_pipeline.inference.rule_formats import restore_rules
from grf_pipeline.scoring.allocation import choose_actions, of_chosen

pytestmark = pytest.mark.filterwarnings("ignore::grf_pipeline.EstimationWarning")


def optimum(effects, costs, budget):
    rows, arms = effects.shape
    limits = np.vstack([np.kron(np.eye(rows), np.ones(arms)), costs.ravel()])
    return -scipy.optimize.linprog(-effects.ravel(), limits, [*[1] * rows, budget]).fun


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 4), st.floats(0, 1), st.booleans())
def test_actions_are_within_one_row_of_the_linear_program(seed, rows, arms, share, tied):
    random = np.random.default_rng(seed)
    effects, costs = random.normal(1, 1, (rows, arms)), random.exponential(size=(rows, arms))
    effects, costs = (effects.round(), costs.round() / 10) if tied else (effects, costs)
    budget = round(share * costs.max(axis=1).sum(), 1)
    chosen = choose_actions(effects, costs, budget)
    gains = of_chosen(effects, chosen)
    assert of_chosen(costs, chosen).sum() <= budget
    assert gains.sum() >= optimum(effects, costs, budget) - max(effects.max(), 0) - 1e-9
    assert (gains[chosen > 0] > 0).all()


def test_a_row_that_costs_too_much_does_not_block_the_others():
    chosen = choose_actions(np.array([[100.0], [1], [1]]), np.array([[10.0], [1], [1]]), 5)
    assert chosen.tolist() == [0, 1, 1]


def test_allocate_takes_costs_by_arm_as_numbers_and_columns():
    data = pd.read_csv("data/january.csv", index_col="customer")
    X = data[["region", "days_since_order", "orders"]]
    forest = grf.MultiArmCausalForest(n_estimators=100).fit(X, data.spend, treatment=data.offer)
    actions = forest.allocate(data, cost={"email": 0.5, "coupon": "postage"}, budget=1500)
    assert actions.index.equals(data.index)
    assert 1497 < actions.cost.sum() <= 1500
    coupon, email = (actions.action == name for name in ("coupon", "email"))
    assert actions.cost[coupon].equals(data.postage[coupon])
    assert (data.region[coupon] == "north").mean() > 0.95
    assert (data.days_since_order[email] < 90).mean() > 0.9
    np.testing.assert_array_equal(actions.effect[coupon], forest.predict(X)[coupon, 0])
    shuffled = {"email": 0.5, "coupon": data.postage.sample(frac=1, random_state=0)}
    assert forest.allocate(X, cost=shuffled, budget=1500).equals(actions)
    assert forest.allocate(budget=10).action.ne("none").sum() == 10
    for fault, message in (
        ({"cost": {"email": 1}, "budget": 1}, "a value for each"),
        ({"cost": -1, "budget": 1}, "negative"),
        ({"cost": "stamp", "budget": 1}, "no column 'stamp'"),
        ({"budget": np.nan}, "budget = nan"),
    ):
        with pytest.raises(grf.InputError, match=message):
            forest.allocate(X, **fault)


HOSTILE = "x'); DROP TABLE t; --"
COLUMNS = {
    "number": (lambda r, n: r.normal(size=n), lambda x: x > 0.3, [np.inf, -np.inf, 0.3]),
    "blanks": (lambda r, n: r.normal(size=n), lambda x: x.isna(), []),
    "tiny": (lambda r, n: r.random(n) * 1e-9, lambda x: x.between(3e-10, 7e-10), []),
    "flag": (lambda r, n: pd.array(r.random(n) < 0.5), lambda x: x.fillna(False), []),
    "date": (
        lambda r, n: pd.Timestamp("2024-01-01") + pd.to_timedelta(r.integers(9, size=n), "D"),
        lambda x: x > "2024-01-04",
        [pd.Timestamp("2024-01-04 00:00:00.5"), pd.Timestamp("1999-12-31 23:00")],
    ),
    "text": (
        lambda r, n: r.choice([HOSTILE, 'say "hi"', "Zürich", "a\\b", "b", "c"], n),
        lambda x: x.isin([HOSTILE, "Zürich", "a\\b"]),
        ["unseen", " Zürich ", "Zu\u0308rich", "", "NA", "B"],
    ),
    "codes": (
        lambda r, n: pd.Categorical(r.choice([0, 7, 10, 70], n)),
        lambda x: x.isin([0, 7]),
        [],
    ),
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", COLUMNS)
def test_the_sql_gives_the_actions_of_predict(kind, sign):
    (make, gains, extras), random, name = COLUMNS[kind], np.random.default_rng(0), f'a "{HOSTILE}'
    X = pd.DataFrame({name: make(random, 1500), "other": random.random(1500)})
    X[name] = X[name].mask(random.random(1500) < 0.15)
    arm = random.choice(["none", HOSTILE], 1500)
    effect = sign * np.where(gains(X[name]) & (X.other > 0.2), 3, -3)
    y = effect * (arm == HOSTILE) + random.normal(size=1500)
    policy = grf.MultiArmCausalForest(n_estimators=50).fit(X, y, treatment=arm).policy_tree()
    new = pd.concat([X, pd.DataFrame({name: extras, "other": 0.5})]) if extras else X
    if kind == "codes":
        new = pd.DataFrame({name: ["007", "7.0", "0", "70", "700", "", None], "other": 0.5})
    expected, query = policy.predict(new).tolist(), f"SELECT {policy.to_sql()} FROM t"
    assert len(set(expected)) == 2
    lite, duck = sqlite3.connect(":memory:"), duckdb.connect()
    new.to_sql("t", lite, index=False)
    duck.register("t", new)
    for engine in (lite, duck):
        assert [action for (action,) in engine.execute(query).fetchall()] == expected
        engine.close()
    stored = json.loads(json.dumps(policy.to_dict(), allow_nan=False))
    again = actions_at(restore_rules(stored, policy.covariates), policy.covariates.match(new))
    assert np.array(stored["actions"])[again].tolist() == expected


def test_a_rule_for_everyone_is_still_a_case_and_unsafe_text_is_refused():
    random = np.random.default_rng(0)
    X, arm = random.random((400, 1)), random.choice(["none", "c:\\"], 400)
    forest = grf.MultiArmCausalForest(n_estimators=50).fit(
        X, 5.0 * (arm != "none") + X[:, 0], treatment=arm
    )
    assert duckdb.sql(f"SELECT {forest.policy_tree(cost=9).to_sql()}").fetchall() == [("none",)]
    with pytest.raises(grf.InputError, match="cannot be written safely"):
        forest.policy_tree().to_sql()
