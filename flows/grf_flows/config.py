"""TOML configs: read, override and check them."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from grf_flows.secrecy import note_options
from grf_pipeline.estimators.base import Estimator, specify
from grf_pipeline.estimators.build import from_sections
from grf_pipeline.model.specification import Specification
from grf_pipeline.publish.analysis import COLUMN_KEYS, AnalysisSettings, Decisions
from grf_pipeline.publish.exports import check_id_name
from grf_pipeline.runtime.cautions import Warn
from grf_pipeline.runtime.cluster import PATIENCE
from grf_pipeline.runtime.errors import InputError, blaming, checked, fields_of
from grf_pipeline.runtime.locations import anchor, is_url
from grf_pipeline.runtime.user_code import is_reference, load_reference
from grf_pipeline.studies.study import Study
from grf_pipeline.tables.columns import column_names, normalised_name
from grf_pipeline.tables.reading.files import Source
from grf_pipeline.tables.reading.row_filter import RowFilter
from grf_pipeline.tables.sample import ALL_ROLES

Names = str | list[str] | None
Known = float | str | list[float] | list[str] | None
ByArm = Annotated[dict[str, float | str], Field(min_length=1)]  # a propensity, or its column
Sheet = Annotated[str, Field(coerce_numbers_to_str=True)] | None  # one may be called 2024
Decimal = Literal[".", ","] | None


@dataclass(kw_only=True)
class PredictSection:
    """A table, and how to read it."""

    path: str
    decimal: Decimal = None  # needed only where the numbers leave it in doubt
    sheet: Sheet = None  # needed only where several sheets of a workbook have the columns
    filter: str | None = None

    @property
    def row_filter(self) -> RowFilter | None:
        return None if self.filter is None else RowFilter(self.filter, "the filter")

    @property
    def where(self) -> str:
        """For messages, which number its rows."""
        return self.path + ", among the rows that the filter selects" * bool(self.filter)

    def source(
        self, names: list[str], labels: Sequence[str] = (), *, warn: Warn, only_named: bool = True
    ) -> Source:
        how = self.decimal, only_named, self.sheet
        return Source(self.path, names, labels, *how, warn=warn, filter=self.row_filter)

    def check(self) -> None:
        _ = self.row_filter  # parsing it finds any fault


@dataclass(kw_only=True)
class DataSection(PredictSection):
    outcome: str | list[str]
    treatment: Names = None
    instrument: Names = None
    regressors: Names = None
    event: Names = None
    unit: str | None = None
    time: str | None = None
    running: str | None = None
    controls: Names = None
    cluster: str | None = None
    sample_weight: str | None = None
    frequency: str | None = None
    fixed_effects: Names = None
    id: str | None = None
    keep: Names = None  # copied to the outputs
    covariates: Names = None  # by default, every column that has no other role and is no id
    categorical: Names = None  # covariates whose numbers are only labels
    drop_blank: bool = False  # drop rows with a blank outcome, other role, cluster or weight
    outcome_hat: Known = None
    treatment_hat: Known | ByArm = None
    instrument_hat: Known = None

    def names(self, *keys: str) -> list[str]:
        """The columns that these keys name."""
        return [name for key in keys for name in column_names(getattr(self, key))]

    def check(self) -> None:
        """An outcome or treatment that explains itself would ruin the fit unnoticed."""
        for role in ("outcome", "treatment", "instrument"):
            in_role = set(map(normalised_name, self.names(role)))
            for key in ("covariates", "controls", *(ALL_ROLES[1:] if role == "outcome" else ())):
                if shared := in_role & set(map(normalised_name, self.names(key))):
                    raise InputError(f"{shared.pop()!r} is both data.{role} and data.{key}.")
        check_id_name(self.id)
        super().check()


@dataclass(kw_only=True)
class Destination:
    path: str
    dated: bool = False  # publish each run to its own folder, run=<time>, under the path


@dataclass(kw_only=True)
class OutputSection(Destination):
    weights: bool = False
    explain: bool = False
    wide: bool = False
    partition_by: str | None = None

    @property
    def partition_names(self) -> list[str]:
        return column_names(self.partition_by)


@dataclass(kw_only=True)
class RunOutput(OutputSection):
    export: bool = False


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

    def check(self) -> None:
        note_options(self.options)  # before an error can quote one
        if self.address and self.cluster:
            raise InputError("dask.address and dask.cluster exclude each other. Remove one.")
        if (self.options or self.workers) and not self.cluster:
            raise InputError("dask.options and dask.workers need a dask.cluster. Name its class.")


@dataclass(kw_only=True)
class ScheduleSection:
    cron: str
    timezone: str = "UTC"
    concurrency_limit: Annotated[int, Field(ge=1)] = 1
    name: str | None = None  # by default, the config's


@dataclass(kw_only=True)
class _RunKeys:
    seed: Annotated[int, Field(ge=0)] = 0
    data: DataSection
    model: dict[str, Any]
    forest: dict[str, Any] = field(default_factory=dict)
    predict: PredictSection | None = None
    analysis: AnalysisSettings = field(default_factory=AnalysisSettings)
    output: RunOutput
    dask: DaskSection = field(default_factory=DaskSection)
    schedule: ScheduleSection | None = None


@dataclass(kw_only=True)
class RunConfig(_RunKeys):
    """Paths are absolute. The library checks `model` and `forest`."""

    folder: Path

    @cached_property
    def estimator(self) -> Estimator[Any]:
        """What `model` and `forest` describe. It stays unfitted."""
        return from_sections(self.model, self.forest, self.seed, self.folder)

    @cached_property
    def specification(self) -> Specification:
        return specify(self.estimator)

    @property
    def custom_moment(self) -> Any:
        """The user's own moment, if any. Its model does not open without it."""
        return self.specification.moment if is_reference(self.model["moment"]) else None

    @property
    def estimated(self) -> PredictSection:
        """The table whose rows get estimates."""
        file = self.predict or self.data
        return replace(file, decimal=file.decimal or self.data.decimal)

    @property
    def analysed_columns(self) -> list[str]:
        return list(dict.fromkeys(name for key in COLUMN_KEYS for name in self.analysis.names(key)))


