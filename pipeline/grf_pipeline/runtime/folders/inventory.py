"""The list of files that we wrote in an output, so that we replace nothing but our own."""

import json
from collections.abc import Callable

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.locations import Location, open_location
from grf_pipeline.runtime.redaction import redact

INVENTORY, MANIFEST = ".grf-pipeline.json", "manifest.json"
WORK_INSIDE = ".grf-pipeline.work"  # holds unfinished files, in an output that cannot be renamed
_LITTER = {".DS_Store", "Thumbs.db", INVENTORY}


def files_in(folder: Location) -> list[str]:
    """The relative names of a folder's files, without our own bookkeeping."""
    system, root = open_location(folder)
    names = (name.removeprefix(root).lstrip("/") for name in system.find(root))
    return sorted(
        name
        for name in names
        if name.rpartition("/")[2] not in _LITTER and not name.startswith(f"{WORK_INSIDE}/")
    )


def check_replaceable(target: Location, kind: str) -> None:
    """Refuse unless `target` is absent, empty, or holds only what we wrote as the same `kind`."""
    if not (present := files_in(target)):
        return
    (system, root), shown = open_location(target), redact(str(target))
    try:
        inventory = json.loads(system.cat_file(f"{root}/{INVENTORY}"))
        written, files = inventory["kind"], inventory["files"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{shown} exists and grf-pipeline did not write it. Choose another output path."
        ) from None
    if written != kind:
        raise InputError(f"{shown} holds a {written}, not a {kind}. Choose another output path.")
    if foreign := sorted(set(present) - set(files)):
        raise InputError(
            f"{shown} holds {foreign[0]}, which grf-pipeline did not write and will not delete. "
            "Move it, or choose another output path."
        )


def write_inventory(folder: Location, kind: str, files: list[str]) -> None:
    """Record that `files` in `folder` are ours, and make up an output of this `kind`."""
    system, root = open_location(folder)
    system.pipe_file(f"{root}/{INVENTORY}", json.dumps({"kind": kind, "files": files}).encode())


def refill(target: Location, kind: str, new: list[str], bring: Callable[[str], object]) -> None:
    """Replace an output file by file, where it cannot be swapped whole.

    `bring` puts the file of one `new` relative name in its place. The manifest leaves first and
    arrives last. The tables, which globs read, come just before it.
    """
    (system, root), old = open_location(target), files_in(target)
    write_inventory(target, kind, old + new)
    for file in sorted(old, key=MANIFEST.__ne__):
        if file == MANIFEST or file not in new:
            system.rm_file(f"{root}/{file}")
    for file in sorted(new, key=lambda name: (name == MANIFEST, name.endswith(".parquet"))):
        bring(file)
    write_inventory(target, kind, new)
