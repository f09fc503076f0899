"""RocksDB's counters and gauges, as our metrics."""

from ssdcache.store.store import Store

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


def store_counters(store: Store) -> dict[str, float]:
    """Since the store's present generation was opened."""
    text = "\n" + (store.generation.options.get_statistics() or "")
    totals: dict[str, float] = {
        name: sum(_ticker(text, ticker) for ticker in tickers) for name, tickers in _TICKERS.items()
    }
    totals["bloom_false_positives"] -= _ticker(text, "bloom.filter.full.true.positive")
    totals["write_stall_ms"] = sum(shard.stall_ms for shard in store.generation.shards)
    return totals


def store_gauges(store: Store) -> dict[str, float]:
    shards = store.generation.shards
    return {
        "memtable_bytes": sum(shard.gauge("cur-size-all-mem-tables") for shard in shards),
        "table_readers_bytes": sum(shard.gauge("estimate-table-readers-mem") for shard in shards),
        # The shards share one block cache, so a sum would count it once for each.
        "block_cache_bytes": shards[0].gauge("block-cache-usage"),
        "block_cache_pinned_bytes": shards[0].gauge("block-cache-pinned-usage"),
    }


def _ticker(text: str, name: str) -> int:
    label = f"\nrocksdb.{name} COUNT : "
    start = text.index(label) + len(label)
    return int(text[start : text.index("\n", start)])