@dataclass(kw_only=True)
class ScoredSection(PredictSection):
    id: str | None = None  # by default, the id column of the run that made the model
    keep: Names = None  # likewise


@dataclass(kw_only=True)
class PredictConfig:
    """What `grf predict` takes from its arguments and from --set."""

    model: str
    moment: str | None  # "file.py:name"
    data: ScoredSection
    analysis: Decisions
    output: OutputSection
    dask: DaskSection

    @cached_property
    def custom_moment(self) -> Any:
        return self.moment and load_reference(self.moment)


@dataclass(kw_only=True)
class EvaluationSettings(Decisions):
    groups: Annotated[int, Field(ge=2, le=100)] = 5


@dataclass(kw_only=True)
class EvaluateConfig:
    model: str
    against: str | None
    data: dict[str, Any]  # checked once the model has supplied the other keys
    analysis: EvaluationSettings
    output: Destination
    dask: DaskSection


@dataclass(kw_only=True)
class ExportConfig:
    model: str
    output: Destination
    dask: DaskSection


@dataclass(kw_only=True)
class StudyOutput:
    path: str
    points: bool = False  # also write every test point's estimate and truth
    dated: ClassVar[bool] = False  # a study resumes from its output


@dataclass(kw_only=True)
class StudyConfig:
    """The library checks `plan`, which is every key outside [output] and [dask]."""

    folder: Path
    plan: dict[str, Any]
    output: StudyOutput
    dask: DaskSection

    def open(self) -> Study:
        """The study, with the replications that are on disk already."""
        return Study(self.plan, self.folder, Path(self.output.path), self.output.points)


Config = RunConfig | PredictConfig | EvaluateConfig | ExportConfig | StudyConfig


