"""One replication: draw its data, fit each method and score it against the truth."""

import hashlib
import inspect
import json
import pickle
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np

from grf_kernels.arrays import Floats
from grf_pipeline.estimators.base import specify
from grf_pipeline.model.answers import Answers
from grf_pipeline.model.answers_of import answers_of
from grf_pipeline.model.effect_answers import EffectAnswers, UnestimatedError
from grf_pipeline.model.further_analyses import find_dose_response
from grf_pipeline.model.specification import Specification
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.studies.designs import truths

NuisanceSource = Literal["estimated", "known", "none"]
Record = dict[str, Any]
Points = dict[str, list[Floats]]  # by parameter, an array for each of POINT_COLUMNS
Batch = tuple[tuple[int, int, tuple[int, ...]], ...]  # (cell, replication, methods), by number
POINT_COLUMNS = ("point_estimate", "point_truth", "point_std_error", "point_low", "point_high")
POINTS_FOR_FIGURES = 25
ROUNDING = 1e-12  # a relative error this small is none


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Cell:
    """A design with all its options fixed."""

    design: str
    n: int
    grid: dict[str, Any]  # the grid's other keys, as far as this design takes them
    options: dict[str, Any]  # every argument of the design's function
    identity: str  # of the design and its options, n aside: it seeds the data
    version: str  # of the design's code and files
    packed: bytes

    @cached_property
    def _function(self) -> Any:
        return pickle.loads(self.packed)[0]

    def draw(self, rows: int, seed: str, testing: bool) -> dict[str, Any]:
        options = dict(self.options)
        if "testing" in inspect.signature(self._function).parameters:
            options["testing"] = testing
        draw = self._function(n=rows, random=np.random.default_rng(int(seed, 16)), **options)
        if not isinstance(draw, Mapping) or not {"X", "y", "truth"} <= draw.keys():
            raise InputError('A design must return a dict with "X", "y" and "truth".')
        return dict(draw)


@dataclass(frozen=True)
class Method:
    name: str
    packed: bytes  # the unfitted estimator
    nuisances: NuisanceSource
    version: str

    @cached_property
    def specification(self) -> Specification:
        return specify(pickle.loads(self.packed)[0])

    def arguments(self, draw: Mapping[str, Any]) -> dict[str, Any]:
        """The outcome, and those keywords of `fit` that this method's moment uses."""
        moment = self.specification.moment
        roles = [role for role in (*moment.required, *moment.optional) if role in draw]
        keywords = (*roles, "controls", "cluster", "sample_weight", "fixed_effects")
        given = {key: draw[key] for key in keywords if key in draw}
        for role in set(moment.centred) & {"outcome", *roles} - {"regressors"}:
            if self.nuisances == "known" and f"{role}_hat" not in draw:
                raise InputError(f'nuisances = "known", but the design gives no {role}_hat.')
            if self.nuisances != "estimated":
                given[f"{role}_hat"] = draw[f"{role}_hat"] if self.nuisances == "known" else 0.0
        return given | {"outcome": draw["y"]}


@dataclass(frozen=True, eq=False)
class Experiment(Shared):
    """All that a worker needs to run any replication of a study."""

    seed: int
    cells: list[Cell]
    methods: list[Method]
    test_points: int
    fresh_points: bool
    keep_points: bool
    headline: bool
    code: str  # the hash of our own source

    def data_seed(self, cell: Cell, replication: int) -> str:
        return digest(self.seed, cell.identity, cell.n, replication)

    def key(self, cell: Cell, replication: int, method: Method) -> str:
        """Equal keys mean equal results, so a finished one is never computed again."""
        points = self.test_points, self.fresh_points, self.keep_points, self.headline
        seed = self.data_seed(cell, replication)
        return digest(seed, cell.version, method.version, points, self.code)

    def draw(self, cell: Cell, replication: int) -> tuple[Any, Any]:
        """The training rows, and the test points unless the headline is judged."""
        seed = self.data_seed(cell, replication)
        train = cell.draw(cell.n, seed, testing=False)
        if self.headline:
            return train, None
        test_seed = digest(seed if self.fresh_points else (self.seed, cell.identity), "test")
        return train, cell.draw(self.test_points, test_seed, testing=True)


