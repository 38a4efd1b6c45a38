"""Estimators from descriptions: a config's sections, or a saved model."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from grf_pipeline.estimators.base import Estimator, RunSettings
from grf_pipeline.estimators.designs import DiscontinuityForest, PanelForest
from grf_pipeline.estimators.effect_forest import EffectForest
from grf_pipeline.estimators.exported import ExportedModel
from grf_pipeline.estimators.forest import Forest
from grf_pipeline.estimators.forests import LinearModelForest, MomentForest
from grf_pipeline.estimators.local_gmm import LocalGMM
from grf_pipeline.learners.local import LocalSettings
from grf_pipeline.model.folder import model_from, read_stored
from grf_pipeline.moments import MOMENTS, make_moment
from grf_pipeline.runtime.cluster import choose_backend
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.docstrings import fill_docstring
from grf_pipeline.runtime.errors import InputError, checked, field_names, fields_of, suggest
from grf_pipeline.runtime.user_code import is_reference, load_model, load_reference
from grf_pipeline.scoring.export import EXPORT, ExportScorer
from grf_pipeline.weightings.forest.settings import ForestSettings

WEIGHTINGS = ("forest", "uniform", "kernel", "knn")
FORESTS: dict[str, type[Forest[Any]]] = {
    kind._moment_class.name: kind
    for kind in (
        *Forest.__subclasses__(),
        *EffectForest.__subclasses__(),
        LinearModelForest,
        PanelForest,
        DiscontinuityForest,
    )
    if hasattr(kind, "_moment_class")
}


def _resolve(value: Any, folder: Path) -> Any:
    refers = isinstance(value, str) and is_reference(value)
    return load_reference(value, folder) if refers else value


def from_sections(
    model: Mapping[str, Any], forest: Mapping[str, Any], seed: int, folder: Path
) -> Estimator[Any]:
    """The estimator that [model] and [forest] describe. "file.py:name" is relative to `folder`."""
    options = {
        key: _resolve(value, folder) if key in ("moment", "jacobian") else value
        for key, value in model.items()
    }
    if "moment" not in options:
        raise InputError('model.moment is required. Add it, as in moment = "causal".')
    chosen, weighting = options.pop("moment"), options.pop("weighting", "forest")
    if weighting not in WEIGHTINGS:
        raise InputError(f"model.weighting = {weighting!r}. {suggest(str(weighting), WEIGHTINGS)}")
    forest = dict(forest)
    run = {"random_state": forest.pop("random_state", seed), "n_jobs": forest.pop("n_jobs", None)}
    run = fields_of(checked(RunSettings, run, "forest"), RunSettings)
    if weighting != "forest":
        if forest:
            raise InputError(
                f"forest.{next(iter(forest))} has no effect under {weighting} weights."
            )
        local = {key: options.pop(key) for key in field_names(LocalSettings) if key in options}
        settings = checked(LocalSettings, local | {"weighting": weighting}, "model")
        moment = make_moment(chosen, options, "model")
        return LocalGMM(moment, **fields_of(settings, LocalSettings), **run)
    models = options.pop("nuisance_model", forest.pop("nuisance_model", None))
    if isinstance(models, Mapping):
        run["nuisance_model"] = {role: load_model(name, folder) for role, name in models.items()}
    elif models is not None:
        run["nuisance_model"] = load_model(str(models), folder)
    # A named forest's own parameters, such as `quantiles`, are at home in either section.
    for key in field_names(type(make_moment(chosen))):
        if key in forest:
            options[key] = forest.pop(key)
    moment = make_moment(chosen, options, "model")
    valid = checked(ForestSettings, forest, "forest")
    shared = {key: getattr(valid, key) for key in forest} | run
    if type(moment) is MOMENTS.get(moment.name) and moment.name in FORESTS:
        return FORESTS[moment.name](**moment.options(), **shared)
    return MomentForest(moment, **shared)


def _subclasses(kind: type[Any]) -> Iterator[type[Any]]:
    for child in kind.__subclasses__():
        yield from (child, *_subclasses(child))


@fill_docstring
def load(path: str | os.PathLike[str], moment: Any = None) -> Any:
    """Open a model that `save` or `export` wrote, or the one in a run's folder.

    Parameters
    ----------
    path : str or path-like
        The folder, or its URL. A folder of dated runs stands for the latest.
    moment : callable, Moment or subclass of Moment, optional
        Your own function ψ or `Moment` subclass, if the model was fitted with one. A saved model
        holds no code, so it needs that again. The moment's options come from the folder.

    Returns
    -------
    estimator
        A fitted estimator of the class that was saved. Its `client` and `nuisance_model` are
        None, but it keeps the nuisances that were fitted. An export gives an `ExportedModel`.

    Raises
    ------
    InputError
        If there is no model at `path`, or if `moment` is not the one that it was fitted with.

    Examples
    --------
    >>> from grf_pipeline import RegressionForest, load
    {example covariates}
    >>> RegressionForest(n_estimators=50).fit(X, X.age).save("model")
    >>> load("model")
    RegressionForest(n_estimators=50)
    """
    if EXPORT in (state := read_stored(os.fspath(path))):
        return ExportedModel(ExportScorer(state[EXPORT], Context(choose_backend(None, None))))
    model = model_from(state, moment, os.fspath(path))
    kinds = {kind.__name__: kind for kind in _subclasses(Estimator)}
    if model.estimator not in kinds:
        raise InputError(f"{path} holds a {model.estimator}. Import that class before loading it.")
    kind = kinds[model.estimator]
    given = {"moment": model.moment} if "moment" in field_names(kind) else {}
    return kind(**model.options | given)._adopt(model)
