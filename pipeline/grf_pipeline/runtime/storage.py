"""The model format: a JSON description, and files of arrays that loading maps into memory.

An array stands in the JSON as {"$array": [dtype, shape, offset]}, in arrays.bin; a fourth item
numbers a part file instead. Nothing is pickled. The description is written last and holds a CRC-32
of each file, so a partial write reads as damage.
"""

import json
import math
import os
import shutil
import weakref
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from grf_kernels.arrays import Bytes
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.mapping import append_aligned, map_file

FORMAT_VERSION = 4
DESCRIPTION, ARRAYS, PART = "model.json", "arrays.bin", "part{}.bin"
SMALLEST_PART = 1_000_000  # bytes


class _Origin(NamedTuple):
    path: Path
    size: int
    checksum: int


_origins: dict[int, _Origin] = {}  # by the id of each mapped file that may become a part


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body).encode())


class _Writer:
    """Stores each array once, and gives its entry."""

    def __init__(self, file: IO[bytes], link: bool) -> None:
        self.file, self.link, self.checksum = file, link, 0
        self.parts: dict[_Origin, int] = {}
        self._entries: dict[int, tuple[Any, Any]] = {}

    def _place(self, array: Any) -> list[int]:
        if self.link and (origin := _origins.get(id(array.base))):
            offset = array.ctypes.data - array.base.ctypes.data
            return [offset * bool(array.size), self.parts.setdefault(origin, len(self.parts))]
        end, offset = self.file.tell(), append_aligned(self.file, array.data)
        self.checksum = zlib.crc32(array.data, zlib.crc32(bytes(offset - end), self.checksum))
        return [offset]

    def store(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if id(value) not in self._entries:
            array = np.ascontiguousarray(value)
            self._entries[id(value)] = value, [array.dtype.str, array.shape, *self._place(array)]
        return {"$array": self._entries[id(value)][1]}


def write_state(folder: Path, state: dict[str, Any], link: bool = False) -> None:
    """With `link`, large checkpoints become parts, so that a forest is written only once."""
    with (folder / ARRAYS).open("wb") as file:
        writer = _Writer(file, link)
        body = json.loads(json.dumps(state, default=writer.store))
        body = {"array_bytes": file.tell(), "array_checksum": writer.checksum} | body
    for origin, number in writer.parts.items():
        try:
            os.link(origin.path, folder / PART.format(number))
        except OSError:  # some file systems have no hard links
            shutil.copyfile(origin.path, folder / PART.format(number))
    body["parts"] = [[origin.size, origin.checksum] for origin in writer.parts]
    header = {"format_version": FORMAT_VERSION, "checksum": _checksum(body)}
    (folder / DESCRIPTION).write_text(json.dumps(header | body), encoding="utf-8")


def _open(origin: _Origin, verify: bool, linkable: bool) -> Bytes:
    with origin.path.open("rb") as file:
        data = map_file(file)
    if len(data) != origin.size:
        raise ValueError(f"{origin.path.name} has {len(data):,} bytes of {origin.size:,}")
    if verify and zlib.crc32(data.data) != origin.checksum:
        raise ValueError(f"{origin.path.name} does not match its checksum")
    if linkable and origin.size >= SMALLEST_PART:
        _origins[id(data)] = origin
        weakref.finalize(data, _origins.pop, id(data), None)
    return data


def read_state(folder: Path, verify: bool = True, checkpoint: bool = False) -> dict[str, Any]:
    """A `checkpoint` holds one result, so a model that needs any of it may link to all of it."""
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder} is not a saved model: it has no {DESCRIPTION}.")
    try:
        text = (folder / DESCRIPTION).read_text(encoding="utf-8")
        body = json.loads(text)
        if body.pop("format_version") > FORMAT_VERSION:
            raise InputError(f"{folder} was saved by a newer grf-pipeline. Upgrade to open it.")
        if body.pop("checksum") != _checksum(body):
            raise ValueError(f"{DESCRIPTION} does not match its checksum")
        origin = _Origin(folder / ARRAYS, body["array_bytes"], body["array_checksum"])
        data, arrays = _open(origin, verify, checkpoint), dict[str, Any]()
        parts = [
            _open(_Origin(folder / PART.format(number), *part), verify, linkable=True)
            for number, part in enumerate(body.get("parts", []))
        ]

        def fetch(entry: dict[str, Any]) -> Any:
            if "$array" not in entry:
                return entry
            dtype, shape, offset, *part = entry["$array"]
            size = np.dtype(dtype).itemsize * math.prod(shape)
            array = (parts[part[0]] if part else data)[offset : offset + size]
            return arrays.setdefault(str(entry), array.view(dtype).reshape(shape))

        return json.loads(text, object_hook=fetch)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The model in {folder} is damaged ({error}). Copy it again.") from error
