"""What a replay's clocks and RocksDB's counters say."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import psutil

from sim.config.stacks.stack import Overlap, Stack
from sim.model.sums import speed
from sim.model.timeline import new_queue_times, stalls
from sim.results.summary import CacheTotals, Discrepancy, Range, Summary
from sim.support.ratios import ratio
from sim.support.scratch import pieces
from sim.totals import Totals
from ssdcache.arrays import Array
from ssdcache.runtime.fetch import Values

_CAUSES = ("reads", "writes", "host CPU")
_STORE_WRITES = ("wal_bytes", "flush_bytes", "compaction_written_bytes")


def measured_speed(
    by_rank: Sequence[Array], steps: Array, stack: Stack
) -> tuple[Totals, dict[str, Range]]:
    """`by_rank` has every step that ran, and `steps` the host's scored ones, which are the last."""
    step_ms, length = stack.workload.step_time_ms, len(by_rank[0])

    def waits(without: str = "", overlap: Overlap | None = None) -> Array:
        reading, writing, computing = (cause != without for cause in _CAUSES)
        times = new_queue_times(len(by_rank), length)
        for (rank, records), part in product(enumerate(by_rank), pieces(0, length)):
            own = records[part]
            own_reads = np.maximum(own["read_duration_ms"] - own["speculative_duration_ms"], 0)
            planning = own["prefetch_duration_ms"] - own_reads
            victims = own["write_duration_ms"] - own["pad_write_duration_ms"]
            times.until_ready[rank, part] = reading * own_reads + computing * planning
            times.after_ready[rank, part] = (
                writing * victims + reading * own["speculative_duration_ms"]
            )
            times.at_end[rank, part] = writing * own["pad_write_duration_ms"]
        return stalls(times, stack.scheme.depth, step_ms, overlap)[-len(steps) :]

    overruns = int(np.count_nonzero(steps["compute_duration_ms"] > step_ms))
    figures = speed(steps["stall_ms"], step_ms) | {"overrun_steps": overruns}
    figures["timeline_stall_ms"] = None
    if overruns and step_ms:
        # A step that computes for too long hides IO that the real one would have waited for.
        laid_out = waits()
        figures["timeline_stall_ms"] = float(laid_out.sum())
        figures["offload_efficiency"] = speed(laid_out, step_ms)["offload_efficiency"]
    ranges = {}
    if stack.overlap_assumed and (best := figures["offload_efficiency"]):
        # Here the whole step hides a prefetch. In the stack itself only a part of it may.
        cautious = speed(waits(overlap=stack.overlap(cautious=True)), step_ms)
        ranges["offload_efficiency"] = Range(min(cautious["offload_efficiency"], best), best)
    # The limit is what, if it were free, would leave the least waiting; or else the most work.
    work = {"reads": steps["read_duration_ms"].sum(), "writes": steps["write_duration_ms"].sum()}
    work["host CPU"] = steps["prefetch_duration_ms"].sum() - work["reads"]
    figures["limited_by"] = min(work, key=lambda cause: (waits(cause).sum(), -work[cause]))
    return figures, ranges


def store_figures(records: Array, totals: Totals, closing: Values, store_bytes: int) -> Totals:
    """Background work lands late, so amplification is over the whole run and its closing flush."""

    def whole_run(*names: str) -> int:
        return sum(int(records[name].sum() + closing[name]) for name in names)

    read_seconds = totals["read_duration_ms"] / 1e3
    write_seconds = totals["write_duration_ms"] / 1e3
    by_lookups = max(whole_run("file_read_bytes") - whole_run("compaction_read_bytes"), 0)
    peak = max(int(records["rss_bytes"].max()), closing["rss_bytes"])
    return {
        "read_amplification": ratio(by_lookups, int(records["read_bytes"].sum())),
        "write_amplification": ratio(whole_run(*_STORE_WRITES), whole_run("written_bytes")),
        "store_rewritten": min(whole_run("written_bytes"), whole_run("compaction_written_bytes"))
        >= store_bytes,
        "memtable_hit_rate": ratio(totals["memtable_hits"], totals["rows_read"]),
        "read_us_per_row": ratio(1e6 * read_seconds, totals["rows_read"]),
        "write_us_per_row": ratio(1e6 * write_seconds, totals["rows_written"]),
        "read_bandwidth_bytes_per_second": ratio(totals["read_bytes"] or None, read_seconds),
        "write_bandwidth_bytes_per_second": ratio(totals["written_bytes"] or None, write_seconds),
        "peak_memory_bytes": peak,
        "peak_memory_share": peak / psutil.virtual_memory().total,
    }


def expected_amplification(caches: Sequence[CacheTotals]) -> float:
    written = [cache.rows_written * cache.row_bytes + 1 for cache in caches]
    factors = [cache.write_amplification or 1 for cache in caches]
    return round(float(np.average(factors, weights=written)), 2)


def prediction_errors(
    summary: Summary, measured: Totals, amplifications: tuple[float | None, float | None]
) -> dict[str, Discrepancy]:
    """Of a mean step. Times err by a share of the measurement, and efficiency by a difference."""

    def relative(ours: float | None, real: float | None) -> Discrepancy:
        return Discrepancy(ours, real, ratio((ours or 0) - (real or 0), real))

    predicted = summary.totals
    names = "prefetch_duration_ms", "read_duration_ms", "write_duration_ms", "stall_ms"
    errors = {
        name: relative(predicted[name] / predicted.steps, measured[name] / measured["steps"])
        for name in (*names, "memtable_hits")
        if predicted[name] is not None
    }
    if ends := summary.range_of("prefetch_duration_ms"):
        low, high = (end / predicted.steps for end in ends)
        errors["prefetch_duration_ms"] = replace(errors["prefetch_duration_ms"], low=low, high=high)
    ours, real = predicted.offload_efficiency, measured["offload_efficiency"]
    errors["offload_efficiency"] = Discrepancy(ours, real, None if real is None else ours - real)
    return errors | {"write_amplification": relative(*amplifications)}
