"""What a replay's clocks and RocksDB's counters say, and where they should not be believed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil

from sim.config.device import CLASSES, Device
from sim.config.setup import Setup
from sim.model.sums import speed
from sim.model.timeline import new_queue_times, stalls
from sim.support.ratios import ratio
from sim.support.scratch import pieces
from sim.support.units import counted, show_number, show_rate, show_share
from sim.totals import Totals
from ssdcache.arrays import Array
from ssdcache.runtime.fetch import Values

_CAUSES = ("reads", "writes", "host CPU")
_STORE_WRITES = ("wal_bytes", "flush_bytes", "compaction_written_bytes")


def measured_speed(records: Array, steps: Array, setup: Setup) -> Totals:
    """`records` has every step that ran, and `steps` the scored ones, which are its last."""

    def waits(without: str = "") -> Array:
        reading, writing, computing = (cause != without for cause in _CAUSES)
        times = new_queue_times(1, len(records))
        for part in pieces(0, len(records)):
            own = records[part]
            own_reads = np.maximum(own["read_duration_ms"] - own["speculative_duration_ms"], 0)
            planning = own["prefetch_duration_ms"] - own_reads
            victims = own["write_duration_ms"] - own["pad_write_duration_ms"]
            times.until_ready[0, part] = reading * own_reads + computing * planning
            times.after_ready[0, part] = (
                writing * victims + reading * own["speculative_duration_ms"]
            )
            times.at_end[0, part] = writing * own["pad_write_duration_ms"]
        return stalls(times, setup.prefetch.depth, setup.step_time_ms)[-len(steps) :]

    overruns = int(np.count_nonzero(steps["compute_duration_ms"] > setup.step_time_ms))
    figures = speed(steps["stall_ms"], setup.step_time_ms) | {"overrun_steps": overruns}
    figures["timeline_stall_ms"] = None
    if overruns and setup.step_time_ms:
        # A step that computes for too long hides IO that the real one would have waited for.
        laid_out = waits()
        figures["timeline_stall_ms"] = float(laid_out.sum())
        figures["offload_efficiency"] = speed(laid_out, setup.step_time_ms)["offload_efficiency"]
    # The limit is what, if it were free, would leave the least waiting; or else the most work.
    work = {"reads": steps["read_duration_ms"].sum(), "writes": steps["write_duration_ms"].sum()}
    work["host CPU"] = steps["prefetch_duration_ms"].sum() - work["reads"]
    figures["limited_by"] = min(work, key=lambda cause: (waits(cause).sum(), -work[cause]))
    return figures


def store_figures(records: Array, totals: Totals, closing: Values, store_bytes: int) -> Totals:
    """Background work lands late, so amplification is over the whole run and its closing flush."""

    def whole_run(*names: str) -> int:
        return sum(int(records[name].sum() + closing[name]) for name in names)

    read_seconds, write_seconds = (
        totals["read_duration_ms"] / 1e3,
        totals["write_duration_ms"] / 1e3,
    )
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


def compared(ours: float, real: float | None) -> dict[str, float | None]:
    return {"predicted": ours, "measured": real, "error": ratio(ours - (real or 0), real)}


def prediction_errors(predicted: Totals, measured: Totals) -> dict[str, Any]:
    """Times err by a share of the measurement, and efficiency by a difference."""
    errors = {
        name: compared(predicted[name] / predicted["steps"], measured[name] / measured["steps"])
        for name in ("prefetch_duration_ms", "read_duration_ms", "write_duration_ms", "stall_ms")
    }
    if "memtable_hits" in predicted:
        errors["memtable_hits"] = compared(
            *(t["memtable_hits"] / t["steps"] for t in (predicted, measured))
        )
    ours, real = predicted["offload_efficiency"], measured["offload_efficiency"]
    error = None if real is None else ours - real
    return errors | {"offload_efficiency": {"predicted": ours, "measured": real, "error": error}}


def warnings(
    steps: Array, totals: Totals, store: dict[str, Any], device: Device | None
) -> Iterator[str]:
    if totals["timeline_stall_ms"] is not None:
        yield (
            f"This host's lookup and update overran the step time in "
            f"{counted(totals['overrun_steps'], 'step')}, which gave the prefetch extra time. "
            "The speed shown is what the same reads and writes would allow without it."
        )
    if not store["has_drive"]:
        yield (
            f"The store is on {store['file_system']}, with no drive behind it: times are of "
            "memory. See --store-dir."
        )
    elif not store["direct_io"] and not store["page_cache"]:
        yield (
            f"The file system ({store['file_system']}) has no direct IO, so the page "
            "cache may have served reads."
        )
    elif store["direct_io"] and totals["file_read_bytes"] and totals["device_read_bytes"] == 0:
        yield (
            f"The operating system saw no drive read, so {store['file_system']} may have "
            "no local drive behind it."
        )
    if (totals["memtable_hit_rate"] or 0) > 0.5:
        yield (
            f"Memtables served {show_share(totals['memtable_hit_rate'])} of the reads, which "
            "never reached the drive."
        )
    yield from _above_ceiling(steps, device)


def _above_ceiling(steps: Array, device: Device | None) -> Iterator[str]:
    """Without a device, the ceiling is that of the fastest class. A calibration is no ceiling."""
    ceiling = device if device and not device.calibrated else CLASSES["pcie5-tlc"]
    whose = ceiling.name if ceiling is device else "any drive class"
    for what, amounts, duration, limit, show in (
        (
            "read rate",
            steps["rows_read"],
            "read_duration_ms",
            ceiling.read_iops,
            lambda v: f"{show_number(v)} rows/s",
        ),
        (
            "read bandwidth",
            steps["read_bytes"],
            "read_duration_ms",
            ceiling.read_bandwidth,
            show_rate,
        ),
        (
            "write bandwidth",
            steps["written_bytes"],
            "write_duration_ms",
            ceiling.write_bandwidth,
            show_rate,
        ),
    ):
        rates = 1e3 * amounts / np.maximum(steps[duration], 1e-9)
        if limit and (above := int(np.count_nonzero(rates > limit))):
            yield (
                f"The {what} was above the ceiling of {whose} ({show(limit)}) in "
                f"{counted(above, 'step')}, "
                f"up to {show(rates.max())}: the page cache or a memtable served it, not the drive."
            )
