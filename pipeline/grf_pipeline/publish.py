"""Output folders that appear whole or not at all, and replace nothing but our own files."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grf_pipeline.errors import InputError

INVENTORY = ".grf-pipeline.json"
_LITTER = {".DS_Store", "Thumbs.db", INVENTORY}


def _files(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if not path.is_dir() or path.is_symlink())
    return sorted(path.relative_to(folder).as_posix() for path in found if path.name not in _LITTER)


def check_replaceable(target: Path, kind: str) -> None:
    """Refuse unless `target` is absent, empty, or holds only what we wrote as the same `kind`."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    try:
        inventory = json.loads((target / INVENTORY).read_text(encoding="utf-8"))
        written, files = inventory["kind"], inventory["files"]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f"{target} exists and grf-pipeline did not write it. Choose another output path."
        ) from None
    if written != kind:
        raise InputError(f"{target} holds a {written}, not a {kind}. Choose another output path.")
    if foreign := sorted(set(_files(target)) - set(files)):
        raise InputError(
            f"{target} holds {foreign[0]}, which grf-pipeline did not write and will not delete. "
            "Move it, or choose another output path."
        )


@contextmanager
def publishing(target: Path, kind: str) -> Iterator[Path]:
    """Yield a hidden folder beside `target`, which takes its place if the block succeeds."""
    target = target.expanduser().resolve()
    check_replaceable(target, kind)
    stem = f".{target.name}.{uuid.uuid4().hex[:8]}"
    staging, previous = target.with_name(f"{stem}.new"), target.with_name(f"{stem}.old")
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror}. Choose another path."
        ) from error
    try:
        yield staging
        inventory = json.dumps({"kind": kind, "files": _files(staging)})
        (staging / INVENTORY).write_text(inventory, encoding="utf-8")
        check_replaceable(target, kind)  # files may have been added during a long run
        if target.exists():
            target.rename(previous)
        staging.rename(target)
    finally:
        if previous.exists() and not target.exists():
            previous.rename(target)
        for leftover in (staging, previous):
            shutil.rmtree(leftover, ignore_errors=True)
