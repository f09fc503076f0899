"""Samples RocksDB and the operating system."""

import psutil

from ssdcache.clock import now_ms
from ssdcache.stats.process import process_counters, process_gauges
from ssdcache.store.statistics import store_counters, store_gauges
from ssdcache.store.store import Store


class Sampler:
    """A sample has the gauges as they are, and each counter's growth since the sample before.

    The first baseline is taken on creation. Background work lands in whichever sample follows it.
    """

    def __init__(self, store: Store) -> None:
        self.spent_ms = 0.0
        self._store = store
        self._process = psutil.Process()
        self._baseline = self._counters()

    def sample(self) -> dict[str, float]:
        started, now = now_ms(), self._counters()
        values = {name: value - self._baseline[name] for name, value in now.items()}
        self._baseline = now
        values |= store_gauges(self._store) | process_gauges(self._process)
        self.spent_ms += now_ms() - started
        return values

    def _counters(self) -> dict[str, float]:
        return store_counters(self._store) | process_counters(self._process)
