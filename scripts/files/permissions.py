"""Who may read what we write: the same people as before where it replaces something, and else as the umask says."""

import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path


def copy_permissions(old: Path, new: Path) -> None:
    """The owner, group, mode and access list, as far as this user and the file system allow."""
    before, written = old.stat(), new.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):  # only root may do the second
            with suppress(OSError):
                os.chown(new, owner, group)
    with suppress(OSError):  # a file system such as FAT has no modes
        shutil.copystat(old, new)
        if new.stat().st_gid != before.st_gid:  # the old group's rights must not pass to another group
            new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)
    with suppress(OSError):
        os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))  # copystat has set the old times too


def follow_umask(folder: Path) -> None:
    """Gives the files in a newly made folder the usual mode. safetensors writes 600, whatever the umask.

    Reading the umask means changing it, for all threads. So the mode is taken from the folder, which `mkdir` gave it.
    """
    mode = folder.stat().st_mode & 0o666
    for path in filter(Path.is_file, folder.iterdir()):
        with suppress(OSError):
            path.chmod(mode)