def _overridden(tables: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for assignment in overrides:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise InputError(f"--set {assignment}: write it as key=value, as in forest.mtry=5.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text  # the shell has usually eaten a string's quotes
        table, (*sections, name) = tables, key.strip().split(".")
        for section in sections:
            if not isinstance(table := table.setdefault(section, {}), dict):
                raise InputError(f"--set {key}: {section} is not a section.")
        table[name] = value
    return tables


def _read_toml(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the config's path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error
    return _overridden(tables, overrides)


def _sections(tables: dict[str, Any], folder: Path, **kinds: Any) -> dict[str, Any]:
    """Those of the named sections that are present, checked, with paths anchored at `folder`."""
    sections = {name: checked(kinds[name], tables[name], name) for name in kinds if name in tables}
    for section in sections.values():
        if hasattr(section, "path"):
            section.path = anchor(section.path, folder)
        if isinstance(section, PredictSection | DaskSection):
            section.check()
    return sections


def read_run_config(path: Path, overrides: Sequence[str] = ()) -> RunConfig:
    tables, folder = _read_toml(path, overrides), path.resolve().parent
    with blaming(path):
        tables |= _sections(tables, folder, data=DataSection, predict=PredictSection)
        tables |= _sections(tables, folder, analysis=AnalysisSettings, output=RunOutput)
        tables |= _sections(tables, folder, dask=DaskSection, schedule=ScheduleSection)
        config = RunConfig(folder=folder, **vars(checked(_RunKeys, tables)))
        config.analysis.check(config.specification)
        if (data := config.data).frequency and config.specification.moment.whole_design:
            raise InputError("A panel or a cutoff needs a row for each observation, not frequency.")
        if data.frequency and not config.predict:  # so that estimates keep a line for each row
            config.predict = PredictSection(**fields_of(data, PredictSection))
        if config.output.explain and not config.predict:
            raise InputError(
                "output.explain is for new rows. Name a file in [predict]; it may be the training "
                "file."
            )
    return config


def _from_arguments(
    command: str, tables: dict[str, Any], overrides: Sequence[str], **kinds: Any
) -> dict[str, Any]:
    """The sections of a command that has no config file. Those with `kinds` are checked."""
    taken: dict[str, Any] = {name: {} for name in [*kinds, "dask"]} | tables
    tables = _overridden(dict(taken), overrides)
    for name in tables.keys() - taken.keys():
        raise InputError(f"--set {name}: grf {command} takes keys of {', '.join(taken)} only.")
    return tables | _sections(tables, Path(), **kinds, dask=DaskSection)


def read_predict_config(
    model: str, data: str, out: str, moment: str | None, overrides: Sequence[str]
) -> PredictConfig:
    kinds = {"data": ScoredSection, "analysis": Decisions, "output": OutputSection}
    tables = {"data": {"path": data}, "output": {"path": out}}
    sections = _from_arguments("predict", tables, overrides, **kinds)
    if sections["analysis"].budget is None and sections["analysis"].cost is not None:
        raise InputError("analysis.cost needs an analysis.budget. For no limit, set it to inf.")
    return PredictConfig(model=anchor(model, Path()), moment=moment, **sections)


def read_evaluate_config(
    model: str, data: str, out: str, against: str | None, overrides: Sequence[str]
) -> EvaluateConfig:
    tables = {"data": {"path": anchor(data, Path())}, "output": {"path": out}}
    kinds = {"analysis": EvaluationSettings, "output": Destination}
    sections = _from_arguments("evaluate", tables, overrides, **kinds)
    other = against and anchor(against, Path())
    return EvaluateConfig(model=anchor(model, Path()), against=other, **sections)


def read_export_config(model: str, out: str, overrides: Sequence[str]) -> ExportConfig:
    sections = _from_arguments("export", {"output": {"path": out}}, overrides, output=Destination)
    return ExportConfig(model=anchor(model, Path()), **sections)


def read_study_config(path: Path, overrides: Sequence[str] = ()) -> StudyConfig:
    plan, folder = _read_toml(path, overrides), path.resolve().parent
    tables = {name: plan.pop(name, {}) for name in ("output", "dask")}
    with blaming(path):
        sections = _sections(tables, folder, output=StudyOutput, dask=DaskSection)
        if is_url(sections["output"].path):
            raise InputError("A study resumes from its output, so output.path must be local.")
    return StudyConfig(folder=folder, plan=plan, **sections)
