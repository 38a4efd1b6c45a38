"""Dense ranks against NumPy's `unique`."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from grf_pipeline.runtime.context import Context
from grf_pipeline.tables.covariates import Covariates

R_MISSING = np.uint64(0x7FF00000000007A2).view(float)  # in its leading bits, this is infinity
AWKWARD = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, R_MISSING, 5e-324, -5e-324]
NEIGHBOURS = st.builds(
    lambda base, steps: base + steps * np.spacing(base),
    st.sampled_from([1.0, -3e9]),
    st.integers(0, 300),
)


def check(values):
    frame = pd.DataFrame({"x": values, "reversed": values[::-1]})
    frame.attrs["named"] = True
    found, blank = Covariates.encode(frame, Context()), np.isnan(values)
    levels, ranks = np.unique(values[~blank], return_inverse=True)
    np.testing.assert_array_equal(found.levels, [levels, levels])
    np.testing.assert_array_equal(found.ranks[0, ~blank], ranks + 1)
    np.testing.assert_array_equal(found.ranks[1], found.ranks[0, ::-1])
    assert not found.ranks[0, blank].any()


@given(st.lists(st.floats() | st.sampled_from(AWKWARD) | NEIGHBOURS, min_size=1, max_size=200))
def test_ranks_follow_the_order_of_any_floats(values):
    check(np.array(values))


def test_long_ids_that_differ_only_in_their_last_digits():
    check(1e15 + np.random.default_rng(0).integers(0, 200_000, 100_000))
