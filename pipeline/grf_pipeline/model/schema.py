"""A model to and from the current format, which docs/model-format.schema.json lays down.

Stored keys are spelt out, here and in each `state` method, so that renaming a field cannot
change the format.
"""

from collections.abc import Mapping
from typing import Any

from grf_pipeline.learners.forest import restore_forest_predictor
from grf_pipeline.learners.local import restore_local_predictor
from grf_pipeline.learners.predictors import LocalPredictor
from grf_pipeline.model.fitted import Model
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.strategies.base import blend_of
from grf_pipeline.strategies.design.guards import Guards
from grf_pipeline.tables.columns import Columns
from grf_pipeline.tables.covariates import Covariates
from grf_pipeline.tables.frequencies import CountedRows
from grf_pipeline.tables.row_labels import restore_labels, store_labels
from grf_pipeline.tables.sample import Sample

# Each stored key, and the field that holds it.
_ROLE = {"names": "names", "values": "values", "labels": "labels"}
_TABLE = {key: key for key in ("names", "named", "ranks", "levels", "kinds", "labels", "day_first")}
_ROWS = {key: key for key in ("cluster", "sample_weight", "nuisances", "observed", "flat")}


def _stored(source: Any, keys: Mapping[str, str]) -> State:
    return {key: getattr(source, name) for key, name in keys.items()}


def _fields(state: State, keys: Mapping[str, str]) -> State:
    return {name: state[key] for key, name in keys.items()}


def covariates_state(covariates: Covariates) -> State:
    return _stored(covariates, _TABLE)


def restore_covariates(state: State) -> Covariates:
    return Covariates(**_fields(state, _TABLE))


def sample_state(sample: Sample) -> State:
    return _stored(sample, _ROWS) | {
        "covariates": covariates_state(sample.covariates),
        "controls": sample.controls and covariates_state(sample.controls),
        "roles": {role: _stored(columns, _ROLE) for role, columns in sample.roles.items()},
        **({"absorbed": sample.absorbed} if sample.absorbed else {}),
    }


def restore_sample(state: State) -> Sample:
    return Sample(
        restore_covariates(state["covariates"]),
        {role: Columns(**_fields(columns, _ROLE)) for role, columns in state["roles"].items()},
        controls=state["controls"] and restore_covariates(state["controls"]),
        absorbed=state.get("absorbed"),
        **_fields(state, _ROWS),
    )


def model_state(model: Model) -> State:
    """Plain values and arrays."""
    return {
        "estimator": model.estimator,
        "parameters": model.options,
        "moment": {"name": model.moment.name, "options": model.moment.options()},
        "fingerprint": model.predictor.equations.fingerprint(),
        "sample": sample_state(model.sample),
        "seed": model.seed,
        "index": store_labels(None if model.table_rows else model.index),
        "guards": model.guards and model.guards.learnt,
        **({"table_rows": model.table_rows} if model.table_rows else {}),
        **({"counted": model.counted.state()} if model.counted else {}),
        **model.predictor.state(),
    }


def restore_model(state: State, moment: Moment) -> Model:
    """The inverse of `model_state`. Models store no code, so the `moment` is given."""
    sample, options = restore_sample(state["sample"]), state["parameters"]
    predictor: LocalPredictor
    if "blocks" in state["weighting"]:
        predictor = restore_forest_predictor(sample, moment, blend_of(moment, sample), state)
    else:
        predictor = restore_local_predictor(sample, moment, options["small_sample"], state)
    guards = Guards(sample, state["guards"]) if state.get("guards") else None
    rows = restore_labels(state["index"]), state.get("table_rows")
    counted = CountedRows.restore(state["counted"]) if "counted" in state else None
    fitted = state["estimator"], options, predictor, state["seed"], guards
    return Model(*fitted, *rows, counted=counted)
