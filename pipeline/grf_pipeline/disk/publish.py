"""Output folders that appear whole or not at all, and replace nothing but our own files."""

import ctypes
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import locket
import platformdirs

from grf_pipeline.disk.locations import Location, is_url, open_location
from grf_pipeline.errors import InputError

INVENTORY, MANIFEST = ".grf-pipeline.json", "manifest.json"
_LITTER = {".DS_Store", "Thumbs.db", INVENTORY}
MOST_SIMULTANEOUS = 64


def _files(folder: Location) -> list[str]:
    system, root = open_location(folder)
    found = (name.removeprefix(root).lstrip("/") for name in system.find(root))
    return sorted(name for name in found if name.rpartition("/")[2] not in _LITTER)


def check_replaceable(target: Location, kind: str) -> None:
    """Refuse unless `target` is absent, empty, or holds only what we wrote as the same `kind`."""
    if not (present := _files(target)):
        return
    system, root = open_location(target)
    try:
        inventory = json.loads(system.cat_file(f"{root}/{INVENTORY}"))
        written, files = inventory["kind"], inventory["files"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{target} exists and grf-pipeline did not write it. Choose another output path."
        ) from None
    if written != kind:
        raise InputError(f"{target} holds a {written}, not a {kind}. Choose another output path.")
    if foreign := sorted(set(present) - set(files)):
        raise InputError(
            f"{target} holds {foreign[0]}, which grf-pipeline did not write and will not delete. "
            "Move it, or choose another output path."
        )


def _inventory(kind: str, files: list[str]) -> bytes:
    return json.dumps({"kind": kind, "files": files}).encode()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can (Linux's renameat2)."""
    here, exchange = -100, 2
    with suppress(AttributeError, OSError, TypeError):
        swap = ctypes.CDLL(None).renameat2
        return bool(swap(here, os.fsencode(first), here, os.fsencode(second), exchange) == 0)
    return False


def _move_in(staging: Path, target: Path, previous: Path) -> None:
    if not (target.exists() and _exchange(staging, target)):
        if target.exists():
            target.rename(previous)
        staging.rename(target)


def _upload(staging: Path, target: Location, kind: str) -> None:
    """An object store cannot rename a folder. Its manifest leaves first and arrives last."""
    system, root = open_location(target)
    parent, _, name = root.rpartition("/")
    hidden, old, new = f"{parent or name}/.{name}.upload", _files(target), _files(staging)
    new.sort(key=MANIFEST.__eq__)
    for file in new:
        system.put_file(str(staging / file), f"{hidden}/{file}")
    system.pipe_file(f"{root}/{INVENTORY}", _inventory(kind, old + new))
    for file in sorted(set(old) - set(new) | {MANIFEST} & set(old), key=MANIFEST.__ne__):
        system.rm_file(f"{root}/{file}")
    for file in new:
        system.cp_file(f"{hidden}/{file}", f"{root}/{file}")
    system.pipe_file(f"{root}/{INVENTORY}", _inventory(kind, new))
    system.rm(hidden, recursive=True)


def _workplaces(target: Location, dated: bool) -> list[Path]:
    """Hidden folders on the target's own disk. Dated runs share theirs, so that they can resume."""
    stem = str(target).rpartition("/")[0] + "/run" if dated else str(target)
    if is_url(stem):
        name = hashlib.sha256(stem.encode()).hexdigest()[:16]
        stem = str(platformdirs.user_cache_path("grf-pipeline") / "outputs" / name)
    slots = range(MOST_SIMULTANEOUS) if dated else [""]
    return [Path(stem).with_name(f".{Path(stem).name}.work{slot}") for slot in slots]


def _claim(target: Location, dated: bool, stack: ExitStack) -> Path:
    for folder in _workplaces(target, dated):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock: Any = locket.lock_file(str(folder / "lock"), timeout=0)
            stack.enter_context(lock)
        except locket.LockError:
            continue
        except OSError as error:
            raise InputError(
                f"Cannot write {target}: {error.strerror}. Choose another path."
            ) from error
        return folder
    raise InputError(f"Another run is writing {target}. Wait for it, or choose another path.")


@contextmanager
def publishing(target: Location, kind: str, dated: bool = False) -> Iterator[tuple[Path, Path]]:
    """Yield a folder that takes the place of `target` if the block succeeds, and a second folder.

    The second is for checkpoints: it outlives a failure, and the next attempt gets it again.
    """
    check_replaceable(target, kind)
    with ExitStack() as stack:
        work = _claim(target, dated, stack)
        staging, previous, kept = work / f"new-{uuid.uuid4().hex}", work / "old", work / "kept"

        def tidy() -> None:
            if previous.exists() and not Path(target).exists():  # stopped between two renames
                previous.rename(target)
            for leftover in (*work.glob("new-*"), previous):
                shutil.rmtree(leftover, ignore_errors=True)

        tidy()
        staging.mkdir()
        try:
            yield staging, kept
            (staging / INVENTORY).write_bytes(_inventory(kind, _files(staging)))
            check_replaceable(target, kind)  # files may have been added during a long run
            if is_url(target):
                _upload(staging, target, kind)
            else:
                _move_in(staging, Path(target), previous)
            shutil.rmtree(kept, ignore_errors=True)
        finally:
            tidy()
            if not kept.exists():
                shutil.rmtree(work, ignore_errors=True)
