"""`grf serve`: run a config on its schedule, as a Prefect deployment."""

from collections.abc import Sequence
from pathlib import Path

from prefect.client.schemas.schedules import CronSchedule
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from grf_flows import flows
from grf_flows.run import Run
from grf_flows.secrecy import withhold
from grf_pipeline.errors import InputError


def serve(config: str, overrides: Sequence[str]) -> None:
    """Register the deployment, and execute its runs until stopped."""
    path, overrides = Path(config).resolve(), [*overrides, "output.dated=true"]
    settings = Run(config, overrides).config.schedule
    if settings is None:
        raise InputError(
            f'{config} has no [schedule]. Add one, with cron = "0 6 * * *" or the like.'
        )
    try:
        when = CronSchedule(cron=settings.cron, timezone=settings.timezone)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{config}: schedule.{first['loc'][0]}: {first['msg'][:200]}") from None
    if not get_current_settings().api.url:
        raise InputError("A schedule needs a Prefect server. Start one, and set PREFECT_API_URL.")
    flows.run.serve(
        name=settings.name or path.stem,
        schedules=[when],
        parameters={"config": str(path), "overrides": withhold(overrides)},
        global_limit=settings.concurrency_limit,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
