"""From a study's settings to the cells and methods that it crosses, all checked up front."""

import hashlib
import inspect
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from grf_pipeline.estimators.base import specify
from grf_pipeline.estimators.build import from_sections
from grf_pipeline.model.forest_specification import ForestSpecification
from grf_pipeline.runtime.context import Context
from grf_pipeline.runtime.errors import InputError, blaming, checked, suggest
from grf_pipeline.runtime.user_code import is_reference, load_reference, pack
from grf_pipeline.runtime.version import code_version
from grf_pipeline.studies.designs import DESIGNS, truths
from grf_pipeline.studies.designs.planted import read_covariates
from grf_pipeline.studies.replication import Cell, Experiment, Method, NuisanceSource, digest
from grf_pipeline.tables.reading.files import fingerprint

MOST_FITS = 5_000_000
MOST_ROWS = 100_000_000
TRIAL_ROWS = 2000  # a cell is tried on at most these many rows before the study starts
RESERVED = {"design", "method", "replication", "parameter", "measure", "value", "mc_error", "point"}


@dataclass(kw_only=True)
class MethodSettings:
    model: dict[str, Any]
    forest: dict[str, Any] = field(default_factory=dict)
    nuisances: NuisanceSource = "estimated"
    designs: list[str] | None = None  # by default, all of the study's


@dataclass(kw_only=True)
class StudySettings:
    seed: Annotated[int, Field(ge=0)] = 0
    designs: Annotated[list[Any], Field(min_length=1)]
    replications: Annotated[int, Field(ge=1)]
    test_points: Annotated[int, Field(ge=1, le=100_000)] = 200
    fresh_points: bool = False  # new test points in every replication
    headline: bool = False  # judge the average effect, not the estimates at test points
    grid: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    methods: Annotated[dict[str, Any], Field(min_length=1)]


@dataclass(frozen=True)
class Plan:
    experiment: Experiment
    replications: int
    grid_keys: list[str]  # n first
    pairs: list[tuple[int, list[int]]]  # each cell, and the methods that run on it


def _version(value: Any, folder: Path) -> str:
    """Changes when a user's code does."""
    if isinstance(value, str) and is_reference(value):
        return fingerprint(folder / Path(value.rpartition(":")[0]).expanduser())
    return hashlib.sha256(pack(value)).hexdigest() if callable(value) else ""


def _design_function(design: Any, folder: Path) -> Any:
    if callable(design):
        return design
    if isinstance(design, str) and is_reference(design):
        return load_reference(design, folder)
    if not isinstance(design, str) or design not in DESIGNS:
        raise InputError(f"designs: there is no design {design!r}. {suggest(str(design), DESIGNS)}")
    return DESIGNS[design]


def _option_names(function: Any) -> list[str]:
    names = inspect.signature(function).parameters.keys() - {"n", "random", "testing"}
    if function is DESIGNS["planted"]:
        names = names - {"table"} | {"path", "covariates"}
    return sorted(names)


