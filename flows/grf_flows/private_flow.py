"""A Prefect flow that leaves no secret on its server, and no temporary server open to others."""

import secrets
from contextlib import ExitStack
from typing import Any

from prefect import Flow
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_SERVER_API_AUTH_STRING,
    get_current_settings,
    temporary_settings,
)

from grf_flows.secrecy import public

_AUTH_STRING = f"grf:{secrets.token_urlsafe()}"
_for_good = ExitStack()  # the temporary server serves all later flows of the process too


def _protect_temporary_server() -> None:
    """Every local user can reach loopback. A real server's credentials are left alone."""
    settings = get_current_settings()
    if not settings.api.url and not (settings.server.api.auth_string and settings.api.auth_string):
        both_ends = (PREFECT_API_AUTH_STRING, PREFECT_SERVER_API_AUTH_STRING)
        _for_good.enter_context(temporary_settings(dict.fromkeys(both_ends, _AUTH_STRING)))


def _masked(value: Any) -> Any:
    if isinstance(value, list):
        return [_masked(part) for part in value]
    return public(value) if isinstance(value, str) else value


class PrivateFlow(Flow[..., list[str]]):
    """The function gets its real arguments, and Prefect stores them with their secrets masked."""

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        stored = super().serialize_parameters(parameters)
        return {name: _masked(value) for name, value in stored.items()}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        _protect_temporary_server()
        return super().__call__(*arguments, **keywords)
