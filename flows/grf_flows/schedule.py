"""`grf serve`: run a config on its schedule, as a Prefect deployment."""

import zoneinfo
from collections.abc import Sequence
from pathlib import Path

from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from grf_flows import flows
from grf_flows.config import read_run_config
from grf_flows.secrecy import withhold
from grf_pipeline.runtime.errors import InputError, suggest


def serve(config: str, overrides: Sequence[str]) -> None:
    """Register the deployment, and execute its runs until stopped."""
    path, overrides = Path(config).resolve(), [*overrides, "output.dated=true"]
    settings = read_run_config(Path(config), overrides).schedule
    if settings is None:
        raise InputError(f'{config} has no [schedule]. Add one, such as cron = "0 6 * * *".')
    if (zone := settings.timezone) not in (zones := sorted(zoneinfo.available_timezones())):
        raise InputError(f"{config}: schedule.timezone = {zone!r}. {suggest(zone, zones)}")
    try:
        schedule = Cron(settings.cron, timezone=zone)
    except ValueError as error:
        raise InputError(f"{config}: schedule.cron: {error}") from None
    if not get_current_settings().api.url:
        raise InputError("A schedule needs a Prefect server. Start one, and set PREFECT_API_URL.")
    flows.run.serve(
        name=settings.name or path.stem,
        schedule=schedule,
        parameters={"config": str(path), "overrides": withhold(overrides)},
        global_limit=settings.concurrency_limit,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