def _score(estimate: Floats, truth: Floats, error: Floats, low: Floats, high: Floats) -> Record:
    """Averages over the test points that have an estimate, or an interval."""

    def mean(values: Any, usable: Any) -> float:
        return float(values[usable].mean()) if usable.any() else np.nan

    miss, estimated, bounded = estimate - truth, ~np.isnan(estimate), ~np.isnan(low)
    slack = ROUNDING * abs(truth)
    absolute, size = mean(abs(miss), estimated), mean(abs(truth), estimated)
    return {
        "estimate": mean(estimate, estimated),
        "truth": mean(truth, estimated),
        "error": mean(miss, estimated),
        "squared_error": mean(miss**2, estimated),
        "absolute_error": absolute,
        "relative_error": absolute / size if size else np.nan,
        "variance": mean(error**2, bounded),
        "coverage": mean((low - slack <= truth) & (truth <= high + slack), bounded),
        "width": mean(high - low, bounded),
        "unestimated": float(1 - estimated.mean()),
    }


def _at_test_points(answers: Answers, test: Mapping[str, Any]) -> Points:
    """By parameter: the estimates, the truths, the standard errors and the intervals' ends."""
    solution, points = answers.solution(test["X"]), {}
    if np.isnan(solution.estimate).all():
        raise InputError("No test point could be estimated.")
    for name, truth in truths(test, answers.model.parameters, len(solution.status)).items():
        column = answers.model.parameters.index(name)
        bounds = (part[:, column] for part in solution.bounds())
        points[name] = [solution.estimate[:, column], truth, *bounds]
    return points


def _of_headlines(answers: EffectAnswers, train: Mapping[str, Any]) -> Points:
    """The same for each average, whose truth is that of the rows it speaks for. NaN if refused."""
    if curve := train.get("curve"):
        table = find_dose_response(answers, list(curve)).table
        table["truth"] = table["value"].map(curve)
        columns = ["estimate", "truth", "std_error", "ci_low", "ci_high"]
        return {"dose response": list(table[columns].to_numpy().T)}
    true_effects = truths(train, answers.model.parameters, answers.model.rows)
    points: Points = {name: [np.full(1, np.nan)] * 5 for name in true_effects}
    for number, contrast in enumerate(answers.without_estimates.contrasts):
        if contrast.name not in true_effects:
            continue
        try:
            summary, weights = answers.headline(number)
        except UnestimatedError:
            raise
        except InputError:
            continue
        effects, (estimate, *bounds) = true_effects[contrast.name], summary[2:6]
        weights = weights * np.asarray(train.get("complier", 1))
        truth = np.average(effects, weights=weights) if weights.any() else np.nan
        points[contrast.name] = [np.array([own]) for own in (estimate, truth, *bounds)]
    return points


def _run_method(
    experiment: Experiment, method: Method, seed: str, data: tuple[Any, Any]
) -> list[Record]:
    (train, test), started = data, time.perf_counter()
    specification = replace(method.specification, seed=int(seed[:15], 16))
    context = Context().quiet()
    model = specification.fit_tables(train["X"], method.arguments(train), context)
    if experiment.headline:
        points = _of_headlines(cast(EffectAnswers, answers_of(model, context)), train)
    else:
        points = _at_test_points(Answers(model, context), test)
    seconds, records = time.perf_counter() - started, []
    most = None if experiment.keep_points else POINTS_FOR_FIGURES
    for name, arrays in points.items():
        kept = {key: values[:most] for key, values in zip(POINT_COLUMNS, arrays, strict=True)}
        records.append({"parameter": name, **_score(*arrays), "seconds": seconds, **kept})
    return records


def run_batch(batch: Batch, experiment: Experiment) -> list[Record]:
    """Run each (cell, replication, methods). A failure becomes a record that gives its reason."""
    records: list[Record] = []
    for index, replication, methods in batch:
        cell, data = experiment.cells[index], None
        seed = experiment.data_seed(cell, replication)
        for method in (experiment.methods[number] for number in methods):
            try:
                data = data or experiment.draw(cell, replication)
                rows = _run_method(experiment, method, seed, data)
            except Exception as error:
                rows = [{"failure": f"{type(error).__name__}: {error}"}]
            records += [{"key": experiment.key(cell, replication, method), **row} for row in rows]
    return records
