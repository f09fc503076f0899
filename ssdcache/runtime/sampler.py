"""Samples RocksDB and the operating system."""

from contextlib import suppress

import psutil

from ssdcache.clock import now_ms
from ssdcache.stats.process import process_counters, process_gauges
from ssdcache.store.statistics import store_counters, store_gauges
from ssdcache.store.store import Store

_IDLE_INTERVAL_MS = 100


class Sampler:
    """A sample has the gauges as they are, and each counter's growth since the sample before.

    The first baseline is taken on creation. Background work lands in whichever sample follows it.
    """

    def __init__(self, store: Store) -> None:
        self.spent_ms = 0.0
        self._store = store
        self._process = psutil.Process()
        self._process_counters = process_counters(self._process)
        self._process_gauges = process_gauges(self._process)
        self._baseline = self._counters()
        self._idle: dict[str, float] = {}
        self._due_ms = 0.0
        self._revision = store.revision

    def rebase(self) -> None:
        """RocksDB counts afresh in a new generation. This does no IO, and so cannot fail."""
        self._baseline |= store_counters(self._store)

    def sample_if_due(self, has_read: bool) -> dict[str, float]:
        """A sample takes longer than a small step, so steps that spare the store share one."""
        if has_read or self._store.revision != self._revision or now_ms() >= self._due_ms:
            return self.sample()
        return self._idle

    def sample(self) -> dict[str, float]:
        started = now_ms()
        # Reading these opens files. A process that has none to spare must still go on training.
        with suppress(OSError, psutil.Error):
            self._process_counters = process_counters(self._process)
            self._process_gauges = process_gauges(self._process)
        now = self._counters()
        values = {name: value - self._baseline[name] for name, value in now.items()}
        gauges = store_gauges(self._store) | self._process_gauges
        self._baseline, self._idle = now, dict.fromkeys(now, 0) | gauges
        self._revision, self._due_ms = self._store.revision, started + _IDLE_INTERVAL_MS
        self.spent_ms += now_ms() - started
        return values | gauges

    def _counters(self) -> dict[str, float]:
        return store_counters(self._store) | self._process_counters
