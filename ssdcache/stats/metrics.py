"""Every per-step metric, declared once. Records, files, reports and the docs derive from this."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ssdcache.rows.shape import TAG_BYTES

Unit = Literal["count", "rows", "bytes", "ms"]
# `plan` and `shape` are exact and need no IO; the others are measured on a running cache.
Source = Literal["plan", "shape", "clock", "rocksdb", "system"]


@dataclass(frozen=True)
class Metric:
    name: str
    unit: Unit
    source: Source
    meaning: str
    gauge: bool  # a level, which has a peak but no sum
    final_at_end: bool  # the step's end can still change it


class _AtEnd(str):
    """The meaning of a metric that is final only once its step has ended."""


def _declare(source: Source, unit: Unit, *, gauge: bool = False, **meanings: str) -> list[Metric]:
    return [
        Metric(name, unit, source, str(meaning), gauge, isinstance(meaning, _AtEnd))
        for name, meaning in meanings.items()
    ]


_DECLARED = [
    *_declare(
        "plan",
        "count",
        requested_indices="lookups",
        unique_indices="distinct rows among them",
        unique_misses="distinct rows not in L1 when the step was prefetched",
        conflict_unique_misses="of those, the rows that L1 had no room for",
        conflict_misses="lookups of those rows, duplicates included",
        missed_indices="lookups of all rows that missed, duplicates included",
        cold_misses="unique misses on rows that the trace had not touched before (traces only)",
        bypassed="unique misses that the admission filter or the policy kept out of L1",
        insertions="unique misses that L1 took in",
        evictions="rows that left L1 to make room for this step",
        handed_over="unique misses served from the pad",
        released_rows=_AtEnd("rows that left the pad, or BagPipe's L1, at this step's end"),
        resident_hits="distinct rows of tables placed in `hbm`, which count as hits",
        dram_reads="rows fetched from tables placed in `dram`",
        l2_lookups="unique misses sought in L2",
        l2_hits="unique misses served by L2",
        l2_evictions=_AtEnd("rows that left L2"),
        l2_clean_evictions=_AtEnd("of those, the clean ones, which FBGEMM would write too"),
        speculative_reads="rows fetched on a prefetcher's prediction",
        useful_prefetches="such rows that this step was the first to use",
        wasted_prefetches="such rows that this step evicted unused",
        rows_read="rows asked of the store",
        unwritten_reads="of those, the rows that this run had never written (traces only)",
        rows_written=_AtEnd("rows sent to the store by this step's prefetch or end"),
        rows_written_at_end=_AtEnd("of those, the rows sent by its end"),
    ),
    *_declare(
        "plan",
        "rows",
        gauge=True,
        resident_rows="rows in L1 after this step's prefetch",
        pad_rows="rows in the pad after it",
        pinned_rows="distinct rows held by the steps in flight after it",
        l2_resident_rows=_AtEnd("rows in L2 after this step's end"),
    ),
    *_declare(
        "shape",
        "bytes",
        read_bytes="the bytes of `rows_read`",
        written_bytes=_AtEnd("the bytes of `rows_written`"),
    ),
    *_declare(
        "shape",
        "bytes",
        gauge=True,
        cache_bytes=f"L1's capacity and the pad, with {TAG_BYTES} bytes of tags a row as in FBGEMM",
    ),
    *_declare(
        "clock",
        "ms",
        prefetch_duration_ms="from the start of work on the prefetch until its rows are ready",
        stall_ms="how long the step waited for them",
        read_duration_ms="reading `rows_read`",
        speculative_duration_ms="fetching predicted rows, once the step's own are ready",
        l2_duration_ms=_AtEnd("copying rows into and out of L2"),
        write_duration_ms="writing `rows_written`",
        pad_write_duration_ms="the part of that at the step's end, for pad rows",
        compute_duration_ms="from entering the step to the end of its last lookup or update",
    ),
    *_declare(
        "rocksdb",
        "count",
        rows_found="rows read that the store had; the others got their initial values",
        memtable_hits="reads served by a memtable",
        block_cache_hits="blocks served by the block cache",
        block_cache_misses="blocks sought there in vain",
        bloom_useful="file reads that a bloom filter spared",
        bloom_false_positives="file reads that it allowed in vain",
    ),
    *_declare(
        "rocksdb",
        "bytes",
        file_read_bytes="read from table files, by lookups and compaction",
        wal_bytes="written to the log",
        flush_bytes="written by memtable flushes",
        compaction_read_bytes="read by compaction",
        compaction_written_bytes="written by compaction",
    ),
    *_declare("rocksdb", "ms", write_stall_ms="how long RocksDB held writes back"),
    *_declare(
        "rocksdb",
        "bytes",
        gauge=True,
        memtable_bytes="memtables that are not yet flushed",
        block_cache_bytes="the block cache",
        block_cache_pinned_bytes="its pinned part",
        table_readers_bytes="index and filter blocks",
    ),
    *_declare(
        "system",
        "bytes",
        device_read_bytes="what the process read from drives, as the operating system saw it",
        device_written_bytes="what it wrote to them",
    ),
    *_declare("system", "bytes", gauge=True, rss_bytes="the process's resident memory"),
]

METRICS = {metric.name: metric for metric in _DECLARED}
# What the planner fills in for a step.
COUNTER_NAMES = tuple(metric.name for metric in _DECLARED if metric.source == "plan")
COUNTERS = np.dtype([(name, np.int64) for name in COUNTER_NAMES])


def byte_metrics(counters: Any, capacity: Any, row_bytes: Any) -> dict[str, Any]:
    """The metrics that follow from the row's shape, for one step's counters or for arrays."""
    return {
        "read_bytes": counters["rows_read"] * row_bytes,
        "written_bytes": counters["rows_written"] * row_bytes,
        "cache_bytes": (capacity + counters["pad_rows"]) * (row_bytes + TAG_BYTES),
    }
