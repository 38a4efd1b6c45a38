"""Output folders that appear whole or not at all, and stay as private as the user made them."""

import ctypes
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import locket
import platformdirs

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.folders.access import copy_access, must_stay
from grf_pipeline.runtime.folders.inventory import (
    WORK_INSIDE,
    check_replaceable,
    files_in,
    refill,
    write_inventory,
)
from grf_pipeline.runtime.folders.latest import point_to_latest
from grf_pipeline.runtime.folders.upload import upload, withdraw
from grf_pipeline.runtime.locations import Location, is_url
from grf_pipeline.runtime.redaction import redact

MOST_SIMULTANEOUS = 64
# In a work folder: checkpoints; the output being replaced; a note of each dated upload under way.
KEPT, PREVIOUS, UPLOADING = "kept", "old", "uploading-"


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can (Linux's renameat2)."""
    here, exchange = -100, 2
    with suppress(AttributeError, OSError, TypeError):
        swap = ctypes.CDLL(None).renameat2
        return bool(swap(here, os.fsencode(first), here, os.fsencode(second), exchange) == 0)
    return False


def _move_in(staging: Path, target: Path, kind: str) -> None:
    def move_file(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(target / name)

    for entry in (*staging.iterdir(), staging):  # the user may have closed model/ alone
        copy_access(target / entry.relative_to(staging), entry)
    if staging.is_relative_to(target):
        refill(target, kind, files_in(staging), move_file)
    elif not (target.exists() and _exchange(staging, target)):
        if target.exists():
            target.rename(staging.with_name(PREVIOUS))
        staging.rename(target)


def _workplaces(target: Location, dated: bool) -> list[Path]:
    """Hidden folders on the target's own disk. Dated runs share theirs, so that they can resume."""
    stem = str(target).rpartition("/")[0] + "/run" if dated else str(target)
    if is_url(stem):
        name = hashlib.sha256(stem.encode()).hexdigest()[:16]
        stem = str(platformdirs.user_cache_path("grf-pipeline") / "outputs" / name)
    elif not dated and must_stay(Path(stem)):
        return [Path(stem, WORK_INSIDE)]
    slots = range(MOST_SIMULTANEOUS) if dated else [""]
    return [Path(stem).with_name(f".{Path(stem).name}.work{slot}") for slot in slots]


def kept_folder(target: Path) -> Path:
    """Where `publishing` keeps the checkpoints of an undated output. It may not exist yet."""
    return _workplaces(target, dated=False)[0] / KEPT


def _claim(target: Location, dated: bool, stack: ExitStack) -> Path:
    """Lock a work folder, and make it no more open than the target."""
    shown = redact(str(target))
    if not is_url(target) and Path(target).exists() and not os.access(target, os.W_OK):
        raise InputError(f"Cannot write {shown}: it is read-only. Choose another path.")
    for folder in _workplaces(target, dated):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock: Any = locket.lock_file(str(folder / "lock"), timeout=0)
            stack.enter_context(lock)
            if is_url(target):
                folder.chmod(0o700)  # who may read the store is not known here
            else:
                copy_access(Path(target), folder)
        except locket.LockError:
            continue
        except OSError as error:
            message = f"Cannot write {shown}: {error.strerror}. Choose another path."
            raise InputError(message) from error
        return folder
    raise InputError(f"Another run is writing {shown}. Wait for it, or choose another path.")


def _tidy(work: Path, target: Location) -> None:
    """Undo what an interrupted attempt, this one or an earlier one, left half done."""
    previous = work / PREVIOUS
    if previous.exists() and not Path(target).exists():  # stopped between two renames
        previous.rename(target)
    for leftover in (*work.glob("new-*"), previous):
        shutil.rmtree(leftover, ignore_errors=True)
    for note in work.glob(f"{UPLOADING}*"):
        if withdraw(f"{str(target).rpartition('/')[0]}/{note.name.removeprefix(UPLOADING)}"):
            note.unlink()


@contextmanager
def publishing(target: Location, kind: str, dated: bool = False) -> Iterator[tuple[Path, Path]]:
    """Fill a folder that takes the place of `target`, an absolute path or a URL, on success.

    Yields that folder, and one for checkpoints, which outlives a failure and serves the next
    attempt. A target that exists keeps its mode and group. An output of another `kind` (such as
    "run") is never replaced. A `dated` target is one of many runs in the folder above it.
    """
    check_replaceable(target, kind)
    with ExitStack() as stack:
        work = _claim(target, dated, stack)
        staging, kept = work / f"new-{uuid.uuid4().hex}", work / KEPT
        _tidy(work, target)
        staging.mkdir()
        try:
            yield staging, kept
            write_inventory(staging, kind, files_in(staging))
            check_replaceable(target, kind)  # files may have been added during a long run
            if not is_url(target):
                _move_in(staging, Path(target), kind)
            else:
                if dated:
                    (work / f"{UPLOADING}{str(target).rpartition('/')[2]}").touch()
                upload(staging, str(target), kind)
            if dated:
                point_to_latest(str(target).rpartition("/")[0])
            shutil.rmtree(kept, ignore_errors=True)
        finally:
            _tidy(work, target)
            if not (kept.exists() or any(work.glob(f"{UPLOADING}*"))):
                shutil.rmtree(work, ignore_errors=True)
