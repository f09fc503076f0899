"""A table whose rows are divided among ranks, as one of them uses it.

Reading and saving are requests to the rows' owners, which any rank can make alone. A change begins
only when every rank has come to it. So whatever a rank reads is of one and the same step.
"""

import atexit
import gc
import multiprocessing.util
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ssdcache.arrays import Array
from ssdcache.errors import Error, StateError
from ssdcache.torch.link import Link
from ssdcache.torch.owner import Owner
from ssdcache.torch.table_cache import TableCache

STEP = "take the optimizer's step"
# After so long, `close` returns, and the last rank to close has this one's store closed.
_CLOSE_SECONDS = 5.0

_open: dict["Ranks", weakref.ref[Any]] = {}  # with what uses each


class Ranks:
    def __init__(
        self, link: Link, cache: TableCache, revision: str, directory: Path, user: object
    ) -> None:
        """The `revision` and the `directory` of snapshots are rank 0's."""
        self.directory = directory
        self.link, self.cache, self.owner = link, cache, Owner(link, cache, revision)
        self.number = len(link.handlers)
        self.loaded: str | None = None  # the revision of a state dict, until the rows change
        self.in_training_call = False  # of the wrapper
        self.will_average = False  # the wrapper was called with gradients on, since the last time
        self.unaveraged = False  # some gradient has been computed since then
        self._changing = False
        link.handlers.append(self.owner.answer)
        _open[self] = weakref.ref(user)
        _serve_at_exit()

    def ask(self, name: str, *arguments: Any, of_rows: bool = True) -> list[Any]:
        """Call that method of every rank's `Owner`."""
        return self.ask_each(name, [arguments] * self.link.size, of_rows=of_rows)

    def ask_each(
        self, name: str, arguments: Sequence[tuple[Any, ...]], *, of_rows: bool = True
    ) -> list[Any]:
        self._require_open()
        owner = self.owner
        state = owner.averagings, (owner.changes, owner.revision) if of_rows else None
        return self.link.ask(self.number, [(*state, name, *each) for each in arguments])

    def exchange(self, topic: str, values: Sequence[Any], may_be_alone: bool = False) -> list[Any]:
        self._require_open()
        return self.link.exchange(
            f"{topic} (table {self.number})", values, self.owner.left, may_be_alone
        )

    @contextmanager
    def changing(self, topic: str, proposal: Any = None, loads: str | None = None) -> Iterator[Any]:
        """Yields rank 0's `proposal`. `loads` is the revision that the rows are to have."""
        if self._changing:
            yield proposal
            return
        proposals = self.exchange(topic, [proposal] * self.link.size, may_be_alone=topic != STEP)
        self._changing, self.loaded, outcome = True, None, "failed"
        try:
            yield proposals[0]
            self.loaded, outcome = loads, loads or "done"
        finally:
            self._changing = False
            self.owner.note_change(outcome, afresh=self.loaded is not None)

    def export_all(self) -> Iterator[tuple[Array, Array]]:
        pieces = self.ask("scan", True)
        while any(pieces):
            yield from filter(None, pieces)
            pieces = self.ask("scan", False)

    def checkpoint(self, folder: Path) -> None:
        self.ask("checkpoint", folder)

    def close(self, seconds: float = _CLOSE_SECONDS) -> None:
        """Its rows are saved at once, and served for as long as other ranks may read them."""
        if self.cache.engine.forked:
            return
        if self.link.rank not in self.owner.left:
            if self.cache.engine.saves_rows and not self.cache.engine.closed:
                self.cache.flush()
            with suppress(StateError):
                self.link.ask(self.number, [(0, None, "leave")] * self.link.size)
        seconds = 0 if _is_failing() else seconds
        self.link.wait(lambda: self.owner.unneeded, seconds, watched=lambda: range(self.link.size))
        self.owner.close_if_unneeded()
        was_open = self.owner.unneeded and _open.pop(self, None) is not None
        if was_open and all(other.link is not self.link for other in _open):
            self.link.disconnect()

    def _require_open(self) -> None:
        self.cache.engine.lock()  # which refuses a forked process
        if self.link.rank in self.owner.left:
            raise StateError("the module is closed")


def close_dropped() -> None:
    for ranks, user in list(_open.items()):
        if user() is None or ranks.owner.unneeded:
            with suppress(Error):  # it is tried again, and reported, at the end
                ranks.close(0)


def close_to_reopen(folder: Path) -> None:
    """Other ranks may still be reading the table that this one has closed or dropped there."""
    for ranks, user in list(_open.items()):
        if ranks.cache.engine.holds(folder):
            gc.collect()
            if user() is None or ranks.link.rank in ranks.owner.left:
                ranks.close(float("inf"))


@cache
def _serve_at_exit() -> None:
    """Both run before the handlers that close the caches."""
    multiprocessing.util.Finalize(None, _serve_until_all_end, exitpriority=0)
    atexit.register(_serve_until_all_end)


def _serve_until_all_end() -> None:
    """Rank 0 may still be saving. But nobody must be kept waiting for a rank that has ended."""
    tables = [each for each in _open if not each.cache.engine.forked]
    try:
        if _is_failing() or hasattr(sys, "last_value"):
            return
        for seconds in (0, float("inf")):
            for ranks in tables:
                with suppress(Error):
                    ranks.close(seconds)
                if seconds and not ranks.owner.unneeded:
                    break
    finally:
        _open.clear()
        for link in {ranks.link for ranks in tables}:
            link.disconnect()


def _is_failing() -> bool:
    error = sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else error is not None
