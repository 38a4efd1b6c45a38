"""The errors and warnings that users see, and settings checked against their annotations."""

import dataclasses
import difflib
import errno
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import pydantic

from grf_pipeline.runtime.cautions import Caution, Code

Checked = TypeVar("Checked")


class InputError(ValueError):
    """The data or the settings cannot be used. The message names the cause and the remedy.

    It is a `ValueError`.

    Examples
    --------
    >>> from grf_pipeline import CausalForest, InputError
    >>> try:
    ...     CausalForest().fit([[1], [2]], [3, 4])
    ... except InputError as error:
    ...     print(error)
    The causal moment needs the treatment. Add it.
    """


class ClusterError(RuntimeError):
    """The cluster cannot do the work. The message names the cause and the remedy."""


class UnlikeWorkerError(ClusterError):
    """A process of the cluster would give other results. Trying again cannot help."""


_PASSING_CODES = {
    "EIO",
    "EREMOTEIO",
    "EAGAIN",
    "EBUSY",
    "ESTALE",
    "ENETDOWN",
    "ENETUNREACH",
    "EHOSTUNREACH",
}
# By name, since botocore and aiohttp have their own and need not be installed.
_PASSING_KINDS = {"ConnectionError", "TimeoutError", "HTTPClientError", "ClientConnectionError"}


def is_passing(error: BaseException) -> bool:
    """Whether it is a failure of storage or of the cluster that another attempt may not meet."""
    if isinstance(error, ClusterError):
        return not isinstance(error, UnlikeWorkerError)
    code = errno.errorcode.get(error.errno or 0) if isinstance(error, OSError) else None
    return code in _PASSING_CODES or any(
        own.__name__ in _PASSING_KINDS for own in type(error).__mro__
    )


class EstimationWarning(UserWarning):
    """The result stands, with a caveat, such as poor overlap or a weak instrument.

    It is a `UserWarning`, so Python's filters can silence it or make it an error.

    Attributes
    ----------
    code : str
        What kind of caveat it is. Unlike the message, it stays the same in later releases.

    Examples
    --------
    >>> import warnings
    >>> from grf_pipeline import EstimationWarning, RegressionForest
    >>> X, y = [[x] for x in range(100)], list(range(100))
    >>> forest = RegressionForest(n_estimators=50, bag_size=1).fit(X, y)
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     table = forest.estimate([[50]])
    >>> caught[0].category is EstimationWarning
    True
    >>> str(caught[0].message).partition(":")[0]
    'There are no standard errors or intervals'
    >>> caught[0].message.code
    'no_std_error'
    """

    code: Code


def issue_warning(caution: Caution) -> None:
    warning = EstimationWarning(str(caution))
    warning.code = caution.code
    warnings.warn(warning, stacklevel=4)


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put a file's name in front of any complaint about its content."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them."""
    names = list(known)
    if close := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]!r}?"
    listed = ", ".join(names[:30]) + (", …" if len(names) > 30 else "")
    return f"Choose from: {listed}." if names else "Remove it."


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def checked(kind: type[Checked], values: Mapping[str, Any], section: str = "") -> Checked:
    """Build the dataclass `kind`. Errors name the key, after `section` if there is one."""
    prefix = f"{section}." if section else ""
    if not isinstance(values, Mapping):
        raise InputError(f"{section} must be a table of settings, written [{section}].")
    for key in values:
        if key not in (known := field_names(kind)):
            raise InputError(f"Unknown key {prefix}{key}. {suggest(key, known)}")
    plain = {
        key: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for key, value in values.items()
    }
    try:
        return _adapter(kind).validate_python(plain)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = f"{prefix}{first['loc'][0]}"
        if first["type"] == "missing":
            raise InputError(f"{key} is required. Add it.") from None
        raise InputError(f"{key} = {first['input']!r} is not valid: {first['msg']}.") from None


def field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def fields_of(source: object, kind: Any) -> dict[str, Any]:
    """The attributes of `source` that the dataclass `kind` declares."""
    return {name: getattr(source, name) for name in field_names(kind)}
