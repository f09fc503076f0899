"""Samples RocksDB and the operating system."""

from typing import TYPE_CHECKING

import psutil

from ssdcache.clock import now_ms

if TYPE_CHECKING:
    from ssdcache.store.store import Store

HAS_DEVICE_COUNTERS = hasattr(psutil.Process, "io_counters")
# Each metric is the sum of these tickers.
_TICKERS = {
    "memtable_hits": ("memtable.hit",),
    "block_cache_hits": ("block.cache.hit",),
    "block_cache_misses": ("block.cache.miss",),
    "bloom_useful": ("bloom.filter.useful",),
    "bloom_false_positives": ("bloom.filter.full.positive",),
    "file_read_bytes": ("last.level.read.bytes", "non.last.level.read.bytes"),
    "wal_bytes": ("wal.bytes",),
    "flush_bytes": ("flush.write.bytes",),
    "compaction_read_bytes": ("compact.read.bytes",),
    "compaction_written_bytes": ("compact.write.bytes",),
}


class Probe:
    """A sample has the gauges as they are, and each counter's growth since the sample before.

    The first baseline is taken on creation. Background work lands in whichever sample follows it.
    """

    def __init__(self, store: "Store") -> None:
        self.spent_ms = 0.0
        self._store = store
        self._process = psutil.Process()
        self._baseline = self._cumulative()

    def sample(self) -> dict[str, float]:
        started, now = now_ms(), self._cumulative()
        growth = {name: value - self._baseline[name] for name, value in now.items()}
        self._baseline = now
        shards = self._store.shards
        values = growth | {
            "memtable_bytes": sum(shard.gauge("cur-size-all-mem-tables") for shard in shards),
            "table_readers_bytes": sum(s.gauge("estimate-table-readers-mem") for s in shards),
            # The shards share one block cache, so a sum would count it once for each.
            "block_cache_bytes": shards[0].gauge("block-cache-usage"),
            "block_cache_pinned_bytes": shards[0].gauge("block-cache-pinned-usage"),
            "rss_bytes": self._process.memory_info().rss,
        }
        self.spent_ms += now_ms() - started
        return values

    def _cumulative(self) -> dict[str, float]:
        text = "\n" + self._store.statistics()
        totals: dict[str, float] = {
            name: sum(_ticker(text, ticker) for ticker in tickers)
            for name, tickers in _TICKERS.items()
        }
        totals["bloom_false_positives"] -= _ticker(text, "bloom.filter.full.true.positive")
        totals["write_stall_ms"] = sum(shard.stall_ms for shard in self._store.shards)
        if HAS_DEVICE_COUNTERS:
            io = self._process.io_counters()
            totals |= {"device_read_bytes": io.read_bytes, "device_written_bytes": io.write_bytes}
        return totals


def _ticker(text: str, name: str) -> int:
    label = f"\nrocksdb.{name} COUNT : "
    start = text.index(label) + len(label)
    return int(text[start : text.index("\n", start)])
