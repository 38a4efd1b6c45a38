"""Bring the state of a model that an earlier version stored up to the current format."""

from typing import Any

import numpy as np


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 lack what format 3 added. They get values that keep their estimates."""
    if state["format_version"] >= 3:
        return state
    parameters, options = state["parameters"], state["moment"]["options"]
    if state["moment"]["name"] == "multi_arm" and options["baseline"] is None:
        options["baseline"] = state["sample"]["roles"]["treatment"]["labels"][0]
        if "baseline" in parameters:
            parameters["baseline"] = options["baseline"]
    if (refinement := state.get("refinement")) and refinement["name"] == "adaptive":
        learnt = refinement["learnt"]
        learnt["trends"]["codes"] = np.zeros(len(learnt["trends"]["columns"]), np.int64)
        forest, _, trend = learnt["weights"]
        learnt |= {"fallback": None, "trend_share": trend / (trend + forest or 1.0)}
    return state | {"seed": parameters["random_state"], "index": None, "guards": None}
