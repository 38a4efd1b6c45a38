"""The model format: a JSON description, and one file of arrays that loading maps into memory.

An array stands in the JSON as {"$array": [dtype, shape, offset]}. Nothing is pickled. The
description is written last and holds a CRC-32 of each file, so a partial write reads as damage.
"""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from grf_pipeline.disk.spill import append_aligned, map_file
from grf_pipeline.errors import InputError

FORMAT_VERSION = 1
DESCRIPTION, ARRAYS = "model.json", "arrays.bin"


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body).encode())


def write_state(folder: Path, state: dict[str, Any]) -> None:
    """An array that occurs twice is stored once."""
    stored: dict[int, tuple[Any, Any]] = {}
    checksum = 0
    with (folder / ARRAYS).open("wb") as file:

        def store(value: Any) -> Any:
            nonlocal checksum
            if isinstance(value, np.generic):
                return value.item()
            if id(value) not in stored:
                array, end = np.ascontiguousarray(value), file.tell()
                offset = append_aligned(file, array.data)
                checksum = zlib.crc32(array.data, zlib.crc32(bytes(offset - end), checksum))
                stored[id(value)] = value, {"$array": [array.dtype.str, array.shape, offset]}
            return stored[id(value)][1]

        body = json.loads(json.dumps(state, default=store))
        body = {"array_bytes": file.tell(), "array_checksum": checksum} | body
    header = {"format_version": FORMAT_VERSION, "checksum": _checksum(body)}
    (folder / DESCRIPTION).write_text(json.dumps(header | body), encoding="utf-8")


def _verify(body: dict[str, Any], data: Any) -> None:
    if body.pop("checksum") != _checksum(body):
        raise ValueError(f"{DESCRIPTION} does not match its checksum")
    if len(data) != body["array_bytes"]:
        raise ValueError(f"{ARRAYS} has {len(data):,} bytes of {body['array_bytes']:,}")
    if zlib.crc32(data) != body["array_checksum"]:
        raise ValueError(f"{ARRAYS} does not match its checksum")


def read_state(folder: Path, verify: bool = True) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder} is not a saved model: it has no {DESCRIPTION}.")
    try:
        text = (folder / DESCRIPTION).read_text(encoding="utf-8")
        body = json.loads(text)
        if body.pop("format_version") > FORMAT_VERSION:
            raise InputError(f"{folder} was saved by a newer grf-pipeline. Upgrade to open it.")
        with (folder / ARRAYS).open("rb") as file:
            data = map_file(file)
        if verify:
            _verify(body, data)
        arrays: dict[str, Any] = {}

        def fetch(entry: dict[str, Any]) -> Any:
            if "$array" not in entry:
                return entry
            dtype, shape, offset = entry["$array"]
            size = np.dtype(dtype).itemsize * math.prod(shape)
            array = data[offset : offset + size].view(dtype).reshape(shape)
            return arrays.setdefault(str(entry), array)

        return json.loads(text, object_hook=fetch)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The model in {folder} is damaged ({error}). Copy it again.") from error
