"""Publish to an object store, which can copy a file but cannot rename a folder."""

from contextlib import suppress
from pathlib import Path

from grf_pipeline.runtime.folders.inventory import MANIFEST, WORK_INSIDE, files_in, refill
from grf_pipeline.runtime.locations import open_location


def upload(staging: Path, target: str, kind: str) -> None:
    """Send the files under names that no glob of tables matches, then copy them into place."""
    system, root = open_location(target)
    files = files_in(staging)
    sent = {file: f"{root}/{WORK_INSIDE}/{number}.part" for number, file in enumerate(files)}
    for file in files:
        system.put_file(str(staging / file), sent[file])
    refill(target, kind, files, lambda file: system.cp_file(sent[file], f"{root}/{file}"))
    system.rm(f"{root}/{WORK_INSIDE}", recursive=True)


def withdraw(dated_run: str) -> bool:
    """Remove what an interrupted upload left at a dated run's URL. One with its manifest is whole.

    If the store fails, return False. An error would hide why the upload stopped.
    """
    with suppress(Exception):
        system, root = open_location(dated_run)
        unfinished = f"{root}/{WORK_INSIDE}" if system.exists(f"{root}/{MANIFEST}") else root
        if system.exists(unfinished):
            system.rm(unfinished, recursive=True)
        return True
    return False
