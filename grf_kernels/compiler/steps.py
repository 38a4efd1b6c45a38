"""Compile a step only as far as its callers need it.

Numba would optimise each step together with all that it calls, and make machine code of that. So
the innermost ones were worked on again at every level, and then thrown away but for the last.
"""

from typing import Any

from numba.core import codegen, compiler

_Library: Any = codegen.JITCodeLibrary
_Compiler: Any = compiler.Compiler


class _NoEngine:
    def set_env(self, name: str, environment: Any) -> None:
        """A step has no Python wrapper, which is all that reads its environment."""


class _LinkedOnly(_Library):
    """It is linked into kernels, and never reaches the execution engine itself."""

    codegen = _NoEngine()

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class StepCompiler(_Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _LinkedOnly(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)
