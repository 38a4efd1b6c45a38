"""One reader for each older format. Each gives the state of the next, with the same estimates."""

import numpy as np

from grf_pipeline.learners.trend.draws import Draws
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.storage import FORMAT_VERSION


def _from_format_1(state: State) -> State:
    """Format 2 only let arrays lie in part files."""
    return state


def _from_format_2(state: State) -> State:
    """Format 3 added the guards, the seed, the index and the trend's terms for levels."""
    parameters, options, sample = state["parameters"], state["moment"]["options"], state["sample"]
    sample |= {"observed": {}, "flat": None}
    for table in filter(None, (sample["covariates"], sample["controls"])):
        table["day_first"] = {}
    if state["moment"]["name"] == "multi_arm" and options["baseline"] is None:
        options["baseline"] = sample["roles"]["treatment"]["labels"][0]
        if "baseline" in parameters:
            parameters["baseline"] = options["baseline"]
    if (refinement := state.get("refinement")) and refinement["name"] == "adaptive":
        learnt = refinement["learnt"]
        learnt["trends"]["codes"] = np.zeros(len(learnt["trends"]["columns"]), np.int64)
        forest, _, trend = learnt["weights"]
        learnt |= {"fallback": None, "trend_share": trend / (trend + forest or 1.0)}
    return state | {"seed": parameters["random_state"], "index": None, "guards": None}


def _as_draws(fit: State) -> State:
    """An additive trend is one draw without trees, whose index is the input of its link."""
    curves, indices = np.concatenate([fit["terms"], fit["link"]], axis=1), len(fit["link_knots"])
    return Draws.of_curves(curves, fit["index"][None][:indices], fit["link_knots"]).state()


def _as_chains(trends: State) -> State:
    *held_out, final = fits = trends.pop("fits")
    return trends | {
        "held_out": [list(map(_as_draws, held_out))],
        "final": [[_as_draws(final)]],
        "present": np.unique(trends["columns"][fits[-1]["presence"] > 0.5]),
    }


def _from_format_3(state: State) -> State:
    """Format 4 gave the trend trees and draws, and the blend several parameters."""
    if (refinement := state.get("refinement")) and refinement["name"] == "adaptive":
        learnt = refinement["learnt"]
        for owner in filter(None, (learnt, learnt.get("first_stage"))):
            owner["trends"] = _as_chains(owner["trends"])
        forest, offset, trend = learnt["weights"]
        unused = max(0.0, 1 - forest - trend + offset)
        learnt["doubts"] = [forest**2 + unused, (trend - offset / 2) ** 2, 1.0, 0.0]
        learnt |= {"level": np.array(learnt["level"])[:, None], "trend_level": np.zeros(1)}
    return state


READERS = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}


def upgrade(state: State) -> State:
    """A stored state of any version, in the current format."""
    for version in range(state["format_version"], FORMAT_VERSION):
        state = READERS[version](state)
    return state
