"""Hands windows of steps to reporters, on threads of their own so that none can stall training."""

import logging
import queue
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from ssdcache.checks import whole_number
from ssdcache.clock import now_ms
from ssdcache.errors import InputError
from ssdcache.stats.window import Window

_LOG = logging.getLogger("ssdcache")
_BACKLOG_WINDOWS = 1024
_CLOSING_SECONDS = 5.0


class Reporter(Protocol):
    def report(self, window: Window) -> None:
        """Take the next window. The last one, when the cache closes, may be short."""


class Reporting:
    """Averages steps into windows. `add` is called from the cache's background thread."""

    def __init__(
        self, reporters: Sequence[Reporter], every: int, row_bytes: int, cache_rows: int | None
    ) -> None:
        self._every = whole_number("report_every", every, 1)
        self.row_bytes, self._cache_rows = row_bytes, cache_rows
        self.rank: int | None = None
        self._threads = [_ReporterThread(reporter) for reporter in reporters]
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._latest: dict[str, float] = {}
        self._first_step = self._steps = 0
        self._flush_ms = 0.0
        self._began_ms = self._ended_ms = 0.0
        self._periods = -1  # the first step's end only starts the clock

    def start(self) -> None:
        """Not on the first window, since by then Python may be exiting and refuse a thread."""
        for thread in self._threads:
            thread.start()

    def add(self, step: int, values: Mapping[str, float | None]) -> None:
        if not self._threads:
            return
        self._latest = {name: value for name, value in values.items() if value is not None}
        for name, value in self._latest.items():
            self._sums[name] += value
        self._counts.update(self._latest.keys())
        self._steps += 1
        self._periods += 1
        self._ended_ms = now_ms()
        self._began_ms = self._began_ms or self._ended_ms
        self._first_step = step + 1 - self._steps
        if self._steps == self._every:
            self._send()

    def add_flush(self, duration_ms: float) -> None:
        self._flush_ms += duration_ms

    def close(self, flush_ms: float = 0.0) -> None:
        self.add_flush(flush_ms)
        if self._steps:
            self._send()
        for thread in self._threads:
            thread.close()

    def _send(self) -> None:
        window = Window(
            first_step=self._first_step,
            steps=self._steps,
            averages={name: total / self._counts[name] for name, total in self._sums.items()},
            latest=self._latest,
            flush_duration_ms=self._flush_ms,
            row_bytes=self.row_bytes,
            cache_rows=self._cache_rows,
            period_ms=(self._ended_ms - self._began_ms) / self._periods if self._periods else None,
            rank=self.rank,
        )
        for thread in self._threads:
            thread.send(window)
        self._sums.clear()
        self._counts.clear()
        self._steps, self._flush_ms = 0, 0.0
        self._began_ms, self._periods = self._ended_ms, 0


class _ReporterThread:
    """Serves one reporter. It warns once if that fails or falls behind, and carries on."""

    def __init__(self, reporter: Reporter) -> None:
        if not callable(getattr(reporter, "report", None)):
            raise InputError(
                f"a reporter needs a `report(window)` method, and {reporter!r} has none"
            )
        self._reporter = reporter
        self._windows: queue.SimpleQueue[Window | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._deliver, name="ssdcache-report", daemon=True)
        self._warned = False

    def start(self) -> None:
        self._thread.start()

    def send(self, window: Window) -> None:
        if self._windows.qsize() < _BACKLOG_WINDOWS:
            self._windows.put(window)
        else:
            self._warn("is too slow, so windows are being dropped")

    def close(self) -> None:
        if self._thread.ident is not None:
            self._windows.put(None)
            self._thread.join(_CLOSING_SECONDS)
            if self._thread.is_alive():
                self._warn("had not finished when the cache closed")

    def _deliver(self) -> None:
        while window := self._windows.get():
            try:
                self._reporter.report(window)
            except Exception as error:
                self._warn(f"failed: {error!r}")

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            _LOG.warning("the reporter %s %s", type(self._reporter).__name__, problem)
