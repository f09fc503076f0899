"""Temporary folders that are cleared away even if their process is killed.

Each has a file that its process keeps locked. Unlike a process's number, a lock means the same in
every container and on every host that shares the file system.
"""

import fcntl
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ssdcache.store.files import remove

_PREFIX, _SUFFIX = ".ssdcache-", ".part"


class Scratch:
    """A private folder in `parent`, by default among the system's temporary ones."""

    def __init__(self, parent: Path | None = None, prefix: str = _PREFIX) -> None:
        remove_abandoned(parent, f"{prefix}*{_SUFFIX}")
        while True:
            self.path = Path(tempfile.mkdtemp(_SUFFIX, prefix, parent))
            try:
                self._descriptor = _open_lock(self.path)
            except FileNotFoundError:
                continue
            except OSError:
                remove(self.path)
                raise
            try:
                if _take(self._descriptor):
                    return
            except OSError:  # without locks, nobody else will take it either
                return
            # Another process has taken it for abandoned, before it was locked.
            os.close(self._descriptor)

    def close(self) -> None:
        # First, so that there is a descriptor for the removal even if they have run out.
        os.close(self._descriptor)
        remove(self.path)


def remove_abandoned(parent: Path | None, pattern: str = f"{_PREFIX}*{_SUFFIX}") -> None:
    with suppress(OSError):
        for folder in (parent or Path(tempfile.gettempdir())).glob(pattern):
            with suppress(OSError):
                _remove_unless_locked(folder)


def _remove_unless_locked(folder: Path) -> None:
    if folder.is_symlink() or folder.lstat().st_uid != os.geteuid():
        return
    descriptor = _open_lock(folder)
    try:
        if _take(descriptor):
            remove(folder)
    finally:
        os.close(descriptor)


def _open_lock(folder: Path) -> int:
    return os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)


def _take(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return os.fstat(descriptor).st_nlink > 0
