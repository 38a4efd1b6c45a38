"""Who may open an output. A model holds its training data, so a rerun must not widen that."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import psutil

ACCESS_LISTS = ("system.posix_acl_access", "system.posix_acl_default")


def copy_access(source: Path, destination: Path) -> None:
    """Give a file or folder the mode, group and access lists of another; as root, its owner too.

    Parameters
    ----------
    source : Path
        What the user set up. If it is absent, nothing changes.
    destination : Path
        What will replace it, or hold its data meanwhile.

    Examples
    --------
    >>> copy_access(Path("runs/trial"), Path("runs/.trial.work"))  # doctest: +SKIP
    """
    if not source.exists():
        return
    wanted, found = source.stat(), destination.stat()
    mode = stat.S_IMODE(wanted.st_mode)
    if found.st_gid != wanted.st_gid:
        try:
            os.chown(destination, -1, wanted.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # these rights were meant for another group
    if found.st_uid != wanted.st_uid:
        with suppress(OSError):
            os.chown(destination, wanted.st_uid, -1)
    for name in ACCESS_LISTS if hasattr(os, "setxattr") else ():
        with suppress(OSError):  # one inherited from the folder above
            os.removexattr(destination, name)
        with suppress(OSError):
            os.setxattr(destination, name, os.getxattr(source, name))
    if stat.S_IMODE(destination.stat().st_mode) != mode:  # some file systems refuse any chmod
        destination.chmod(mode)


def must_stay(folder: Path) -> bool:
    """Whether a folder can only be refilled, since no equal one can be renamed into its place.

    Parameters
    ----------
    folder : Path
        An absolute path without links.

    Returns
    -------
    bool
        True for a mount point, a folder in a read-only parent, or one of a group not ours.

    Examples
    --------
    >>> must_stay(Path("/"))
    True
    """
    if not folder.is_dir():
        return False
    # ismount misses a folder that is bound to another place on its own disk.
    mounts = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    if os.path.ismount(folder) or str(folder) in mounts or not os.access(folder.parent, os.W_OK):
        return True
    is_ordinary_user = hasattr(os, "geteuid") and os.geteuid() != 0
    return is_ordinary_user and folder.stat().st_gid not in {os.getegid(), *os.getgroups()}
