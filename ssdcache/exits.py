"""Closes the caches that a program leaves open: at its end, or once it has dropped them."""

import atexit
import faulthandler
import gc
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ssdcache.errors import Error

# After multiprocessing's own finalizers, of which the last has -5.
_LAST_PRIORITY = -100


class Closable(Protocol):
    @property
    def saves_rows(self) -> bool: ...

    def flush(self) -> object: ...

    def close(self, *, save: bool) -> None: ...

    def lock(self) -> AbstractContextManager[object]: ...

    def holds(self, folder: Path) -> bool: ...


_owners: dict[Closable, list[weakref.ref[Any]]] = {}


def close_after(cache: Closable, owner: object) -> None:
    """Close `cache` when Python ends, or sooner if `owner` is dropped. It may have several."""
    _owners.setdefault(cache, []).append(weakref.ref(owner))
    _sigterm.update()


def forget(cache: Closable) -> None:
    _owners.pop(cache, None)
    _sigterm.update()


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
            _despite_interrupts(partial(cache.close, save=True))
        except Error as error:
            # One that closed has saved its rows, and only repeats an earlier failure to read.
            problem = "the updates since the last flush are lost: " if cache in _owners else ""
            print(f"ssdcache: {problem}{error}", file=sys.stderr, flush=True)
            with suppress(Error):
                cache.close(save=False)


def _despite_interrupts(save: Callable[[], object]) -> None:
    while True:
        try:
            save()
            return
        except (KeyboardInterrupt, SystemExit):
            print("ssdcache: saving rows before the exit; SIGKILL gives them up", file=sys.stderr)


def _flush_all() -> None:
    for cache in list(_owners):
        with suppress(Error):
            if cache.saves_rows:
                _despite_interrupts(cache.flush)


class _ClosesAllWhenDropped:
    def __del__(self) -> None:
        _close_all()


def _close_all_in_child() -> None:
    """A child of multiprocessing may skip `atexit`, and waits for its threads only after this."""

    def awaited() -> list[threading.Thread]:
        ending = threading.main_thread(), threading.current_thread()
        return [each for each in threading.enumerate() if not each.daemon and each not in ending]

    def close_last() -> None:
        while threads := awaited():
            threads[0].join()
        _close_all()

    if not (multiprocessing.parent_process() and (_owners or awaited())):
        return
    if awaited():
        threading.Thread(target=close_last, name="ssdcache-exit").start()
    else:
        _close_all()


def _finalize_last(_: object = None) -> None:
    multiprocessing.util.Finalize(None, _close_all_in_child, exitpriority=_LAST_PRIORITY)


class _Sigterm:
    """Where SIGTERM would kill a process with rows to save, it closes the caches first.

    Schedulers stop jobs with it, and multiprocessing its pools. A Python handler could be set only
    on the main thread, and would wait for that to leave a long call. `faulthandler` writes to a
    pipe at once, and leaves Python's own table of handlers to the program.
    """

    def __init__(self) -> None:
        self._pipe: int | None = None

    def update(self) -> None:
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return
        if self._pipe is not None:
            faulthandler.unregister(signal.SIGTERM)
        if any(cache.saves_rows for cache in list(_owners)):
            if self._pipe is None:
                reading, self._pipe = os.pipe()
                os.set_blocking(self._pipe, False)
                watch = partial(self._watch, reading)
                threading.Thread(target=watch, name="ssdcache-sigterm", daemon=True).start()
            faulthandler.register(signal.SIGTERM, self._pipe, all_threads=False)

    def disown(self) -> None:
        """In a forked child, which has none of the caches, and must not wake its parent."""
        _owners.clear()
        self.update()
        self._pipe = None

    def _watch(self, pipe: int) -> None:
        if not os.read(pipe, 1):
            return
        with ExitStack() as held:
            try:
                for cache in list(_owners):
                    held.enter_context(cache.lock())  # so that the trainer waits, and sees no error
                _close_all()
            finally:
                faulthandler.unregister(signal.SIGTERM)
                signal.raise_signal(signal.SIGTERM)
                os._exit(128 + signal.SIGTERM)  # a container's first process outlives the signal


_sigterm = _Sigterm()
# Handlers that were registered earlier run later, and may still use a cache. So ours only flushes.
# Python drops the handlers' arguments after the last has run, and that closes the caches.
atexit.register(_flush_all)
atexit.register(id, _ClosesAllWhenDropped())
os.register_at_fork(after_in_child=_sigterm.disown)
_finalize_last()
multiprocessing.util.register_after_fork(_sigterm, _finalize_last)  # a child starts without any
