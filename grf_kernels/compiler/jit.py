"""The three ways to compile a function, with the compiler's options set once for all of them.

A kernel is called from Python. A step is part of a kernel. A callback is handed to a kernel.
"""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import extending, types

from grf_kernels.compiler.cache import checked_cache, own_folder
from grf_kernels.compiler.steps import StepCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

# Callers allocate every buffer, so kernels run without Numba's reference counting (_nrt), whose
# atomic operations would cost more than a small node's split search. That option and the two
# that omit wrappers are undocumented, so tests check that they still work. No fastmath: every
# processor must round alike.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_loading = threading.Lock()  # `own_folder` changes a setting of the whole process
# Numba compiles a step again for each literal that it is given. This cast hides the literal.
as_int64 = cast(Callable[[int], int], np.int64)


@contextmanager
def _compiling(function: Callable[..., Any]) -> Iterator[None]:
    """The compiler makes many lasting objects, which it is a waste to search for garbage."""
    with checked_cache(function):
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


@functools.cache
def _dispatcher(function: Callable[..., Any]) -> Any:
    with own_folder(function):
        dispatcher: Any = numba.njit(cache=True, **_OPTIONS)(function)
    dispatcher.compile = _compiling(function)(dispatcher.compile)
    return dispatcher


def kernel(function: Function) -> Function:
    """Compile, on first use, a function that Python calls. Other kernels cannot call it."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        with _loading:
            dispatcher = _dispatcher(function)
        return dispatcher(*arguments)

    return cast(Function, call)


def step(function: Function) -> Function:
    """Compile a part of a kernel. It is inlined into its callers; Python cannot call it."""
    options: dict[str, Any] = (
        _OPTIONS | _UNWRAPPED | {"forceinline": True, "pipeline_class": StepCompiler}
    )
    return cast(Function, numba.njit(**options)(function))


@functools.cache
def _c_function(function: Callable[..., Any], signature: Any) -> Any:
    with _compiling(function), own_folder(function):
        return numba.cfunc(signature, cache=True, **_OPTIONS)(function)


@kernel
def _invoke(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return function(*arguments)


class _Callback(types.WrapperAddressProtocol):
    """A `numba.cfunc` that is compiled when a kernel first asks for its address."""

    def __init__(self, signature: Any, function: Callable[..., Any]) -> None:
        self.type, self._function = types.FunctionType(signature), function

    def signature(self) -> Any:
        return self.type.signature

    def __wrapper_address__(self) -> int:
        with _loading:
            return _c_function(self._function, self.signature()).address

    def __call__(self, *arguments: Any) -> Any:
        return _invoke(self, arguments)


@extending.typeof_impl.register(_Callback)
def _type_of_callback(value: _Callback, context: Any) -> Any:
    """Numba would build this type anew in every call, which takes as long as a few small trees."""
    return value.type


def callback(signature: Any) -> Callable[[Function], Function]:
    """Compile a function that is passed to kernels, with a signature from callbacks.py.

    A kernel sees only its address, so one cached kernel serves every callback. It must not raise:
    the error would be printed, and the kernel would go on as if it had returned 0.
    """
    return cast(Any, functools.partial(_Callback, signature))
