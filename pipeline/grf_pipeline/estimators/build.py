"""Estimators from descriptions: a config's sections, or a saved model."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from grf_pipeline.disk import storage
from grf_pipeline.disk.locations import Location, anchor, is_url, open_location
from grf_pipeline.errors import InputError, checked, field_names, fields_of, suggest
from grf_pipeline.estimators.base import Estimator, RunSettings
from grf_pipeline.estimators.forests import FORESTS, MomentForest
from grf_pipeline.estimators.local_gmm import LocalGMM, LocalSettings
from grf_pipeline.estimators.upgrade import upgrade
from grf_pipeline.forest.settings import ForestSettings
from grf_pipeline.moments import CustomMoment, make_moment
from grf_pipeline.tables.row_labels import restore_labels
from grf_pipeline.tables.sample import Sample
from grf_pipeline.user_code import is_reference, load_model, load_reference

WEIGHTINGS = ("forest", "uniform", "kernel", "knn")
_KINDS: list[type[Estimator]] = [*FORESTS.values(), MomentForest, LocalGMM]
_ESTIMATORS = {kind.__name__: kind for kind in _KINDS}


def _resolve(value: Any, folder: Path) -> Any:
    return (
        load_reference(value, folder) if isinstance(value, str) and is_reference(value) else value
    )


def from_sections(
    model: Mapping[str, Any], forest: Mapping[str, Any], seed: int, folder: Path
) -> Estimator:
    """The estimator that [model] and [forest] describe. "file.py:name" is relative to `folder`."""
    options = {
        key: _resolve(value, folder) if key in ("moment", "jacobian") else value
        for key, value in model.items()
    }
    if "moment" not in options:
        raise InputError('model.moment is required. Add it, as in moment = "causal".')
    named, weighting = options.pop("moment"), options.pop("weighting", "forest")
    if weighting not in WEIGHTINGS:
        raise InputError(f"model.weighting = {weighting!r}. {suggest(str(weighting), WEIGHTINGS)}")
    run = {"random_state": seed} | {k: forest[k] for k in ("random_state", "n_jobs") if k in forest}
    run = fields_of(checked(RunSettings, run, "forest"), RunSettings)
    forest = {key: value for key, value in forest.items() if key not in ("random_state", "n_jobs")}
    if weighting != "forest":
        if forest:
            raise InputError(
                f"forest.{next(iter(forest))} has no effect under {weighting} weights."
            )
        local = {key: options.pop(key) for key in field_names(LocalSettings) if key in options}
        settings = checked(LocalSettings, local | {"weighting": weighting}, "model")
        moment = make_moment(named, options, "model")
        return LocalGMM(moment, **fields_of(settings, LocalSettings), **run)
    models = options.pop("nuisance_model", forest.pop("nuisance_model", None))
    if isinstance(models, Mapping):
        run["nuisance_model"] = {role: load_model(name, folder) for role, name in models.items()}
    elif models is not None:
        run["nuisance_model"] = load_model(str(models), folder)
    # A named forest's own parameters, such as `quantiles`, are at home in either section.
    for key in field_names(type(make_moment(named))):
        if key in forest:
            options[key] = forest.pop(key)
    moment = make_moment(named, options, "model")
    valid = checked(ForestSettings, forest, "forest")
    shared = {key: getattr(valid, key) for key in forest} | run
    if moment.name in FORESTS:
        return FORESTS[moment.name](**moment.options(), **shared)
    return MomentForest(moment, **shared)


@contextmanager
def model_folder(path: Location) -> Iterator[Path]:
    """A run's folder stands for the model in it. A model at a URL is copied here for a while."""
    system, root = open_location(path := anchor(path, Path()))
    root += "/model" * system.isdir(f"{root}/model")
    if not is_url(path):
        yield Path(root)
        return
    if not system.exists(f"{root}/{storage.DESCRIPTION}"):
        raise InputError(f"{path} is not a saved model: it has no {storage.DESCRIPTION}.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as copy:
        system.get(f"{root}/", copy, recursive=True)
        yield Path(copy)


def load(path: str | os.PathLike[str], moment: Any = None) -> Any:
    """Read a model that `save` wrote, or the one in a run's folder.

    Loading runs no stored code. So a model of your own ψ needs that function again as `moment`.
    """
    with model_folder(folder := os.fspath(path)) as local:
        state = upgrade(storage.read_state(local))
    kind, saved = _ESTIMATORS[state["estimator"]], state["moment"]
    if (saved["name"] == CustomMoment.name) != (moment is not None):
        raise InputError(
            f"{folder} was fitted with a moment of your own, and models store no code. Pass it: "
            "load(path, moment=psi), or grf predict --moment file.py:function."
            if moment is None
            else f"{folder} uses the built-in {saved['name']} moment. Do not pass one."
        )
    bound = make_moment(moment or saved["name"], saved["options"])
    own = {"moment": bound} if "moment" in field_names(kind) else {}
    estimator = kind(**state["parameters"] | own)
    sample = Sample.restore(state["sample"])
    equations = bound.equations(sample)
    found, expected = equations.fingerprint(), state["fingerprint"]
    if len(found) != len(expected) or not np.allclose(found, expected, rtol=1e-4, atol=1e-4):
        raise InputError(f"The moment given is not the one with which {folder} was fitted.")
    estimator._adopt(bound, estimator._restore(bound, equations, sample, state), equations)
    estimator.random_state_, estimator._index = state["seed"], restore_labels(state["index"])
    return estimator
