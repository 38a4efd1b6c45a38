"""The Prefect flows. Each stage is a task; flows and tasks exchange only paths and settings."""

from collections.abc import Callable

from prefect import task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.settings import get_current_settings

from grf_flows.job import Job, Stage
from grf_flows.private_flow import PrivateFlow
from grf_flows.run import Run
from grf_flows.scoring import Prediction
from grf_flows.secrecy import restore, scrubbing_errors
from grf_flows.study import StudyJob


def _as_task(stage: Stage) -> None:
    def call() -> None:
        with scrubbing_errors():
            stage()

    # A stage frees its inputs, so a retry would fail for that reason and hide the real one.
    # A retry of the whole flow starts afresh, from the checkpoints.
    task(name=stage.__name__, cache_policy=NO_CACHE, persist_result=False, retries=0)(call)()


def _flow(function: Callable[..., list[str]]) -> PrivateFlow:
    return PrivateFlow(function, name=f"grf-{function.__name__}", persist_result=False)


def _execute(
    kind: Callable[..., Job], *arguments: object, overrides: list[str] | None
) -> list[str]:
    with scrubbing_errors():
        job = kind(*arguments, restore(overrides or []))
        job.execute(_as_task)
    report = job.report()
    if get_current_settings().api.url:  # the temporary server has no UI to show it in
        text = "\n".join(f"    {line}" for line in "\n".join(report).splitlines())  # a code block
        create_markdown_artifact(text, key=f"grf-{job.kind}", description="Summary")
    return report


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
    >>> run("conf/quickstart.toml", ["forest.n_estimators=200"])  # doctest: +SKIP
    """
    return _execute(Run, config, overrides=overrides)


@_flow
def predict(
    model: str, data: str, out: str, moment: str | None = None, overrides: list[str] | None = None
) -> list[str]:
    """Score a file with a saved model. Returns the summary."""
    return _execute(Prediction, model, data, out, moment, overrides=overrides)


@_flow
def study(config: str, overrides: list[str] | None = None) -> list[str]:
    """Run, or resume, the Monte Carlo study that a config describes. Returns its summary."""
    return _execute(StudyJob, config, overrides=overrides)
