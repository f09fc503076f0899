"""How long each step's reads and writes take. docs/models.md gives the formulas."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from sim.config.cache import Cache, Part
from sim.layout.layout import Layout
from sim.model.timeline import QueueTimes
from ssdcache.arrays import Array
from ssdcache.planner.policies import TTL

Columns = dict[str, Array]
# Four replays in five take from 1 / this to this times the predicted duration of a prefetch.
CALIBRATED_SPREAD = 1.35
_COMPACTED_ROW_BYTES = 512  # beside its bytes, a row costs a compaction as much as so many more


class Prediction(NamedTuple):
    """In milliseconds, by rank and step."""

    queue: QueueTimes  # after the ranks' come those of the drives that they share
    times: Columns  # by metric
    planning: Array
    link: Array
    state: Array  # the optimizer's part of that
    drive_reads: Array  # in rows, by cache and step


class RowCosts(NamedTuple):
    """The least milliseconds that one row takes, by cache."""

    asked: Array  # of the store's threads, even if no drive is read
    read: Array
    write: Array
    shared_read: Array  # of its host's drives
    shared_write: Array
    link: Array  # either way
    within: Array  # for reaching it on the host within a step, where a stack can
    state: Array


class DriveModel:
    """A rank's caches take turns in one queue, and a host's caches share its drives.

    Costs are in milliseconds for a row, with a line for each cache.
    """

    def __init__(self, layout: Layout, writing_run: bool) -> None:
        stack, hardware, caches, ios = layout.stack, layout.hardware, layout.caches, layout.ios
        self._stack, self._spares_unwritten = stack, layout.spares_unwritten
        self._device = device = hardware.device
        self._ranks = np.array([cache.rank for cache in caches], np.int64)
        self._hosts = np.arange(hardware.ranks) // hardware.ranks_per_host
        self._drives = max(hardware.drives, 1)
        # Ranks that read in different steps must not each have all of the drives' time.
        self._shared_queues = hardware.hosts if hardware.ranks_per_host > 1 else 0
        self.queues = hardware.ranks + self._shared_queues

        def each(values: Iterable[float]) -> Array:
            return np.array(list(values), float)[:, None]

        row_bytes = each(cache.row_bytes for cache in caches)
        block = device.block_size or row_bytes
        blocks_bytes = np.ceil(row_bytes / block) * block
        amplification = each(io.write_amplification for io in ios)
        # Reads slow down while flushes and compaction compete with them, and the more so the more
        # of those there are than in the store that the profile describes.
        competition = amplification / (device.write_amplification or amplification)
        slowing = (device.busy_read_factor - 1) * competition
        if measured := device.row_bytes:
            # Then it is known what each written row costs the reads, and what a wider row adds.
            work = (row_bytes + _COMPACTED_ROW_BYTES) / (measured + _COMPACTED_ROW_BYTES)
            busy, self._reads_per_write = np.ones_like(row_bytes), slowing.clip(0) * work
            wider = _ms(row_bytes - measured, device.host_read_bandwidth)
        else:  # all the reads of a run that writes are slowed alike
            busy = 1 + slowing * writing_run
            self._reads_per_write = wider = np.zeros_like(row_bytes)
        drive_depth = None if stack.storage.queue_depth else device.queue_depth
        self._drive_read = {
            "IOPS": busy * (_ms(np.ones_like(row_bytes), device.read_iops) + wider).clip(0),
            "queue depth": busy
            * _ms(np.full_like(row_bytes, device.read_latency_us / 1e6), drive_depth),
            "bandwidth": busy
            * (_ms(blocks_bytes, device.read_bandwidth) + wider.clip(max=0)).clip(0),
        }
        self._slowest_read = np.maximum.reduce(list(self._drive_read.values()))
        self._drives_used = each(min(io.most_drives or self._drives, self._drives) for io in ios)
        at_depth = each(
            device.read_us_at(io.reads_in_flight) / 1e3 if io.reads_in_flight else 0 for io in ios
        )
        self._own_depth_read = busy * (at_depth + wider).clip(0)
        self._host_read = busy * (
            device.host_read_us / 1e3 + _ms(row_bytes, device.host_read_bandwidth)
        )
        self._thread_read = each(io.thread_read_us / 1e3 for io in ios)
        self._drive_write = _ms(row_bytes * amplification, device.write_bandwidth)
        if device.write_bandwidth:  # compaction also reads what it rewrites
            self._drive_write += _ms(
                row_bytes * np.maximum(amplification - 1, 0), device.read_bandwidth
            )
        self._host_write = device.host_write_us / 1e3 + _ms(row_bytes, device.host_write_bandwidth)
        self._thread_write = each(io.thread_write_us / 1e3 for io in ios)
        link = stack.link_bandwidth(hardware)
        # FBGEMM moves a row at its table's width.
        own_width = each(_mean(cache, lambda part: part.row_bytes) for cache in caches)
        self._link = _ms(row_bytes if stack.pad_in_hbm else own_width, link)
        state_bytes = each(
            _mean(cache, lambda part: stack.host_state_bytes(part.shape) * part.trained)
            for cache in caches
        )
        self._state = _ms(2 * state_bytes, link)  # read, and written back

    def predict(self, counters: Columns) -> Prediction:
        """`counters` are by cache and step."""
        device, asked = self._device, counters["rows_read"]
        spared = counters["unwritten_reads"] if self._spares_unwritten else 0
        reads = (asked - spared - counters["memtable_hits"]).clip(0)
        guessed, own = counters["speculative_reads"], self._own_reads(counters, reads)
        slowed = self._slowed(reads, asked, counters["rows_written"])
        own_read = self._read_ms(own * slowed, asked - guessed)
        guessed_read = self._read_ms((reads - own) * slowed, guessed)
        late_writes = counters["rows_written_at_end"]
        cpu_write = np.maximum(self._host_write, self._thread_write)
        victim_write = self._write_ms(counters["rows_written"] - late_writes, cpu_write)
        pad_write = self._write_ms(late_writes, cpu_write)
        planning_us = device.host_step_us + device.host_row_us * counters["unique_indices"]
        planning = self._by_rank(planning_us) / 1e3
        entering, leaving, released, in_compute = map(self._link_ms, self._crossing(counters))
        guessed_link = self._link_ms(counters["speculative_reads"])
        speculation = np.maximum(guessed_read, guessed_link)
        state = self._by_rank(counters["unique_indices"] * self._state)
        # FBGEMM copies its victims out, reads, and only then copies the new rows in.
        fetch = np.maximum(own_read, entering) if self._stack.pad_in_hbm else own_read + entering
        queue = QueueTimes(
            until_ready=planning + fetch,
            after_ready=np.maximum(victim_write, leaving) + speculation,
            at_end=np.maximum(pad_write, released),
            in_compute=in_compute + state,
        )
        times = {
            "prefetch_duration_ms": queue.until_ready,
            "read_duration_ms": own_read + guessed_read,
            "speculative_duration_ms": speculation,
            "l2_duration_ms": self._link_ms(counters["l2_hits"]),
            "write_duration_ms": victim_write + pad_write,
            "pad_write_duration_ms": pad_write,
        }
        link = entering + guessed_link + leaving + released + queue.in_compute
        if self._shared_queues:
            late = late_writes * self._drive_write
            after = counters["rows_written"] * self._drive_write - late
            after += (reads - own) * self._slowest_read
            drives = map(self._by_host, (own * self._slowest_read, after, late, 0 * late))
            queue = QueueTimes(*map(np.concatenate, zip(queue, drives, strict=True)))
        return Prediction(queue, times, planning, link, state, reads)

    def least_costs(self) -> RowCosts:
        """`predict` must never charge less, or the ceiling would be no bound."""
        crossings = 3 if self._stack.workload.mode == "train" else 1
        reading = self._slowest_read / self._drives_used, self._own_depth_read, self._host_read
        writing = self._drive_write / self._drives_used, self._host_write, self._thread_write
        return RowCosts(
            asked=self._thread_read,
            read=np.maximum.reduce(reading),
            write=np.maximum.reduce(writing),
            shared_read=self._slowest_read / self._drives,
            shared_write=self._drive_write / self._drives,
            link=self._link,
            within=self._link * (0 if self._stack.pad_in_hbm else crossings),
            state=self._state,
        )

    def limits(self, counters: Columns, prediction: Prediction) -> Columns:
        """The time that each resource alone would take, by rank and step."""
        asked, written = counters["rows_read"], counters["rows_written"]
        reads = prediction.drive_reads * self._slowed(prediction.drive_reads, asked, written)
        limits = {name: self._on_drives(reads * each) for name, each in self._drive_read.items()}
        threads = np.maximum(asked * self._thread_read, written * self._thread_write)
        return limits | {
            "queue depth": np.maximum(limits["queue depth"], self._by_rank(self._depth_ms(reads))),
            "writes": self._write_ms(written, self._host_write),
            "link": prediction.link,
            "host CPU": prediction.planning + self._by_rank(reads * self._host_read),
            "shard threads": self._by_rank(threads),
        }

    def drive_ms(self, reads: Array, written: Array) -> tuple[Array, Array]:
        """By host and step: how long the drives are busy, and the same at a profile's queue depth.

        That limits the readers, but leaves the drive itself with time to spare.
        """
        occupying = np.maximum(self._drive_read["IOPS"], self._drive_read["bandwidth"])
        writing = written * (self._drive_write + self._reads_per_write * occupying)
        queued = self._by_host(writing + reads * self._slowest_read)
        return self._by_host(writing + reads * occupying), queued

    def _slowed(self, reads: Array, asked: Array, written: Array) -> Array | int:
        """How many times as long reads take beside compaction, which is free between them."""
        if not self._reads_per_write.any():
            return 1
        more = self._reads_per_write * np.minimum(written, asked) / np.maximum(reads, 1)
        longest = self._read_ms(reads * (1 + more), asked)[self._ranks]
        workload, depth = self._stack.workload, self._stack.scheme.depth
        times: Array = 1 + more * share_reading(longest, workload.step_time_ms, depth)
        return times

    def _own_reads(self, counters: Columns, reads: Array) -> Array:
        """The drive's reads that a step waits for: all that may be its own, and not guesses."""
        if not (guessed := counters["speculative_reads"]).any():
            return reads
        own = counters["rows_read"] - guessed
        if self._spares_unwritten:
            own = own - (
                counters["cold_misses"] - counters["dram_reads"] - counters["l2_hits"]
            ).clip(0)
        return np.asarray(own.clip(0, reads))

    def _crossing(self, counters: Columns) -> tuple[Array, Array, Array, Array]:
        """Rows that cross the link: until a step is ready, after, at its end, and within it."""
        stack, evicted = self._stack, counters["evictions"]
        none = np.zeros_like(evicted)
        if stack.pad_in_hbm:
            entering = counters["unique_misses"] - counters["handed_over"]
            return entering, evicted, counters["released_rows"], none
        # The forward reads each lookup of a row outside L1. The backward reads and writes each row.
        outside = counters["conflict_unique_misses"] + counters["bypassed"]
        within = counters["conflict_misses"] + counters["bypassed"]
        within = within + 2 * outside * (stack.workload.mode == "train")
        expired = counters["released_rows"] if stack.scheme.policy == TTL.name else none
        return counters["insertions"] + evicted, none, expired, within

    def _read_ms(self, reads: Array, asked: Array) -> Array:
        cpu = np.maximum(reads * self._host_read, asked * self._thread_read)
        return self._slower(reads * self._slowest_read, np.maximum(self._depth_ms(reads), cpu))

    def _write_ms(self, rows: Array, cpu_ms: Array) -> Array:
        return self._slower(rows * self._drive_write, rows * cpu_ms) * (self._by_rank(rows) > 0)

    def _slower(self, drive: Array, own: Array) -> Array:
        """A rank that uses the drives waits for their whole load, or for its own limits."""
        shared = self._on_drives(drive) * (self._by_rank(drive) > 0)
        slower: Array = np.maximum(
            shared, self._by_rank(np.maximum(own, drive / self._drives_used))
        )
        return slower

    def _depth_ms(self, reads: Array) -> Array:
        """A batch takes one latency at least. A forecast may have one in only some steps."""
        latency_ms = self._device.read_latency_us / 1e3
        # A calibration fits a line, of which the latency is the fixed part.
        join = np.add if self._device.row_bytes else np.maximum
        longer: Array = join(reads * self._own_depth_read, latency_ms * np.minimum(reads, 1))
        return longer

    def _link_ms(self, rows: Array) -> Array:
        return self._by_rank(rows * self._link)

    def _by_rank(self, by_cache: Array) -> Array:
        return grouped(by_cache, self._ranks, len(self._hosts))

    def _by_host(self, drive_ms: Array) -> Array:
        return grouped(drive_ms, self._hosts[self._ranks], self._hosts[-1] + 1) / self._drives

    def _on_drives(self, drive_ms: Array) -> Array:
        load: Array = self._by_host(drive_ms)[self._hosts]
        return load


def share_reading(read_ms: Array, step_ms: float, depth: int) -> Array:
    """Of the time from one step to the next."""
    period_ms = np.maximum(read_ms, step_ms) if depth else read_ms + step_ms
    share: Array = read_ms / np.maximum(period_ms, 1e-9)
    return share


def grouped(lines: Array, groups: Array, count: int) -> Array:
    """Sums of the lines. NumPy's `reduceat` takes ten times as long on this axis."""
    if len(groups) == count == 1:
        return lines
    sums = np.zeros((count, lines.shape[1]))
    for line, group in zip(lines, groups.tolist(), strict=True):
        sums[group] += line
    return sums


def _mean(cache: Cache, amount: Callable[[Part], int]) -> float:
    """For one of its rows. Each table's traffic is taken to follow its distinct rows."""
    rows = [part.recorded + 1 for part in cache.parts]
    return float(np.average(list(map(amount, cache.parts)), weights=rows)) if rows else 0.0


def _ms(amount: Array, per_second: float | None) -> Array:
    return amount * (1e3 / per_second if per_second else 0.0)
