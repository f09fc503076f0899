"""Lets a forked child, such as a data loader's worker, exit without touching RocksDB.

The child has RocksDB's objects but none of its threads. Destroying a database would flush it into
the parent's files, and both that and RocksDB's own teardown would wait for ever on those threads.
"""

import ctypes
import os
from typing import Any

from ssdcache.errors import StateError

_open: dict[int, Any] = {}
_threads_started = _threads_lost = False


def require_own_threads() -> None:
    if _threads_lost:
        raise StateError(
            "this process was forked from one that had opened a store, so RocksDB cannot write "
            "in it; start processes with 'spawn'"
        )


def opened(database: Any) -> None:
    global _threads_started
    _threads_started = True
    _open[id(database)] = database


def closed(database: Any) -> None:
    del _open[id(database)]


def _disown() -> None:
    global _threads_lost
    _threads_lost = _threads_started
    for database in _open.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(database))
    libc = ctypes.CDLL(None)
    if _threads_started and hasattr(libc, "on_exit"):
        # It runs after Python has shut down and before the C++ destructors, and keeps the status.
        libc.on_exit(libc._exit, None)


os.register_at_fork(after_in_child=_disown)
