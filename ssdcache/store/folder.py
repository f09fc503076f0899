"""A store's folder, held open: locked, and found again wherever it is moved.

The lock keeps it to one writer, or to readers alone. RocksDB's own lock comes too late for the
checks of the files, and readers do not take it.
"""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ssdcache.errors import StoreError
from ssdcache.store.files import DESCRIPTORS


class AlreadyOpen(StoreError):
    pass


class StoreFolder:
    def __init__(self, path: Path, *, shared: bool) -> None:
        self._named = path
        self._descriptor = _locked(path, shared)
        _held.add(self)
        by_descriptor = Path(DESCRIPTORS, str(self._descriptor))
        self.path = by_descriptor if self.is_at(by_descriptor) else path
        """For all IO. On Linux it leads to the folder even after that, or a parent, is renamed."""

    @property
    def location(self) -> Path:
        """Where users find it now."""
        if self not in _held or self.is_at(self._named) or not self.present:
            return self._named
        return self.path.resolve()

    @property
    def present(self) -> bool:
        return self.is_at(self.path) and os.fstat(self._descriptor).st_nlink > 0

    def is_at(self, path: Path) -> bool:
        try:
            return self in _held and os.path.samestat(path.stat(), os.fstat(self._descriptor))
        except OSError:
            return False

    def replace(self, check: Callable[[Path], None]) -> None:
        """Once this one is gone, take the folder that is at its path, unless `check` raises."""
        descriptor = _locked(self._named, shared=False)
        try:
            check(self._named)
            os.dup2(descriptor, self._descriptor, inheritable=False)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        self._named = self.location
        _held.remove(self)
        with suppress(OSError):
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)


def _locked(folder: Path, shared: bool) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError as error:
        os.close(descriptor)
        remedy = "; to read beside a trainer, open a checkpoint" if shared else ""
        raise AlreadyOpen(
            f"cannot open {folder}: it is already open, in this process or another{remedy}"
        ) from error
    except OSError:  # some network file systems lock no folders, which leaves RocksDB's lock
        pass
    return descriptor


def _disown() -> None:
    """A forked child that outlived its parent would otherwise keep the store locked."""
    while _held:
        os.close(_held.pop()._descriptor)


_held: set[StoreFolder] = set()
os.register_at_fork(after_in_child=_disown)
