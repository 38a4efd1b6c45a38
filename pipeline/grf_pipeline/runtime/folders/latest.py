"""The latest finished run among the dated ones in a folder."""

import json
import uuid

from grf_pipeline.runtime.folders.inventory import MANIFEST
from grf_pipeline.runtime.locations import Location, open_location

# A link would not work in an object store, and globs would count its run twice.
LATEST = "latest.json"


def latest_run(folder: Location) -> str | None:
    """Its location. A run is finished once it has its manifest."""
    system, root = open_location(folder)
    if not system.isdir(root):
        return None
    names = (path.rstrip("/").rpartition("/")[2] for path in system.ls(root, detail=False))
    runs = sorted((name for name in names if name.startswith("run=")), reverse=True)
    finished = (name for name in runs if system.exists(f"{root}/{name}/{MANIFEST}"))
    return next((f"{folder}/{name}" for name in finished), None)


def point_to_latest(folder: Location) -> None:
    """Replace LATEST in one step. Of simultaneous runs, it names the last to have started."""
    (system, root), name = open_location(folder), str(latest_run(folder)).rpartition("/")[2]
    pointer = {"run": name.removeprefix("run="), "folder": name}
    system.pipe_file(draft := f"{root}/.{uuid.uuid4().hex}", json.dumps(pointer).encode())
    system.mv(draft, f"{root}/{LATEST}")
