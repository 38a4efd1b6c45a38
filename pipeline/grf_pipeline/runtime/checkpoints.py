"""Finished work on disk, so that the same job can resume.

A result's key is a hash of our code and of everything that it was computed from. So changed data,
settings or code can never find an old result. Without a folder, nothing is hashed or kept.
"""

import shutil
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import joblib

from grf_pipeline.runtime import storage
from grf_pipeline.runtime.backend import Shared
from grf_pipeline.runtime.errors import InputError, fields_of
from grf_pipeline.runtime.version import code_version

State = dict[str, Any]  # plain values and arrays, as storage.py keeps them


class Checkpoints:
    """`earlier` is the folder of a saved model, which lists the results that it was made of."""

    def __init__(self, folder: Path | None = None, earlier: Path | None = None) -> None:
        self._folder, self._earlier = folder, earlier
        self._digests: weakref.WeakKeyDictionary[Shared, str] = weakref.WeakKeyDictionary()
        self._listed = self._read_earlier(verify=False).keys()
        self.in_use: dict[str, State] = {}
        self.reused = self.computed = 0

    def _read_earlier(self, verify: bool) -> dict[str, State]:
        with suppress(InputError):
            if self._earlier:
                return storage.read_state(self._earlier, verify).get("checkpoints", {})
        return {}

    @cached_property
    def _inherited(self) -> dict[str, State]:
        return self._read_earlier(verify=True)

    def _digest(self, part: Any) -> str:
        if not isinstance(part, Shared):
            return joblib.hash(part, "sha1")
        if part not in self._digests:
            assert is_dataclass(part)
            self._digests[part] = joblib.hash(fields_of(part, type(part)), "sha1")
        return self._digests[part]

    def key(self, *parts: Any) -> str:
        return self._digest([code_version(), *map(self._digest, parts)]) if self._folder else ""

    def get(self, key: str) -> State | None:
        state = self._inherited.get(key) if key in self._listed else None
        if state is None and self._folder:
            with suppress(InputError):  # absent, or cut short by a crash
                state = storage.read_state(self._folder / key, checkpoint=True)["value"]
        if state is not None:
            self.in_use[key] = state
            self.reused += 1
        return state

    def put(self, key: str, state: State) -> State:
        """Returns the state as it is kept: mapped from disk."""
        if self._folder:
            shutil.rmtree(self._folder / key, ignore_errors=True)
            self.computed += 1
            (self._folder / key).mkdir(parents=True)
            storage.write_state(self._folder / key, {"value": state})
            stored = storage.read_state(self._folder / key, verify=False, checkpoint=True)
            state = self.in_use[key] = stored["value"]
        return state

    def remember(self, key: str, make: Callable[[], State]) -> State:
        """Once `make` is done, its result replaces those that it kept on the way."""
        if (state := self.get(key)) is not None:
            return state
        before = {*self.in_use, key}
        state = self.put(key, make())
        for step in self.in_use.keys() - before:
            del self.in_use[step]
            shutil.rmtree(Path(self._folder or "", step), ignore_errors=True)
        return state
