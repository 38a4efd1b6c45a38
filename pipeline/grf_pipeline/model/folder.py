"""Save a model to a folder, and open one: of any format, and from a path or a URL."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from grf_pipeline.model.fitted import Model
from grf_pipeline.model.readers import upgrade
from grf_pipeline.model.schema import model_state, restore_model
from grf_pipeline.moments import MOMENTS, CustomMoment, make_moment
from grf_pipeline.moments.base import Moment
from grf_pipeline.runtime import storage
from grf_pipeline.runtime.checkpoints import State
from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.folders.latest import latest_run
from grf_pipeline.runtime.folders.publishing import publishing
from grf_pipeline.runtime.locations import Location, anchor, is_url, open_location


def save_model(model: Model, path: str) -> None:
    with publishing(anchor(path, Path()), "model") as (folder, _):
        storage.write_state(folder, model_state(model))


@contextmanager
def model_folder(path: Location) -> Iterator[Path]:
    """A run's folder stands for the model in it, and a folder of dated runs for the latest.

    A model at a URL is copied here for a while.
    """
    path = anchor(path, Path())
    system, root = open_location(path := latest_run(path) or path)
    root += "/model" * system.isdir(f"{root}/model")
    if not is_url(path):
        yield Path(root)
        return
    if not system.exists(f"{root}/{storage.DESCRIPTION}"):
        raise InputError(f"{path} is not a saved model: it has no {storage.DESCRIPTION}.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as copy:
        system.get(f"{root}/", copy, recursive=True)
        yield Path(copy)


def _bind_moment(saved: State, given: Any, path: str) -> Moment:
    """Models store no code, so the user's own ψ or subclass must be `given` again."""
    name = saved["name"]
    if given is None and name not in MOMENTS:
        example = "psi" if name == CustomMoment.name else "MyMoment"
        raise InputError(
            f"{path} was fitted with a moment of your own, and models store no code. Pass it: "
            f"load(path, moment={example}), or grf predict --moment file.py:{example}."
        )
    if given is None or getattr(given, "name", CustomMoment.name) == name:
        return make_moment(given or name, saved["options"])
    if name in MOMENTS:
        raise InputError(f"{path} uses the built-in {name} moment. Do not pass one.")
    raise InputError(f"The moment given is not the {name} moment with which {path} was fitted.")


def read_stored(path: str) -> State:
    """A model's or an export's, in the current format."""
    with model_folder(path) as folder:
        return upgrade(storage.read_state(folder))


def model_from(state: State, moment: Any, path: str) -> Model:
    model = restore_model(state, _bind_moment(state["moment"], moment, path))
    actual, expected = model.predictor.equations.fingerprint(), state["fingerprint"]
    if len(actual) != len(expected) or not np.allclose(actual, expected, rtol=1e-4, atol=1e-4):
        raise InputError(f"The moment given is not the one with which {path} was fitted.")
    return model
