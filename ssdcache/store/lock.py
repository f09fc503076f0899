"""Keeps a store to one writer, or to readers alone.

RocksDB's own lock comes too late for the checks of the files, and readers do not take it.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from ssdcache.errors import StoreError

_held: set[int] = set()


def lock(folder: Path, *, shared: bool = False) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError as error:
        os.close(descriptor)
        remedy = "; to read beside a trainer, open a checkpoint" * shared
        raise StoreError(
            f"cannot open {folder}: it is already open, in this process or another{remedy}"
        ) from error
    except OSError:  # some network file systems lock no folders, which leaves RocksDB's lock
        pass
    _held.add(descriptor)
    return descriptor


def unlock(descriptor: int) -> None:
    _held.remove(descriptor)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _disown() -> None:
    """A forked child that outlived its parent would otherwise keep the store locked."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_disown)
