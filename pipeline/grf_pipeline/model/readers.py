"""One reader for each older format. Each gives the state of the next, with the same estimates."""

import numpy as np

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


READERS = {1: _from_format_1, 2: _from_format_2}


def upgrade(state: State) -> State:
    """A stored state of any version, in the current format."""
    for version in range(state["format_version"], FORMAT_VERSION):
        state = READERS[version](state)
    return state
