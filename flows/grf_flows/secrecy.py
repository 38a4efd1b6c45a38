"""Keep a job's secrets out of its messages and out of Prefect's records.

They are the credentials in URLs, and the values of a cluster's options: any may be a token.
"""

import json
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from grf_pipeline.runtime.errors import ClusterError, InputError, UnlikeWorkerError, is_passing
from grf_pipeline.runtime.locations import is_url
from grf_pipeline.runtime.redaction import MASK, escape_controls, note_credentials, redact

SERVED = "GRF_SERVED_OVERRIDES"  # the variable through which `grf serve` hands on its secrets
SHORTEST_SECRET = 4  # masking a value such as 2 would garble every message
_OPTION = re.compile(r"(\s*dask(?:\.options[^\s=]*)?[\s=])(.+)", re.DOTALL)

_option_values: set[str] = set()


def note_options(value: Any) -> None:
    """Have `scrub` hide a cluster option's value, or all those in a table or list of them."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            note_options(part)
    elif not isinstance(value, bool) and len(text := str(value)) >= SHORTEST_SECRET:
        _option_values.update((text, repr(text)[1:-1]))


def public(argument: str) -> str:
    """A path, URL or KEY=VALUE as others may see it. `scrub` hides its secrets from then on."""
    if option := _OPTION.fullmatch(argument):
        note_options(option[2])  # as typed, since an error quotes a value that it cannot parse
        return option[1] + MASK
    if is_url(argument):
        note_credentials(argument.rstrip("'\""))
    return redact(argument)


def redacted(value: Any, mask: Callable[[str], str] = redact) -> Any:
    """A JSON value, with the secrets in all its strings masked."""
    if isinstance(value, dict):
        return {key: redacted(part, mask) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(part, mask) for part in value]
    return mask(value) if isinstance(value, str) else value


def scrub(message: str) -> str:
    """An error or a log line without secrets or control characters."""
    for value in sorted(_option_values, key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", MASK, message)
    return escape_controls(redact(message))


@contextmanager
def scrubbing_errors() -> Iterator[None]:
    """Replace an error that shows a secret, as Prefect stores its message and its traceback."""
    try:
        yield
    except Exception as error:
        details = "".join(traceback.format_exception(error))
        if scrub(details) == details:
            raise
        if is_passing(error) and not isinstance(error, ClusterError):
            raise ConnectionError(scrub(str(error))) from None
        for kind in (InputError, UnlikeWorkerError, ClusterError, OSError, MemoryError):
            if isinstance(error, kind):
                raise kind(scrub(str(error))) from None
        raise RuntimeError(scrub(details)) from None


def withhold(overrides: Sequence[str]) -> list[str]:
    """Mask a deployment's overrides. Its runs inherit the real ones through the environment."""
    masked = [public(override) for override in overrides]
    os.environ[SERVED] = json.dumps(list(zip(masked, overrides, strict=True)))
    return masked


def restore(overrides: Sequence[str]) -> list[str]:
    """The real overrides, in a run of the process that called `withhold`."""
    withheld = dict(json.loads(os.environ.get(SERVED, "[]")))
    restored = [withheld.get(override, override) for override in overrides]
    for override in restored:
        if MASK in override and public(override) == override:
            raise InputError(f"{override}: Prefect does not keep this secret. Give it again.")
    return restored
