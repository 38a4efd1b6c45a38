"""The stages of `grf evaluate`: model folders → the trial's scores → summary and report.

The scores come from a new forest on the trial alone, so they owe nothing to the models.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from grf_flows import scoring
from grf_flows.config import DataSection, EvaluateConfig, PredictSection, read_evaluate_config
from grf_flows.delivery import costs_in
from grf_flows.job import Job
from grf_flows.stored_run import StoredRun
from grf_flows.training import (
    FIT_KEYS,
    drop_blank_rows,
    fit_arguments,
    read_observations,
    read_whole,
)
from grf_pipeline.estimators.base import specify
from grf_pipeline.estimators.build import from_sections
from grf_pipeline.inference.policy import actions_at
from grf_pipeline.inference.results import Table
from grf_pipeline.inference.rule_formats import restore_rules
from grf_pipeline.model.effect_answers import EffectAnswers
from grf_pipeline.model.folder import model_folder
from grf_pipeline.moments import MOMENTS
from grf_pipeline.publish import evaluation_report
from grf_pipeline.runtime.cautions import Caution
from grf_pipeline.runtime.errors import InputError, blaming, checked, field_names
from grf_pipeline.scoring import drift
from grf_pipeline.scoring.evaluation import AGAINST, MODEL, Evaluation, Judged, seen_in_training
from grf_pipeline.scoring.scorer import Scorer
from grf_pipeline.tables.cell_text import normalised_text
from grf_pipeline.tables.columns import column_names, normalised_name, select

TREES = 500  # scores need the effects only roughly
Folders = dict[str, Path]  # of the MODEL, and any other


def prepare(
    model: str, data: str, out: str, against: str | None = None, overrides: Sequence[str] = ()
) -> Job:
    """Check the settings, and return the job that they describe."""
    config = read_evaluate_config(model, data, out, against, overrides)
    job = Job("evaluation", config, stages)
    job.manifest["config"] = asdict(config)
    return job


def stages(job: Job, config: EvaluateConfig) -> None:
    folders = job.call(read, config)
    job.call(judge, config, folders)


def read(job: Job, config: EvaluateConfig) -> Folders:
    """Fetch and check the models, and return their folders on this machine."""
    folders = {}
    for name, path in {MODEL: config.model, AGAINST: config.against}.items():
        if path:
            folders[name] = job.resources.enter_context(model_folder(path))
            facts = scoring.open_scorer(job, folders[name]).facts
            if not facts.effects or MOMENTS[facts.moment].whole_design:
                raise InputError(
                    f"{path} holds a {facts.estimator} of the {facts.moment} moment. A trial can "
                    "judge a causal, multi-arm, instrumental or causal survival forest."
                )
    kinds = {(own.facts.moment, own.facts.baseline) for own in _scorers(job, folders).values()}
    if len(kinds) > 1:
        raise InputError("The two models differ in their moment or their baseline arm. Refit one.")
    return folders


def _scorers(job: Job, folders: Folders) -> dict[str, Scorer]:
    return {name: scoring.open_scorer(job, folder) for name, folder in folders.items()}


def _column_of_arms(job: Job, config: EvaluateConfig, arms: list[str]) -> str:
    """A model that was saved from Python knows the arms' names, but not their column's."""
    keys = {key: own for key, own in config.data.items() if key in field_names(PredictSection)}
    source = checked(PredictSection, keys, "data").source([], warn=job.context.warn)
    distinct = (column.drop_duplicates() for _, column in next(source.batches()).items())
    few = (own for own in distinct if len(own) <= 2 * len(arms))
    found = [own.name for own in few if set(normalised_text(own).dropna()) == set(arms)]
    if len(found) != 1:
        raise InputError(f"Name the column of the arms {arms} with --set data.treatment=COLUMN.")
    return found[0]


def _data(job: Job, config: EvaluateConfig, folders: Folders) -> DataSection:
    """The columns have the roles that they had in training, unless --set says otherwise."""
    scorers, run = list(_scorers(job, folders).values()), StoredRun.read(folders[MODEL])
    facts, tables = scorers[0].facts, [scorer.covariates for scorer in scorers]
    roles: dict[str, Any] = dict(facts.roles)
    if facts.baseline and "treatment" not in run.data | config.data:
        roles["treatment"] = _column_of_arms(job, config, facts.roles["treatment"])
    covariates = {normalised_name(name): name for table in tables for name in table.names}
    labels = [table.names[column] for table in tables for column in table.categorical]
    known = {"covariates": list(covariates.values())}
    inherited = {key: value for key, value in run.data.items() if key != "keep"}
    inherited["categorical"] = labels + column_names(inherited.get("categorical"))
    keys = roles | known | inherited | config.data
    data = checked(DataSection, {key: own for key, own in keys.items() if own != ""}, "data")
    data.check()
    if facts.clustered and not run.data and "cluster" not in config.data:
        message = "The model was fitted with clusters. If this trial has them, set data.cluster."
        job.context.warn(Caution("missing_column", message))
    job.manifest["config"]["data"] = asdict(data)
    return data


def _read_trial(job: Job, data: DataSection, cost: Any) -> pd.DataFrame:
    names = data.names(*FIT_KEYS, "covariates", "frequency") + column_names(cost)
    source = data.source(
        names, data.names("cluster", "categorical", "fixed_effects"), warn=job.context.warn
    )
    table = read_observations(source, data.frequency)[0] if data.frequency else read_whole(source)
    with blaming(data.where):
        for key in FIT_KEYS:
            try:
                select(table, data.names(key))
            except InputError as error:
                raise InputError(
                    f"{error} Name it with --set data.{key}=COLUMN, or leave that empty."
                ) from None
        table = drop_blank_rows(table, data, job.context.warn)[0]
    job.manifest["data"] = {"rows": len(table), "sha256": source.fingerprint()}
    return table


def _score_trial(job: Job, scorer: Scorer, data: DataSection, table: pd.DataFrame) -> EffectAnswers:
    options = {key: own for key, own in scorer.facts.moment_options.items() if own is not None}
    options |= {"baseline": scorer.facts.baseline} if scorer.facts.baseline else {}
    forest = {
        "n_estimators": TREES if len(table) < 20_000 else TREES // 4,
        "max_growing_rows": len(table),
    }
    if data.fixed_effects:
        del forest["max_growing_rows"]
    estimator = from_sections({"moment": scorer.facts.moment} | options, forest, 0, Path())
    specification, context = specify(estimator), job.on_cluster()
    sample = specification.sample(
        *fit_arguments(table, data.names("covariates"), data, []), context
    )
    answers = EffectAnswers(specification.fit(sample, context), context)
    answers.require_overlap()
    return answers


def _compare(evaluation: Evaluation, answers: EffectAnswers, groups: int) -> dict[str, Any]:
    results = {"averages": answers.effects.average_effect(), "ranking": evaluation.ranking()}
    results["groups"] = evaluation.groups(groups)
    with suppress(InputError):  # the estimates hardly vary
        results["calibration"] = evaluation.calibration()
    if AGAINST in evaluation.judged:
        results["errors"] = evaluation.error_reduction()
    return results


def judge(job: Job, config: EvaluateConfig, folders: Folders) -> Path:
    """Score the trial, judge the models by it, and return the report's path."""
    scorers, run, warn = _scorers(job, folders), StoredRun.read(folders[MODEL]), job.context.warn
    data, scorer, asked = _data(job, config, folders), scorers[MODEL], config.analysis
    if asked.cost is None:
        asked = replace(asked, cost=run.cost)
    table = _read_trial(job, data, asked.cost)
    if asked.budget is None and run.budget_per_row is not None:
        asked = replace(asked, budget=run.budget_per_row * len(table))
    with blaming(data.where):
        X = {name: select(table, own.covariates.names) for name, own in scorers.items()}
        answers = _score_trial(job, scorer, data, table)
        arms = [contrast.name for contrast in answers.effects.contrasts]
        judged = {name: Judged.of(own, X[name], arms) for name, own in scorers.items()}
        evaluation, points = Evaluation.of(answers.effects, judged), scorer.points(X[MODEL])
        results = _compare(evaluation, answers, asked.groups)
        if actions := answers.choices:
            cost = float(asked.budget is not None) if asked.cost is None else asked.cost
            costs = costs_in(table, cost, arms if scorer.facts.baseline else scorer.arms)
            rule = None
            if run.policy:
                chosen = actions_at(restore_rules(run.policy, scorer.covariates), points)
                rule = np.array(list(map(actions.index, run.policy["actions"])))[chosen]
            results["policy"] = evaluation.policy_values(actions, costs, asked.budget, rule)
    outcomes = answers.sample.as_observed().roles["outcome"].values
    changes = drift.Watch(scorer.profile["covariates"], scorer.covariates).add(points).changes()
    results["drift"] = Table(drift.drift_table(list(changes)))
    cautions = [seen_in_training(own, X[name], outcomes) for name, own in scorers.items()]
    for caution in filter(
        None, [*cautions, drift.drift_caution(results["drift"].table, "training")]
    ):
        warn(caution)
    answers.warn_of(answers.design_checks)
    return _publish(job, config, results, {"rows": f"{len(table):,}", "budget": asked.budget})


def _publish(job: Job, config: EvaluateConfig, results: dict[str, Any], facts: Any) -> Path:
    paths = {"data": config.data["path"], MODEL: config.model, AGAINST: config.against}
    facts = {key: scoring.file_name(path) for key, path in paths.items() if path} | facts
    facts = {key: value for key, value in facts.items() if value is not None}
    job.summary = evaluation_report.write_evaluation(results, job.warnings, facts, job.folder)
    job.headline = evaluation_report.headline(results)
    if config.against:
        job.manifest["verdict"] = evaluation_report.verdict(results)[0]
    return job.folder / "report.html"