def _bind(function: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every option, checked against its annotation, so that 1 and 1.0 are the same study."""
    bound = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if name in ("n", "random", "testing") or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if (value := given.get(name, parameter.default)) is parameter.empty:
            raise InputError(f"options.{name} is required. Add it.")
        kind = Any if parameter.annotation is parameter.empty else parameter.annotation
        try:
            adapter = TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))
            bound[name] = adapter.validate_python(value) if name in given else value
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(f"{name} = {value!r} is not valid: {reason}.") from None
    return bound


def _check_grid(settings: StudySettings, functions: list[Any]) -> dict[str, list[Any]]:
    grid = {
        key: value if isinstance(value, list) else [value] for key, value in settings.grid.items()
    }
    if "n" not in grid:
        raise InputError("grid.n is required. List the sample sizes, as in n = [500, 2000].")
    known = {name for function in functions for name in _option_names(function)}
    for section, keys in (("grid", grid.keys() - {"n"}), ("options", settings.options.keys())):
        for key in keys - known:
            hint = suggest(key, sorted(known))
            raise InputError(f"{section}.{key} is no option of these designs. {hint}")
    for key, values in grid.items():
        if key in settings.options or key in RESERVED:
            raise InputError(f"grid.{key} is also set in [options], or is a name that outputs use.")
        plain = all(isinstance(value, int | float | str) for value in values)
        mixed = len({isinstance(value, str) for value in values}) > 1
        if not values or not plain or mixed or len(set(values)) < len(values):
            raise InputError(f"grid.{key} must list distinct numbers, words or truth values.")
    if not all(type(n) is int and 2 <= n <= MOST_ROWS for n in grid["n"]):
        raise InputError(f"grid.n must hold whole numbers from 2 to {MOST_ROWS:,}: {grid['n']}.")
    cells = len(functions) * math.prod(map(len, grid.values()))
    fits = cells * len(settings.methods) * settings.replications
    if fits > MOST_FITS:
        raise InputError(
            f"The grid and replications make {fits:,} fits; the limit is {MOST_FITS:,}."
        )
    return {"n": grid.pop("n")} | grid


def _cells(
    design: Any, function: Any, grid: dict[str, list[Any]], fixed: Mapping[str, Any], folder: Path
) -> list[Cell]:
    name, version = getattr(design, "__name__", design), _version(design, folder)
    keys, files = [key for key in grid if key in _option_names(function)], {}
    if function is DESIGNS["planted"]:
        if "path" not in fixed:
            raise InputError("options.path is required: the file whose covariates to keep.")
        path, names = folder / Path(fixed["path"]).expanduser(), fixed.get("covariates")
        files, version = {"table": read_covariates(path, names)}, digest(fingerprint(path), names)
    cells, packed = [], pack(function)
    for values in itertools.product(*(grid[key] for key in keys)):
        chosen = dict(zip(keys, values, strict=True))
        options = _bind(function, {**fixed, **chosen, **files})
        identity = digest(name, {key: value for key, value in options.items() if key not in files})
        cells += [Cell(name, n, chosen, options, identity, version, packed) for n in grid["n"]]
    return cells


def _method(name: str, settings: MethodSettings, folder: Path) -> Method:
    estimator = from_sections(settings.model, settings.forest, 0, folder)
    moment, parameters = specify(estimator).moment, estimator.get_params(deep=False)
    models = settings.model.get("nuisance_model", settings.forest.get("nuisance_model"))
    user_code = [settings.model.get("moment"), settings.model.get("jacobian")]
    user_code += models.values() if isinstance(models, dict) else [models]
    code = [_version(value, folder) for value in user_code]
    described = parameters | {"moment": moment.name, "n_jobs": None, "nuisance_model": models}
    described |= moment.options()
    functions = (getattr(moment, key, None) for key in ("psi", "jacobian"))
    version = digest(described, settings.nuisances, code)
    return Method(name, pack(estimator, *functions), settings.nuisances, version)


def _rehearse(experiment: Experiment, cell: Cell, methods: list[int]) -> None:
    """Find what would make every replication fail. One unlucky draw is not such a fault."""
    failures = []
    for attempt in range(5):
        try:
            rows = cell.n if "table" in cell.options else min(cell.n, TRIAL_ROWS)
            draw = cell.draw(rows, experiment.data_seed(cell, attempt), False)
            for method in (experiment.methods[index] for index in methods):
                with blaming(f"methods.{method.name}"):
                    specification, arguments = method.specification, method.arguments(draw)
                    sample = specification.sample(draw["X"], arguments, Context().quiet())
                    truths(draw, specification.moment.equations(sample).parameters, rows)
        except Exception as error:
            failures.append(error)
        else:
            return
    where = ", ".join(f"{key} = {value!r}" for key, value in ({"n": cell.n} | cell.grid).items())
    cause = failures[0] if isinstance(failures[0], ValueError) else repr(failures[0])
    raise InputError(f"Design {cell.design} at {where}: {cause}") from failures[0]


def make_plan(values: Mapping[str, Any], folder: Path, keep_points: bool) -> Plan:
    """Files that `values` name are relative to `folder`."""
    settings = checked(StudySettings, values)
    functions = [_design_function(design, folder) for design in settings.designs]
    grid, cells, methods, limits = _check_grid(settings, functions), [], [], []
    names = [getattr(design, "__name__", design) for design in settings.designs]
    if len(set(names)) < len(names):
        raise InputError(f"designs lists a design twice: {names}.")
    for design, name, function in zip(settings.designs, names, functions, strict=True):
        with blaming(f"Design {name}"):
            cells += _cells(design, function, grid, settings.options, folder)
    for name, section in settings.methods.items():
        method = checked(MethodSettings, section, f"methods.{name}")
        with blaming(f"methods.{name}"):
            methods.append(_method(name, method, folder))
            specification = methods[-1].specification
            forest = isinstance(specification, ForestSpecification)
            if settings.headline and not (forest and specification.moment.strategy):
                raise InputError("headline needs a causal, multi-arm or instrumental forest.")
            for design in set(method.designs or ()) - set(names):
                raise InputError(f"{design!r} is not one of the designs. {suggest(design, names)}")
        limits.append(method.designs or names)
    if settings.headline:  # the average is then the one point, and it belongs to its own sample
        settings.test_points, settings.fresh_points = 1, True
    points = settings.test_points, settings.fresh_points, keep_points or not settings.fresh_points
    experiment = Experiment(
        settings.seed, cells, methods, *points, settings.headline, code_version()
    )
    pairs = [
        (index, [number for number, limit in enumerate(limits) if cell.design in limit])
        for index, cell in enumerate(cells)
    ]
    for index, numbers in pairs:
        _rehearse(experiment, cells[index], numbers)
    return Plan(experiment, settings.replications, list(grid), pairs)
