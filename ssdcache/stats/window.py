"""What a reporter is told: a run of consecutive steps, averaged."""

from collections.abc import Mapping
from dataclasses import dataclass

_CACHE_STATS = (
    "requested_indices",
    "unique_indices",
    "unique_misses",
    "conflict_unique_misses",
    "conflict_misses",
)
_MEMORY_EVENTS = {
    "block_cache": "block_cache_bytes",
    "estimate_table_reader": "table_readers_bytes",
    "memtable": "memtable_bytes",
    "block_cache_pinned": "block_cache_pinned_bytes",
}


@dataclass(frozen=True, kw_only=True)
class Window:
    first_step: int
    steps: int
    averages: Mapping[str, float]
    """Each metric's mean over the steps. One that was not measured is absent."""
    latest: Mapping[str, float]
    """The last step's own values, which is what a gauge should show."""
    flush_duration_ms: float
    """The time that calls of `flush` took, in all."""
    row_bytes: int
    cache_rows: int | None = None
    """L1's capacity, unless the window is of several caches."""
    period_ms: float | None = None
    """From one step's end to the next one's, by the clock. A first step alone has none."""
    rank: int | None = None
    """Whose cache it is, where several ranks share a table."""

    @property
    def hit_rate(self) -> float | None:
        unique = self.averages["unique_indices"]
        return 1 - self.averages["unique_misses"] / unique if unique else None

    def fbgemm_events(self) -> dict[str, float]:
        """The window under the names, and in the units, of FBGEMM's `TBEStatsReporter`."""
        mean = self.averages
        counts = {"num_calls": 1.0} | {f"num_{name}": mean[name] for name in _CACHE_STATS}
        events = {}
        for name, count in counts.items():
            events[f"ssd_tbe.prefetch.cache_stats.{name}"] = count
            events[f"ssd_tbe.prefetch.cache_stats_by_data_size.{name}"] = count * self.row_bytes
        if self.hit_rate is not None:
            events["ssd_tbe.prefetch.l1_hit_rate_pct"] = 100 * self.hit_rate
        pad_write_ms = mean["pad_write_duration_ms"]
        durations_ms = {
            "tbe.prefetch_duration_us": mean["prefetch_duration_ms"],
            "ssd.io_duration.read_us": mean["read_duration_ms"],
            "ssd.io_duration.write.fwd_l1_eviction_us": mean["write_duration_ms"] - pad_write_ms,
            "ssd.io_duration.write.bwd_l1_cnflct_miss_write_back_us": pad_write_ms,
            "ssd.io_duration.write.flush_write_us": self.flush_duration_ms / self.steps,
        }
        events |= {name: 1e3 * value for name, value in durations_ms.items()}
        if mean["l2_lookups"]:
            events["l2_cache.hit_rate_pct"] = 100 * mean["l2_hits"] / mean["l2_lookups"]
        for event, metric in _MEMORY_EVENTS.items():
            if metric in self.latest:
                events[f"ssd.mem_usage.{event}"] = self.latest[metric]
        return events
