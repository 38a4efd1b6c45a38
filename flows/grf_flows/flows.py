"""The Prefect flows. Each stage is a task; flows and tasks exchange only paths and settings."""

import textwrap
from collections.abc import Callable
from typing import Any

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.settings import get_current_settings

from grf_flows.job import Job
from grf_flows.predict import prepare as prepare_prediction
from grf_flows.private_flow import PrivateFlow
from grf_flows.progress import showing_progress
from grf_flows.run import prepare as prepare_run
from grf_flows.secrecy import restore, scrubbing_errors
from grf_flows.study import prepare as prepare_study

# A stage that failed leaves half its files, so only the whole flow may be tried again.
_task = task(cache_policy=NO_CACHE, persist_result=False, retries=0)


def _flow(function: Callable[..., list[str]]) -> PrivateFlow:
    return PrivateFlow(function, name=f"grf-{function.__name__}", persist_result=False)


def _execute(prepare: Callable[..., Job], *paths: Any, overrides: list[str] | None) -> list[str]:
    with scrubbing_errors(), showing_progress() as progress:
        job = prepare(*paths, restore(overrides or []))
        lines = job.execute(progress, lambda stage: _task(scrubbing_errors()(stage)))
    if get_current_settings().api.url:  # the temporary server has no UI to show it in
        code_block = textwrap.indent("\n".join(lines), "    ")
        create_markdown_artifact(code_block, key=f"grf-{job.kind}", description="Summary")
    return lines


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
        Settings as KEY=VALUE, for the sections data, output and dask.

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
