"""The Prefect flows. Each stage is a task; flows and tasks exchange only paths and settings."""

from prefect import flow, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.settings import get_current_settings

from grf_flows.job import Job, Stage
from grf_flows.run import Run
from grf_flows.scoring import Prediction
from grf_flows.study import StudyJob


def _as_task(stage: Stage) -> None:
    def call() -> None:
        stage()

    task(name=stage.__name__, cache_policy=NO_CACHE, persist_result=False)(call)()


def _execute(job: Job) -> list[str]:
    job.execute(_as_task)
    report = job.report()
    if get_current_settings().api.url:  # the temporary server has no UI to show it in
        text = "\n".join(f"    {line}" for line in "\n".join(report).splitlines())  # a code block
        create_markdown_artifact(text, key=f"grf-{job.kind}", description="Summary")
    return report


@flow(name="grf-run", persist_result=False)
def run(config: str, overrides: list[str] | None = None) -> list[str]:
    """Fit, estimate and publish the run that a config describes. Returns its summary."""
    return _execute(Run(config, overrides or []))


@flow(name="grf-predict", persist_result=False)
def predict(
    model: str, data: str, out: str, moment: str | None = None, overrides: list[str] | None = None
) -> list[str]:
    """Score a file with a saved model. Returns the summary."""
    return _execute(Prediction(model, data, out, moment, overrides or []))


@flow(name="grf-study", persist_result=False)
def study(config: str, overrides: list[str] | None = None) -> list[str]:
    """Run, or resume, the Monte Carlo study that a config describes. Returns its summary."""
    return _execute(StudyJob(config, overrides or []))
