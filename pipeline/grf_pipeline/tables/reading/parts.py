"""A data set's parts: its files and the members of its zips, unpacked, with their partitions."""

import functools
import io
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from fsspec.compression import compr
from fsspec.utils import infer_compression

from grf_pipeline.runtime.errors import InputError, blaming
from grf_pipeline.tables.reading.listing import choose_data, list_files

MOST_EXPANSION, ANY_EXPANSION_BELOW = 500, 100_000_000  # a ratio, and bytes
_URL_QUERY = re.compile(r"\?[\w-]+=.*")
BLANK_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def _check_expansion(packed: int, unpacked: int) -> None:
    if unpacked > max(ANY_EXPANSION_BELOW, MOST_EXPANSION * packed):
        raise InputError(
            f"It unpacks to over {MOST_EXPANSION} times its size, which is the limit. "
            "If it really is data, unpack it first."
        )


def open_archive(stream: IO[bytes]) -> zipfile.ZipFile:
    """Open a zip, such as a workbook, unless it would unpack to a size that no real table does."""
    archive = zipfile.ZipFile(stream)
    unpacked = sum(member.file_size for member in archive.infolist())
    _check_expansion(stream.seek(0, io.SEEK_END), unpacked)
    return archive


class _Unpacking(io.RawIOBase):
    """A gzip, xz or bzip2 file declares no size, so it is watched as it unpacks."""

    def __init__(self, packed: IO[bytes], compression: str) -> None:
        self._packed, self._unpacked = packed, compr[compression](packed, mode="rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._unpacked.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._unpacked.readinto(buffer)
        _check_expansion(self._packed.tell(), self._unpacked.tell())
        return count


@dataclass(frozen=True)
class Part:
    """One file of a data set, or one member of a zip."""

    # Its path, without a URL's query, which may be a secret. A member's follows its zip's.
    name: str
    size: int  # bytes
    keys: dict[str, str | None]  # from the folders above it, named column=value
    stored: Callable[[], Any]  # opens its bytes, still compressed
    member: bool = False

    @functools.cached_property
    def title(self) -> str:
        """Its name without its folders."""
        return PurePosixPath(self.name).name

    @functools.cached_property
    def compression(self) -> str | None:
        """What its name says it is packed with, as fsspec calls that."""
        return infer_compression(self.title)

    @property
    def suffix(self) -> str:
        """The ending that tells its format: ".csv" for trial.CSV.gz."""
        name = PurePosixPath(self.title.lower())
        return (PurePosixPath(name.stem) if self.compression else name).suffix

    @contextmanager
    def open(self, random_access: bool = False) -> Iterator[IO[bytes]]:
        """Its unpacked bytes. A step back in those starts anew, so `random_access` holds them."""
        with self.stored() as stream:
            if self.compression:
                stream = io.BufferedReader(_Unpacking(stream, self.compression), 1 << 20)
            packed = self.compression or self.member
            yield io.BytesIO(stream.read()) if random_access and packed else stream


def _partition_keys(path: str) -> dict[str, str | None]:
    """As text, since Arrow's own discovery reads store=007 as 7."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {
        unquote(name): None if value == BLANK_PARTITION else unquote(value) for name, value in pairs
    }


def _members(zipped: Part, archive: Callable[[], zipfile.ZipFile]) -> Iterator[Part]:
    def open_member(name: str) -> IO[bytes]:
        try:
            return archive().open(name)
        except RuntimeError as error:  # a password, or a method that Python lacks
            raise InputError(f"{error}. Unpack the zip first.") from error

    sizes = {member.filename: member.file_size for member in archive().infolist()}
    if not (names := choose_data(sizes, "")):
        raise InputError("The zip holds no data file.")
    for name in names:
        if infer_compression(name) == "zip":
            raise InputError(f"It holds another zip, {name}. Unpack the outer one first.")
        keys, stored = zipped.keys | _partition_keys(name), functools.partial(open_member, name)
        yield Part(f"{zipped.name}/{name}", sizes[name], keys, stored, member=True)


def list_parts(system: Any, path: str) -> list[Part]:
    """The parts of a file, a folder or a glob on an fsspec file system, in reading order."""
    (sizes, root), parts = list_files(system, path), list[Part]()
    # Members are read in turn, so one zip is open at a time and its directory is parsed once.
    archive = functools.lru_cache(1)(lambda file: open_archive(system.open(file, "rb")))
    for file, size in sizes.items():
        name, keys = _URL_QUERY.sub("", file), _partition_keys(file.removeprefix(root))
        part = Part(name, size, keys, functools.partial(system.open, file, "rb"))
        if part.compression != "zip":
            parts.append(part)
            continue
        with nullcontext() if file == path else blaming(name):
            parts += _members(part, functools.partial(archive, file))
    return parts
