"""Closes the caches that a program leaves open: at its end, or once it has dropped them."""

import atexit
import gc
import os
import signal
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ssdcache.errors import Error

# After multiprocessing's own finalizers, of which the last has -5.
_LAST_PRIORITY = -100


class Closable(Protocol):
    def close(self, *, save: bool) -> None: ...

    def holds(self, folder: Path) -> bool: ...


_owners: dict[Closable, list[weakref.ref[Any]]] = {}
_watching_children = threading.Event()


def close_after(cache: Closable, owner: object) -> None:
    """Close `cache` when Python ends, or sooner if `owner` is dropped. It may have several."""
    _owners.setdefault(cache, []).append(weakref.ref(owner))
    _watch_multiprocessing()


def forget(cache: Closable) -> None:
    _owners.pop(cache, None)


def close_dropped(wanted: Path) -> None:
    """Close the caches that have no owner left, and any in the folder `wanted` that has lost one.

    The collector cannot do it, since it may run on the very thread that closing waits for.
    """
    in_the_way = [cache for cache in list(_owners) if cache.holds(wanted)]
    if in_the_way:
        gc.collect()
    for cache, owners in list(_owners.items()):
        dropped = [owner() is None for owner in owners]
        if cache in in_the_way and any(dropped):
            cache.close(save=True)
        elif all(dropped):
            with suppress(Error):  # it is tried again, and reported, at the end
                cache.close(save=True)


def _close_all() -> None:
    for cache in list(_owners):
        try:
            cache.close(save=True)
        except Error as error:
            # One that closed has saved its rows, and only repeats an earlier failure to read.
            problem = "the updates since the last flush are lost: " if cache in _owners else ""
            print(f"ssdcache: {problem}{error}", file=sys.stderr, flush=True)
            with suppress(Error):
                cache.close(save=False)


def _watch_multiprocessing() -> None:
    """Its children may skip `atexit`, and a pool or a daemon is stopped by SIGTERM as a rule."""
    from multiprocessing import parent_process, util

    def finalize_last(_: object = None) -> None:
        util.Finalize(None, _close_all_in_child, exitpriority=_LAST_PRIORITY)

    if not _watching_children.is_set():
        _watching_children.set()
        finalize_last()
        util.register_after_fork(_watching_children, finalize_last)  # a child starts without any
    if parent_process() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, _close_all_and_terminate)


def _close_all_in_child() -> None:
    """Finalizers run before the child has waited for its threads, which may still be training."""
    from multiprocessing import parent_process

    def awaited() -> list[threading.Thread]:
        ending = threading.main_thread(), threading.current_thread()
        return [each for each in threading.enumerate() if not each.daemon and each not in ending]

    def close_last() -> None:
        while threads := awaited():
            threads[0].join()
        _close_all()

    if not parent_process():
        return
    if awaited():
        threading.Thread(target=close_last, name="ssdcache-exit").start()
    else:
        _close_all()


def _close_all_and_terminate(number: int, frame: object) -> None:
    # A handler that has replaced this one, and calls it in turn, has its own plans for the process.
    if signal.getsignal(number) is _close_all_and_terminate:
        try:
            _close_all()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


# On importing ssdcache, so that it runs after the handlers of the program that imports it.
atexit.register(_close_all)
os.register_at_fork(after_in_child=_owners.clear)
