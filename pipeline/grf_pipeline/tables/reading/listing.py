"""Which files under a folder, a glob or an archive are data."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from grf_pipeline.runtime.errors import InputError
from grf_pipeline.runtime.folders.inventory import INVENTORY

DELTA_LOG = "_delta_log"
# The file or folder that shows who keeps the folder above it.
_KEEPER = re.compile(
    rf"(?:^|(?<=/))(?:(?P<Delta>{DELTA_LOG}(?:/|$))|(?P<Hudi>\.hoodie)"
    rf"|(?P<Iceberg>metadata/[^/]*\.metadata\.json)|(?P<output>{re.escape(INVENTORY)}$))"
)
_HIDDEN = re.compile(r"(?:^|/)(?:\.|~\$|_[^/=]*(?:/|$))")  # ~$ starts Excel's lock files
_FOLDER_MARKER = re.compile(r"(?:/|_\$folder\$)$")
_NOTES = re.compile(
    r"(?:^|/)(?:read_?me|licen[cs]e|codebook)(?:\.\w+)?$|(?:^|/)(?:thumbs\.db|manifest)$"
    r"|\.(?:pdf|md|rtf|docx?|html?|png|jpe?g|json|xml|toml|ya?ml|ini|log|crc|py|ipynb|r|do|sql)$",
    re.IGNORECASE,
)
_MUST_HOLD_DATA = re.compile(r"(?:^|/)(?!part-)[^/=]*\.[a-z]\w*$", re.IGNORECASE)


def _folders_above(name: str) -> list[str]:
    """Each with its closing slash. The empty one is the top of an archive."""
    return ["", *(name[: slash.end()] for slash in re.finditer("/", name))]


def _is_data(name: str, size: int) -> bool:
    """An empty object marks a folder, or is Spark's empty part. Any other is a failed export."""
    if _HIDDEN.search(name) or _FOLDER_MARKER.search(name) or _NOTES.search(name):
        return False
    return bool(size or _MUST_HOLD_DATA.search(name))


def _refuse_table(folder: str, keeper: str) -> InputError:
    remedy = (
        "Give the table's own folder as the path."
        if keeper == "Delta"
        else f"{keeper} tables are not read: export the current rows as Parquet."
    )
    where = folder.rstrip("/") or "It"
    return InputError(
        f"{where} is kept as a table by {keeper}, so its files may hold deleted rows. {remedy}"
    )


def choose_data(
    sizes: dict[str, int], root: str, beside: Collection[str] = (), pattern: bool = False
) -> list[str]:
    """The data among some files, in natural order: 10 follows 9.

    Parameters
    ----------
    sizes : Each file's bytes, by its path.
    root : The folder that was asked for, with its closing slash. Only names below it can hide.
    beside : Other paths near them, which may show that a folder is a table or an output.
    pattern : Whether a glob chose them. One that matches nothing but outputs means them.

    Examples
    --------
    >>> choose_data({"10.csv": 5, "9.csv": 5, "_SUCCESS": 0, "README.md": 9}, "")
    ['9.csv', '10.csv']
    """
    marks = filter(None, map(_KEEPER.search, (*sizes, *beside)))
    keepers = {mark.string[: mark.start()]: str(mark.lastgroup) for mark in marks}
    data, outputs = list[str](), list[str]()
    for name, size in sizes.items():
        if not _is_data(name.removeprefix(root), size):
            continue
        kept = {folder: keepers[folder] for folder in _folders_above(name) if folder in keepers}
        for folder, keeper in kept.items():
            if keeper != "output":
                raise _refuse_table(folder, keeper)
        (outputs if any(len(folder) > len(root) for folder in kept) else data).append(name)
    chosen = outputs if pattern and not data else data
    return sorted(chosen, key=lambda name: re.sub(r"\d+", lambda run: run[0].zfill(20), name))


def _walk(folder: str, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Local files, and the hidden folders that it passes over. Unlike fsspec, it follows links."""
    real = Path(folder).resolve()
    if any(earlier.is_relative_to(real) for earlier in above):  # a link that leads back up
        return
    for child in list(os.scandir(folder)):  # read to the end, which closes it, before descending
        enter = child.is_dir() and not _HIDDEN.search(child.name)
        yield from _walk(child.path, (*above, real)) if enter else [child.path]


def _local_sizes(names: list[str], root: str) -> dict[str, int]:
    """A link such as `latest`, to files that are listed anyway, would count their rows twice."""
    real_root = os.path.realpath(root).rstrip("/") + "/"
    unlinked = {real_root + name.removeprefix(root): name for name in names}
    return {
        name: 0 if _HIDDEN.search(name.removeprefix(root)) else Path(name).stat().st_size
        for name in names
        if unlinked.get(os.path.realpath(name), name) == name
    }


def _sizes(system: Any, path: str, root: str, pattern: bool) -> dict[str, int]:
    if not isinstance(system, LocalFileSystem):
        listed = (system.glob if pattern else system.find)(path, detail=True)
        return {name: info["size"] or 0 for name, info in listed.items() if info["type"] == "file"}
    if not pattern:
        return _local_sizes(list(_walk(path)), root)
    matches = glob.glob(path, recursive=True)  # noqa: PTH207 (Path.glob follows no links)
    return _local_sizes([name for name in matches if not Path(name).is_dir()], root)


def _contents(system: Any, folder: str) -> list[str]:
    """What a folder holds, and what its `metadata` does. Access to it may be denied."""
    names: list[str] = []
    with suppress(OSError):
        names += [name.rstrip("/") for name in system.ls(folder, detail=False)]
        if f"{folder}metadata" in names:
            names += system.ls(f"{folder}metadata", detail=False)
    return names


def is_file(system: Any, path: str) -> bool:
    """Whether a path on an fsspec file system is a file, and not the marker of a folder.

    Examples
    --------
    >>> is_file(LocalFileSystem(), "/")
    False
    """
    return bool(system.isfile(path) and (system.size(path) != 0 or not system.isdir(path)))


def list_files(system: Any, path: str) -> tuple[dict[str, int], str]:
    """The data files of a file, a folder or a glob on an fsspec file system.

    Returns each file's bytes by its path, in reading order; and the folder above them all.
    """
    if is_file(system, path):
        return {path: system.size(path) or 0}, path.rpartition("/")[0] + "/"
    pattern = not system.isdir(path)
    if pattern and not glob.has_magic(path):
        return {}, path
    root = (re.split(r"[*?[]", path)[0].rpartition("/")[0] if pattern else path.rstrip("/")) + "/"
    sizes = _sizes(system, path, root, pattern)
    # A path may lead into a table: to one of its partitions, or to Iceberg's data folder.
    top = re.sub(r"(?<=/)(?:data/)?(?:[^/]*=[^/]*/)*$", "", root, count=1)
    above = {folder for name in (sizes if pattern else [root]) for folder in _folders_above(name)}
    unlisted = (folder for folder in above if len(folder) >= len(top))
    beside = [name for folder in unlisted for name in _contents(system, folder)]
    return {name: sizes[name] for name in choose_data(sizes, root, beside, pattern)}, root
