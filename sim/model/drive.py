"""How long each step's reads and writes take on a device. docs/models.md gives the formulas."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sim.config.device import Device
from sim.config.setup import Setup
from sim.model.timeline import QueueTimes
from ssdcache.arrays import Array

Columns = dict[str, Array]


class Prediction(NamedTuple):
    times: Columns  # by metric, then by rank and step
    queue: QueueTimes
    drive_busy_ms: Array  # by host and step
    drive_queue_ms: Array  # likewise, and with the limit of its queue depth
    limits: Columns  # the time that each resource alone would take, by rank and step


def drive_reads(counters: Array | Columns, setup: Setup) -> Array:
    """A lazy store answers for a row that was never written without reading the drive."""
    reads: Array = counters["rows_read"] - counters["unwritten_reads"] * (setup.run.init == "lazy")
    return reads


def fetched_bytes(device: Device, row_bytes: int) -> int:
    block = device.block_size or row_bytes
    return -(-row_bytes // block) * block


def predict(ranks: Sequence[Array], setup: Setup, writing_run: bool) -> Prediction:
    """`ranks` has each rank's counters, for the same steps."""
    device, row_bytes = setup.device, setup.shape.row_bytes
    counters = {name: np.stack([rank[name] for rank in ranks]) for name in _USED}
    hosts = np.arange(len(ranks)) // setup.ranks_per_host

    def on_drives(rows: Array) -> Array:
        """Each rank waits for the whole load of its host's drives."""
        by_host = np.add.reduceat(rows, np.arange(0, len(ranks), setup.ranks_per_host))
        return by_host[hosts] / setup.drives

    def link_ms(rows: Array) -> Array:
        return rows * _ms(row_bytes, device.link_bandwidth)

    per_read = _drive_read_ms(device, row_bytes)
    # Reads slow down while flushes and compaction compete with them.
    busy = device.busy_read_factor if writing_run else 1
    host_read_ms = busy * (device.host_read_us / 1e3 + _ms(row_bytes, device.host_read_bandwidth))
    host_write_ms = device.host_write_us / 1e3 + _ms(row_bytes, device.host_write_bandwidth)
    amplification = device.write_amplification
    drive_write_ms = _ms(row_bytes * amplification, device.write_bandwidth)
    if device.write_bandwidth:  # compaction also reads what it rewrites
        drive_write_ms += _ms(row_bytes * max(amplification - 1, 0), device.read_bandwidth)

    def read_ms(rows: Array) -> Array:
        drive = on_drives(rows) * busy * max(per_read.values())
        slowest: Array = np.maximum(
            np.maximum(drive, device.read_latency_us / 1e3), rows * host_read_ms
        )
        return slowest * (rows > 0)

    def write_ms(rows: Array) -> Array:
        slowest: Array = np.maximum(on_drives(rows) * drive_write_ms, rows * host_write_ms)
        return slowest * (rows > 0)

    reads = drive_reads(counters, setup)
    predicted_reads = reads * counters["speculative_reads"] / np.maximum(counters["rows_read"], 1)
    own_read, predicted_read = read_ms(reads - predicted_reads), read_ms(predicted_reads)
    entering = counters["unique_misses"] - counters["handed_over"]
    planning = (device.host_step_us + device.host_row_us * counters["unique_indices"]) / 1e3
    late_writes = counters["rows_written_at_end"]
    victim_write, pad_write = (
        write_ms(counters["rows_written"] - late_writes),
        write_ms(late_writes),
    )
    speculation = np.maximum(predicted_read, link_ms(counters["speculative_reads"]))
    queue = QueueTimes(
        until_ready=planning + np.maximum(own_read, link_ms(entering)),
        after_ready=np.maximum(victim_write, link_ms(counters["evictions"])) + speculation,
        at_end=np.maximum(pad_write, link_ms(counters["released_rows"])),
    )
    crossing = (
        entering + counters["speculative_reads"] + counters["evictions"] + counters["released_rows"]
    )
    limits = {name: on_drives(reads) * busy * each for name, each in per_read.items()}
    limits["queue depth"] = np.maximum(
        limits["queue depth"], device.read_latency_us / 1e3 * (reads > 0)
    )
    limits |= {
        "writes": victim_write + pad_write,
        "link": link_ms(crossing),
        "host CPU": planning + reads * host_read_ms,
    }
    # Queue depth limits the readers, but leaves the drive itself with time to spare.
    writing = on_drives(counters["rows_written"]) * drive_write_ms
    occupied = writing + on_drives(reads) * busy * max(per_read["IOPS"], per_read["bandwidth"])
    queued = writing + on_drives(reads) * busy * max(per_read.values())
    times = {
        "prefetch_duration_ms": queue.until_ready,
        "read_duration_ms": own_read + predicted_read,
        "speculative_duration_ms": speculation,
        "l2_duration_ms": link_ms(counters["l2_hits"]),
        "write_duration_ms": victim_write + pad_write,
        "pad_write_duration_ms": pad_write,
    }
    by_host = slice(None, None, setup.ranks_per_host)
    return Prediction(times, queue, occupied[by_host], queued[by_host], limits)


_USED = (
    "unique_indices",
    "unique_misses",
    "handed_over",
    "l2_hits",
    "evictions",
    "released_rows",
    "speculative_reads",
    "rows_read",
    "unwritten_reads",
    "rows_written",
    "rows_written_at_end",
)


def _drive_read_ms(device: Device, row_bytes: int) -> dict[str, float]:
    """One drive's time for a read, under each of its limits."""
    return {
        "IOPS": _ms(1, device.read_iops),
        "queue depth": _ms(device.read_latency_us / 1e6, device.queue_depth),
        "bandwidth": _ms(fetched_bytes(device, row_bytes), device.read_bandwidth),
    }


def _ms(amount: float, per_second: float | None) -> float:
    return 1e3 * amount / per_second if per_second else 0.0
