"""The Prefect flows. Each stage is a task; flows and tasks exchange only paths and settings."""

import itertools
import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from grf_flows.evaluate import prepare as prepare_evaluation
from grf_flows.job import Job, Outcome, Stage
from grf_flows.predict import prepare as prepare_prediction
from grf_flows.prefect_view import PrefectView
from grf_flows.private_flow import PrivateFlow
from grf_flows.progress import showing_progress
from grf_flows.run import prepare as prepare_run
from grf_flows.secrecy import restore, scrub, scrubbing_errors
from grf_flows.study import prepare as prepare_study
from grf_pipeline.runtime.errors import is_passing

RETRY_SECONDS = 5, 60  # before each further attempt, which resumes from the checkpoints
MOST_STAGES = 4
# A stage that failed leaves half its files, so only the whole flow may be tried again.
_task = task(cache_policy=NO_CACHE, persist_result=False, retries=0)


def _flow(function: Callable[..., list[str]]) -> PrivateFlow:
    return PrivateFlow(function, name=f"grf-{function.__name__}", persist_result=False)


def _attempt(view: PrefectView, job: Job) -> Outcome:
    finished = itertools.count()

    def as_task(stage: Stage) -> Stage:
        view.progress(100 * next(finished) / MOST_STAGES)
        return _task(scrubbing_errors()(stage))

    with showing_progress() as on_terminal:

        def progress(*report: Any) -> None:
            on_terminal(*report)
            view.step(*report)

        outcome = job.execute(progress, as_task)
    view.finish(job, outcome)
    return outcome


def _execute(prepare: Callable[..., Job], *paths: Any, overrides: list[str] | None) -> list[str]:
    """Prefect's own retries of a flow cannot tell a passing failure from bad input."""
    view, waits = PrefectView(), iter(RETRY_SECONDS)
    while True:
        try:
            with scrubbing_errors():
                return _attempt(view, prepare(*paths, restore(overrides or [])))
        except Exception as error:
            if not is_passing(error) or (wait := next(waits, None)) is None:
                view.log(f"{type(error).__name__}: {error}", logging.ERROR)
                raise
            view.log(notice := f"{error} Trying again in {wait} s.", logging.WARNING)
            print(scrub(notice), file=sys.stderr)
            time.sleep(wait)


@_flow
def run(config: str, overrides: list[str] | None = None) -> list[str]:
    """Fit, estimate and publish the run that a config describes.

    Parameters
    ----------
    config : str
        The path of a TOML file.
    overrides : list of str, optional
        Settings as KEY=VALUE, which take the place of the file's.

    Returns
    -------
    list of str
        The lines of its summary.

    Examples
    --------
    >>> run("conf/quickstart.toml", ["forest.n_estimators=100", "analysis={}"])[0]
    'The average effect of tutored on score is ...'
    """
    return _execute(prepare_run, config, overrides=overrides)


@_flow
def predict(
    model: str, data: str, out: str, moment: str | None = None, overrides: list[str] | None = None
) -> list[str]:
    """Score new rows with a saved model, and publish the estimates and a report.

    Parameters
    ----------
    model : str
        A run's folder, or a saved model.
    data : str
        A file, a folder of parts or a glob.
    out : str
        The folder to publish.
    moment : str, optional
        The model's own ψ as "file.py:name", if it was fitted with one.
    overrides : list of str, optional
        Settings as KEY=VALUE, for the sections data, analysis, output and dask.

    Returns
    -------
    list of str
        The lines of its summary.

    Examples
    --------
    >>> predict("runs/quickstart", "data/tutoring.csv", "runs/scored")[1]
    'Estimated 3,000 rows (new rows).'
    """
    return _execute(prepare_prediction, model, data, out, moment, overrides=overrides)


@_flow
def evaluate(
    model: str, data: str, out: str, against: str | None = None, overrides: list[str] | None = None
) -> list[str]:
    """Judge a saved model on a new trial, and publish a summary and a report.

    Parameters
    ----------
    model : str
        A run's folder, a saved model or an export.
    data : str
        The trial: a file, a folder of parts or a glob.
    out : str
        The folder to publish.
    against : str, optional
        Another model, with which it is compared on the same rows.
    overrides : list of str, optional
        Settings as KEY=VALUE, for the sections data, analysis, output and dask.

    Returns
    -------
    list of str
        The lines of its summary.

    Examples
    --------
    >>> evaluate("runs/quickstart", "data/tutoring.csv", "runs/judged")[-2]
    'Warning: 100% of these rows were among the training rows, so the results flatter ...'
    """
    return _execute(prepare_evaluation, model, data, out, against, overrides=overrides)


@_flow
def study(config: str, overrides: list[str] | None = None) -> list[str]:
    """Run, or resume, the Monte Carlo study that a config describes.

    Parameters
    ----------
    config : str
        The path of a TOML file.
    overrides : list of str, optional
        Settings as KEY=VALUE, which take the place of the file's.

    Returns
    -------
    list of str
        The lines of its summary.

    Examples
    --------
    >>> study("conf/studies/least_squares.toml", ["replications=2"])[1]
    'Computed ... new fits.'
    """
    return _execute(prepare_study, config, overrides=overrides)
