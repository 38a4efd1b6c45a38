"""The model format: a JSON description, and one file of arrays that loading maps into memory.

An array stands in the JSON as {"$array": [dtype, shape, offset]}. Nothing is pickled.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from grf_pipeline.errors import InputError

FORMAT_VERSION = 1
DESCRIPTION, ARRAYS = "model.json", "arrays.bin"
ALIGNMENT = 64


def write_state(folder: Path, state: dict[str, Any]) -> None:
    with (folder / ARRAYS).open("wb") as file:

        def store(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            array = np.ascontiguousarray(value)
            file.write(bytes(-file.tell() % ALIGNMENT))
            entry = [array.dtype.str, array.shape, file.tell()]
            file.write(array.data)
            return {"$array": entry}

        body = json.loads(json.dumps(state, default=store))
        header = {"format_version": FORMAT_VERSION, "array_bytes": file.tell()}
    (folder / DESCRIPTION).write_text(json.dumps(header | body), encoding="utf-8")


def read_state(folder: Path) -> dict[str, Any]:
    if not (folder / DESCRIPTION).is_file():
        raise InputError(f"{folder} is not a saved model: it has no {DESCRIPTION}.")
    try:
        text = (folder / DESCRIPTION).read_text(encoding="utf-8")
        header = json.loads(text)
        if header["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was saved by a newer grf-pipeline. Upgrade to open it.")
        # Copy-on-write, because the kernels are compiled for writable arrays.
        data = np.asarray(np.memmap(folder / ARRAYS, mode="c"))
        if len(data) != header["array_bytes"]:
            raise ValueError(f"{ARRAYS} has {len(data):,} bytes of {header['array_bytes']:,}")

        def fetch(entry: dict[str, Any]) -> Any:
            if "$array" not in entry:
                return entry
            dtype, shape, offset = entry["$array"]
            size = np.dtype(dtype).itemsize * math.prod(shape)
            return data[offset : offset + size].view(dtype).reshape(shape)

        return json.loads(text, object_hook=fetch)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"The model in {folder} is damaged ({error}). Copy it again.") from error
