"""The index of pandas inputs: rows are matched by it, and results carry it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from grf_pipeline.runtime.errors import InputError


def is_lazy(data: Any) -> bool:
    """Whether it is a Dask collection."""
    return hasattr(data, "__dask_graph__")


def collected(data: Any) -> Any:
    """A Dask collection as the table or array that it stands for; anything else as it is."""
    return data.compute() if is_lazy(data) else data


def labels_of(data: Any) -> pd.Index | None:
    return data.index if isinstance(data, pd.Series | pd.DataFrame) else None


def align(data: Any, index: pd.Index | None, name: str, owner: str) -> Any:
    """`data` in the order of `index`, which is that of `owner`. Arrays stay as they are."""
    labels = labels_of(data := collected(data))
    if labels is None or index is None or len(labels) != len(index) or labels.equals(index):
        return data
    remedy = "Give both the same index or, to match rows by position, pass .to_numpy()."
    if not (labels.is_unique and index.is_unique and labels.isin(index).all()):
        raise InputError(f"The index of {name} differs from that of {owner}. {remedy}")
    if isinstance(labels, pd.RangeIndex):  # it may be a new one, or come from a reversal
        raise InputError(f"{name} has the index of {owner} in another order. {remedy}")
    return data.reindex(index)


def align_inputs(given: Mapping[str, Any]) -> tuple[dict[str, Any], pd.Index | None]:
    """The arguments in the order of the first that has an index of the rows; and that index."""
    inputs = {key: collected(value) for key, value in given.items()}
    labels = [(key, labels_of(data)) for key, data in inputs.items() if not key.endswith("_hat")]
    owner, index = next(((key, rows) for key, rows in labels if rows is not None), ("", None))
    for key, data in inputs.items():
        if key.endswith("_hat") and isinstance(data, Mapping):  # propensities by arm
            inputs[key] = {arm: align(part, index, key, owner) for arm, part in data.items()}
        else:
            inputs[key] = align(data, index, key, owner)
    return inputs, index


def label_rows(table: pd.DataFrame, index: pd.Index | None) -> pd.DataFrame:
    """Give a result, which has the same number of lines for each row, its rows' labels."""
    if index is None or index.equals(pd.RangeIndex(len(index))):  # it only counts the rows
        return table
    return table.set_axis(index.repeat(len(table) // len(index)))


def _serialised(index: pd.Index) -> Any:
    stored = pa.ipc.serialize_pandas(pd.DataFrame(index=index), preserve_index=True)
    restore_labels(array := np.frombuffer(stored, np.uint8))  # Arrow writes more than it can read
    return array


def store_labels(index: pd.Index | None) -> Any:
    """Plain values or an array. Labels that Arrow cannot hold are stored as text."""
    if index is None:
        return None
    if isinstance(index, pd.RangeIndex) and index.name is None:
        return [index.start, index.stop, index.step]
    try:
        return _serialised(index)
    except (pa.ArrowException, TypeError):
        text = index.to_frame(index=False).astype(str)
        return _serialised(text.set_index(list(text)).index.set_names(index.names))


def restore_labels(stored: Any) -> pd.Index | None:
    if stored is None or isinstance(stored, list):
        return None if stored is None else pd.RangeIndex(*stored)
    return pa.ipc.deserialize_pandas(pa.py_buffer(stored)).index
