"""Measures what RocksDB costs on this host and drive, by replaying traces made for the purpose."""

import shutil
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from sim.commands.replay.replay import replay_trace
from sim.config.device import CLASSES, DEFAULT_CLASS, Device
from sim.model.drive import share_reading
from sim.options import DEFAULT_DIM, Calibrate, Replay, StoreOptions
from sim.results.runs import Run
from sim.support.others_cpu import OthersCpu
from sim.support.units import show_bytes
from sim.traces.read import read_trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.rows.shape import MAX_DIM, RowShape
from ssdcache.store.settings import StoreSettings

_DEFAULT_STORE_BYTES = 2**27
_MOST_ROWS = 2**20
# Steps of several sizes tell a batch's fixed cost from the cost of a row.
_STEP_ROWS = (128, 1024, 4096)
_RUN_OF_STEPS = 10
_ROUNDS = 2
# A drive's speed wanders, so it is watched for longer than the host.
_DRIVE_ROUNDS = 8
_REPEATS = 3  # lookups of each row
_PACE = "25ms"


class _Line(NamedTuple):
    fixed_us: float
    per_row_us: float


def measure_device(options: Calibrate) -> Device:
    shape = RowShape(
        options.dim or DEFAULT_DIM, options.dtype or "fp32", options.optimizer or "sgd"
    )
    other = replace(shape, dim=shape.dim // 4 if shape.dim >= 64 else min(4 * shape.dim, MAX_DIM))
    store_bytes = options.store_size or _DEFAULT_STORE_BYTES
    store_rows = max(store_bytes // shape.row_bytes, 4 * max(_STEP_ROWS))
    # Through the page cache a read costs only the host's time. Two row sizes give it per byte.
    plan = [(shape, "infer", True), (other, "infer", True), (other, "train", True)]
    plan += (
        [(shape, "train", True)]
        if options.page_cache
        else [(shape, "train", True), (shape, "infer", False), (shape, "train", False)]
    )

    def replayed(row_shape: RowShape, mode: str, rounds: int, **changes: Any) -> Run:
        steps = _trace(min(store_rows, _MOST_ROWS), rounds)
        keywords = options.only(StoreOptions).given() | asdict(row_shape)
        keywords |= {
            "store_size": f"{store_rows * row_shape.row_bytes}B",
            "warmup": 2 * _RUN_OF_STEPS,
        }
        replaying = Replay(
            steps,
            policy="lru",
            cache=3 * max(_STEP_ROWS),
            mode=mode,
            step_time=_PACE,
            **keywords | changes,
        )
        return replay_trace(read_trace(steps, replaying), replaying).runs[0]

    others_cpu = OthersCpu()
    runs = {}
    for done, (row_shape, mode, page_cache) in enumerate(plan):
        options.progress("Calibrating", done, len(plan))
        rounds = _ROUNDS if page_cache else _DRIVE_ROUNDS
        runs[row_shape, mode, page_cache] = replayed(row_shape, mode, rounds, page_cache=page_cache)

    quiet, busy = (runs[shape, mode, options.page_cache] for mode in ("infer", "train"))
    assert busy.replay
    store = busy.replay.store
    if not options.page_cache and not (store.settings.direct_io and store.has_drive):
        raise InputError(
            f"{store.folder} is on {store.file_system}, where reads cannot reach a drive; "
            "choose another --store-dir, or give --page-cache"
        )
    read_us, read_bandwidth = _by_row_size(
        {s: _reads(runs[s, "infer", True]) for s in (shape, other)}
    )
    write_us, write_bandwidth = _by_row_size(
        {s: _writes(runs[s, "train", True]) for s in (shape, other)}
    )
    planning = _line(
        busy.steps["unique_indices"],
        busy.steps["prefetch_duration_ms"] - busy.steps["read_duration_ms"],
    )
    reading, rated = _reads(quiet), CLASSES[DEFAULT_CLASS]
    iops = None if options.page_cache else round(1e6 / reading.per_row_us)
    # FBGEMM's store has fewer reads in flight than ours, so one thread is measured too. Most steps
    # are skipped, but their rows are stored: a step on few rows would share blocks.
    skipped = (_DRIVE_ROUNDS - 1) * len(_STEP_ROWS) * _RUN_OF_STEPS
    alone = {"read_threads": 1, "warm_start": skipped, "warmup": 0}
    serial = iops and _reads(replayed(shape, "infer", _DRIVE_ROUNDS, **alone)).per_row_us
    block = max(StoreSettings.block_bytes, shape.row_bytes)
    rewritten = busy.totals.store_rewritten
    return replace(
        rated,
        name="calibrated",
        read_iops=iops,
        read_latency_us=round(reading.fixed_us, 1),
        serial_read_us=round(serial or 0, 1),
        read_threads=iops and store.settings.read_threads,
        read_bandwidth=iops and iops * block,
        write_bandwidth=None,
        capacity=shutil.disk_usage(store.folder).total,
        write_amplification=round(busy.totals.write_amplification, 2)
        if rewritten
        else busy.caches[0].write_amplification,
        write_amplification_measured=rewritten,
        host_step_us=round(planning.fixed_us, 1),
        host_row_us=round(planning.per_row_us, 4),
        host_read_us=read_us,
        host_read_bandwidth=read_bandwidth,
        host_write_us=write_us,
        host_write_bandwidth=write_bandwidth,
        busy_read_factor=_busy_read_factor(busy, reading),
        row_bytes=shape.row_bytes,
        calibrated=True,
        busy_cores=others_cpu.cores_if_many(),
        note=(
            f"Measured with {shape.row_bytes}-byte rows, "
            f"{'the page cache' if options.page_cache else 'direct IO'} "
            f"and a store of {show_bytes(store_rows * shape.row_bytes)}. "
            "Assumed: dwpd and warranty_years. The capacity is the file system's."
        ),
    )


def _trace(rows: int, rounds: int) -> dict[str, Array]:
    """Uniformly random rows, so that nearly every one misses and none lingers in a memtable."""
    random = np.random.default_rng(0)
    # Each size is held for a while: a drive under steady load is slower than one that can rest.
    sizes = np.repeat(np.tile(_STEP_ROWS, rounds), _RUN_OF_STEPS)
    return {
        "step": np.repeat(np.arange(len(sizes)), sizes * _REPEATS),
        "item_id": np.repeat(random.integers(0, rows, sizes.sum()), _REPEATS),
    }


def _reads(run: Run) -> _Line:
    return _line(run.steps["rows_read"], run.steps["read_duration_ms"])


def _busy_read_factor(busy: Run, quiet: _Line) -> float:
    """All the time that reads lost, since a large step's compaction falls on the ones after it."""
    steps = busy.steps
    read_ms, reads = steps["read_duration_ms"], steps["rows_read"] - steps["memtable_hits"]
    lost_us = (1e3 * read_ms - quiet.fixed_us - quiet.per_row_us * reads).sum()
    beside = steps["rows_written"] * share_reading(read_ms, busy.config.step_time_ms, depth=1)
    return round(1 + max(float(lost_us / (quiet.per_row_us * beside.sum())), 0), 3)


def _writes(run: Run) -> _Line:
    return _line(run.steps["rows_written"], run.steps["write_duration_ms"])


def _line(rows: Array, milliseconds: Array) -> _Line:
    """Through the means of the small steps and of the rest: rare slow steps are real time too."""
    small = rows < 2 * min(_STEP_ROWS)
    (few, quick), (many, slow) = (
        (rows[part].mean(), 1e3 * milliseconds[part].mean()) for part in (small, ~small)
    )
    fixed_us = min(max(quick - few * (slow - quick) / (many - few), 0), slow / 2)
    return _Line(float(fixed_us), float((slow - fixed_us) / many))


def _by_row_size(lines: dict[RowShape, _Line]) -> tuple[float, int | None]:
    """A row's cost as microseconds plus its bytes over a bandwidth. The first size stays exact."""
    (size, cost), (other_size, other_cost) = (
        (shape.row_bytes, line.per_row_us) for shape, line in lines.items()
    )
    us_per_byte = min(max((cost - other_cost) / (size - other_size), 0), cost / size)
    return round(cost - size * us_per_byte, 4), round(1e6 / us_per_byte) if us_per_byte else None
