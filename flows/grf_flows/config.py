"""TOML configs: read, override and check them."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from grf_pipeline.backends.cluster import PATIENCE
from grf_pipeline.disk.locations import anchor
from grf_pipeline.errors import InputError, blaming, checked
from grf_pipeline.outputs.analysis import AnalysisSettings

Names = str | list[str] | None
Known = float | str | list[float] | list[str] | None
ByArm = Annotated[dict[str, float | str], Field(min_length=1)]  # each a chance, or its column
Sheet = Annotated[str, Field(coerce_numbers_to_str=True)] | None  # one may be called 2024
Decimal = Literal[".", ","] | None


@dataclass(kw_only=True)
class DataSection:
    path: str
    outcome: str | list[str]
    treatment: Names = None
    instrument: Names = None
    regressors: Names = None
    event: Names = None
    controls: Names = None
    cluster: str | None = None
    sample_weight: str | None = None
    id: str | None = None
    covariates: Names = None  # by default, every column that has no other role and is no id
    categorical: Names = None  # covariates whose numbers are only labels
    drop_blank: bool = False  # drop rows with a blank outcome, other role, cluster or weight
    outcome_hat: Known = None
    treatment_hat: Known | ByArm = None
    instrument_hat: Known = None
    decimal: Decimal = None  # needed only where the numbers leave it in doubt
    sheet: Sheet = None  # needed only where several sheets of a workbook have the columns


@dataclass(kw_only=True)
class PredictSection:
    path: str
    decimal: Decimal = None
    sheet: Sheet = None


@dataclass(kw_only=True)
class OutputSection:
    path: str
    weights: bool = False
    dated: bool = False  # publish each run to its own folder, run=<time>, under the path


@dataclass(kw_only=True)
class DaskSection:
    address: str | None = None
    cluster: str | None = None  # a class, such as "dask_jobqueue.SLURMCluster"
    options: dict[str, Any] = field(default_factory=dict)  # that class's arguments
    workers: Annotated[int, Field(ge=1)] | None = None  # to which it is scaled
    timeout: Annotated[float, Field(gt=0)] = PATIENCE

    @property
    def local(self) -> bool:
        return not (self.address or self.cluster)


@dataclass(kw_only=True)
class ScheduleSection:
    cron: str
    timezone: str = "UTC"
    concurrency_limit: Annotated[int, Field(ge=1)] = 1
    name: str | None = None  # by default, the config's


@dataclass(kw_only=True)
class _RunTables:
    seed: Annotated[int, Field(ge=0)] = 0
    data: dict[str, Any]
    model: dict[str, Any]
    forest: dict[str, Any] = field(default_factory=dict)
    predict: dict[str, Any] | None = None
    analysis: dict[str, Any] = field(default_factory=dict)
    output: dict[str, Any]
    dask: dict[str, Any] = field(default_factory=dict)
    schedule: dict[str, Any] | None = None


@dataclass(kw_only=True)
class RunConfig:
    """Paths are absolute. The library checks `model` and `forest`."""

    folder: Path
    seed: int
    data: DataSection
    model: dict[str, Any]
    forest: dict[str, Any]
    predict: PredictSection | None
    analysis: AnalysisSettings
    output: OutputSection
    dask: DaskSection
    schedule: ScheduleSection | None


@dataclass(kw_only=True)
class ScoredSection(PredictSection):
    id: str | None = None  # by default, the id column of the run that made the model


@dataclass(kw_only=True)
class PredictConfig:
    """What `grf predict` takes from its arguments and from --set."""

    data: ScoredSection
    output: OutputSection
    dask: DaskSection


def _override(tables: dict[str, Any], assignment: str) -> None:
    key, separator, text = assignment.partition("=")
    if not separator:
        raise InputError(f"--set {assignment}: write it as key=value, as in forest.mtry=5.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # the shell has usually eaten a string's quotes
    *sections, name = key.strip().split(".")
    for section in sections:
        tables = tables.setdefault(section, {})
        if not isinstance(tables, dict):
            raise InputError(f"--set {key}: {section} is not a section.")
    tables[name] = value


def read_toml(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the config's path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error
    for assignment in overrides:
        _override(tables, assignment)
    return tables


def section_with_path(kind: Any, values: dict[str, Any], name: str, folder: Path) -> Any:
    """Check a section, and anchor its path at the config's folder."""
    section = checked(kind, values, name)
    section.path = anchor(section.path, folder)
    return section


def dask_section(values: dict[str, Any]) -> DaskSection:
    section = checked(DaskSection, values, "dask")
    if section.address and section.cluster:
        raise InputError("dask.address and dask.cluster exclude each other. Remove one.")
    if (section.options or section.workers) and not section.cluster:
        raise InputError("dask.options and dask.workers need a dask.cluster. Name its class.")
    return section


def read_run_config(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    values, folder = read_toml(path, overrides), path.resolve().parent
    with blaming(path):
        tables = checked(_RunTables, values)
        return RunConfig(
            folder=folder,
            seed=tables.seed,
            data=section_with_path(DataSection, tables.data, "data", folder),
            model=tables.model,
            forest=tables.forest,
            predict=None
            if tables.predict is None
            else section_with_path(PredictSection, tables.predict, "predict", folder),
            analysis=checked(AnalysisSettings, tables.analysis, "analysis"),
            output=section_with_path(OutputSection, tables.output, "output", folder),
            dask=dask_section(tables.dask),
            schedule=None
            if tables.schedule is None
            else checked(ScheduleSection, tables.schedule, "schedule"),
        )


def read_predict_config(data: str, out: str, overrides: Sequence[str]) -> PredictConfig:
    tables: dict[str, Any] = {"data": {"path": data}, "output": {"path": out}, "dask": {}}
    for assignment in overrides:
        _override(tables, assignment)
    for name in tables.keys() - {"data", "output", "dask"}:
        raise InputError(f"--set {name}: grf predict takes keys of data, output and dask only.")
    return PredictConfig(
        data=section_with_path(ScoredSection, tables["data"], "data", Path()),
        output=section_with_path(OutputSection, tables["output"], "output", Path()),
        dask=dask_section(tables["dask"]),
    )
