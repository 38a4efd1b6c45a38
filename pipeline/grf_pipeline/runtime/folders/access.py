"""Who may open an output. A model holds its training data, so a rerun must not widen that."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import psutil

ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def copy_access(source: Path, destination: Path) -> None:
    """Give a file or folder the mode, group and access lists of another; as root, its owner too.

    If `source` is absent, nothing changes.
    """
    if not source.exists():
        return
    original, current = source.stat(), destination.stat()
    mode = stat.S_IMODE(original.st_mode)
    if current.st_gid != original.st_gid:
        try:
            os.chown(destination, -1, original.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # these rights were meant for another group
    if current.st_uid != original.st_uid:
        with suppress(OSError):
            os.chown(destination, original.st_uid, -1)
    for name in ACCESS_LISTS if hasattr(os, "setxattr") else ():
        with suppress(OSError):  # one inherited from the folder above
            os.removexattr(destination, name)
        with suppress(OSError):
            os.setxattr(destination, name, os.getxattr(source, name))
    if stat.S_IMODE(destination.stat().st_mode) != mode:  # some file systems refuse any chmod
        destination.chmod(mode)


def must_stay(folder: Path) -> bool:
    """Whether a folder can only be refilled, since no equal one can be renamed into its place.

    That holds for a mount point, a folder in a read-only parent, and one of a group not ours.
    The path must be absolute, and without links.
    """
    if not folder.is_dir():
        return False
    # ismount misses a folder that is bound to another place on its own disk.
    mounts = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    if os.path.ismount(folder) or str(folder) in mounts or not os.access(folder.parent, os.W_OK):
        return True
    is_ordinary_user = hasattr(os, "geteuid") and os.geteuid() != 0
    return is_ordinary_user and folder.stat().st_gid not in {os.getegid(), *os.getgroups()}
