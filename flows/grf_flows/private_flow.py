"""A Prefect flow that leaves no secret on its server, and no temporary server open to others."""

import secrets
from contextlib import ExitStack
from typing import Any

from prefect import Flow
from prefect.settings import get_current_settings, temporary_settings

from grf_flows.secrecy import public, redacted

_AUTH = f"grf:{secrets.token_urlsafe()}"
_BOTH_ENDS: dict[Any, str] = {"api.auth_string": _AUTH, "server.api.auth_string": _AUTH}
_until_exit = ExitStack()  # the temporary server serves all later flows of the process too


def _protect_temporary_server() -> None:
    """Every local user can reach loopback. A real server's credentials are left alone."""
    settings = get_current_settings()
    if not settings.api.url and not (settings.server.api.auth_string and settings.api.auth_string):
        _until_exit.enter_context(temporary_settings(_BOTH_ENDS))


class PrivateFlow(Flow[..., list[str]]):
    """The function gets its real arguments, and Prefect stores them with their secrets masked."""

    # No option masks parameters: Prefect stores them before it casts any to a secret type.
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return redacted(super().serialize_parameters(parameters), public)

    # The temporary server starts before any hook of a flow runs.
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        _protect_temporary_server()
        return super().__call__(*arguments, **keywords)

    def with_options(self, **options: Any) -> Any:
        changed = super().with_options(**options)
        changed.__class__ = type(self)  # Prefect returns a plain Flow, which would store secrets
        return changed
