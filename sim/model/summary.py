"""Puts a run's counters and the device model together, rank by rank and host by host."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sim.config.setup import Setup
from sim.config.sharding import RankTraces
from sim.counting.driver import Counts
from sim.model import memory
from sim.model.drive import Columns, predict
from sim.model.sums import (
    demand,
    speed,
    steady_from,
    step_table,
    sum_up,
)
from sim.model.timeline import new_queue_times, stalls
from sim.model.wear import COMPACTION_ROOM, wear, whole_drives
from sim.support.ratios import complement, ratio
from sim.support.scratch import pieces
from sim.support.units import MS_PER_DAY
from sim.totals import Totals, complete
from ssdcache.arrays import Array
from ssdcache.stats.metrics import COUNTERS, METRICS, byte_metrics

_RANK_COUNTERS = (
    "requested_indices",
    "unique_indices",
    "unique_misses",
    "rows_read",
    "rows_written",
)

_SIMULATED = [
    *(name for name, metric in METRICS.items() if metric.source in ("plan", "shape", "clock")),
]
_SIMULATED.remove("compute_duration_ms")


class _Timed(NamedTuple):
    steps: Array  # all of them
    prefetch_ms: Array  # by rank, over the scored steps
    drive_busy_ms: Array  # by host, likewise
    drive_queue_ms: Array  # by host, over the steady ones
    loads: dict[str, float]  # the time that each resource alone would take


class Summary(NamedTuple):
    steps: Array
    totals: Totals
    details: dict[str, Any]
    ranks: list[Totals]
    hosts: list[Totals]


def summarise(
    rank_traces: RankTraces,
    setup: Setup,
    counts: Sequence[Counts],
    amplification: float | None = None,
) -> Summary:
    """`counts` has an entry for each rank. `amplification` is RocksDB's, if it was measured."""
    trace, cache = rank_traces.trace, setup.cache
    scored_from = setup.scored_from(trace)
    scored = slice(scored_from - cache.warm_start, None)
    records = [rank.records for rank in counts]
    ranks = [_rank(rank_traces, setup, number, rank, scored) for number, rank in enumerate(records)]
    starts = [rank["steady_from_step"] for rank in ranks if rank["distinct_rows"]]
    steady_step = None if None in starts or not starts else max(starts)
    steady = slice(max(steady_step or trace.steps, scored_from) - cache.warm_start, None)
    timed = _time_steps(records, setup, scored.start, steady.start)

    steps = timed.steps[scored]
    totals = sum_up(steps) | speed(steps["stall_ms"], setup.step_time_ms)
    totals["closing_flush_rows"] = sum(rank.dirty_at_end for rank in counts)
    totals |= demand(steps, steady_step, setup)
    is_steady = "written_bytes_per_day" in totals
    for rank, prefetch_ms in zip(ranks, timed.prefetch_ms.tolist(), strict=True):
        rank["prefetch_duration_ms"] = prefetch_ms
    hosts = [
        _host(setup, number, ranks, records, timed, len(steps), steady if is_steady else None)
        for number in range(len(timed.drive_busy_ms))
    ]
    totals |= _drives(setup, hosts, is_steady, amplification)
    totals |= _memory(rank_traces, setup, ranks, hosts)
    loads = timed.loads
    if not cache.prefetch.depth:
        # Without lookahead reads always stall, while writes still hide behind the step.
        loads["writes"] = max(loads["writes"] - len(steps) * setup.step_time_ms, 0)
    totals["limited_by"] = max(loads, key=loads.__getitem__) if any(loads.values()) else None
    totals["imbalance"] = ratio(
        max(rank["rows_read"] for rank in ranks) * len(ranks), totals["rows_read"]
    )

    details: dict[str, Any] = {"memory": max(ranks, key=lambda rank: rank["hbm_bytes"])["memory"]}
    if cache.ranks > 1:
        details |= {"ranks": ranks, "hosts": hosts}
    if len(counts[0].table_misses):
        misses, writes = np.sum([(rank.table_misses, rank.table_writes) for rank in counts], axis=0)
        details["tables"] = [
            {"name": table.name, "unique_misses": int(missed), "rows_written": int(written)}
            for table, missed, written in zip(trace.tables, misses, writes, strict=True)
        ]
    return Summary(steps, complete(totals, "run", "device"), details, ranks, hosts)


def _time_steps(records: list[Array], setup: Setup, scored: int, steady: int) -> _Timed:
    """Those two are positions in each rank's `records`."""
    cache, count = setup.cache, len(records[0])
    writing_run = any(rank["rows_written"].max() for rank in records)
    queue, steps = (
        new_queue_times(len(records), count),
        step_table(_SIMULATED, cache.warm_start, count),
    )
    prefetch_ms = drive_busy_ms = drive_queue_ms = np.zeros(1)
    loads: defaultdict[str, float] = defaultdict(float)
    for part in pieces(0, count, len(records)):
        ranks = [rank[part] for rank in records]
        prediction = predict(ranks, setup, writing_run)
        for whole, piece in zip(queue, prediction.queue, strict=True):
            whole[:, part] = piece
        columns: Columns = {name: sum(r[name] for r in ranks) for name in COUNTERS.names or ()}  # type: ignore[misc]
        columns |= byte_metrics(columns, cache.cache_rows * cache.ranks, setup.shape.row_bytes)
        columns |= {name: times.max(axis=0) for name, times in prediction.times.items()}
        for name, values in columns.items():
            steps[name][part] = values
        counted, settled = (slice(max(at - part.start, 0), None) for at in (scored, steady))
        prefetch_ms = prefetch_ms + prediction.queue.until_ready[:, counted].sum(axis=1)
        drive_busy_ms = drive_busy_ms + prediction.drive_busy_ms[:, counted].sum(axis=1)
        drive_queue_ms = drive_queue_ms + prediction.drive_queue_ms[:, settled].sum(axis=1)
        for name, times in prediction.limits.items():
            loads[name] += float(times[:, counted].max(axis=0).sum())
    steps["stall_ms"] = stalls(queue, cache.prefetch.depth, setup.step_time_ms)
    return _Timed(steps, prefetch_ms, drive_busy_ms, drive_queue_ms, loads)


def _rank(
    rank_traces: RankTraces, setup: Setup, number: int, records: Array, scored: slice
) -> Totals:
    whole, cached = rank_traces.get(setup.cache, number)
    sums: Totals = {name: int(records[name][scored].sum()) for name in _RANK_COUNTERS}
    # Memory must hold the warm-up too, so its peaks are over all steps.
    hbm = memory.hbm(whole, setup, int(records["pad_rows"].max()))
    dram = memory.dram(whole, setup)
    on_drive = memory.stored_rows(whole, setup, lambda tier: tier.on_drive)
    on_drive += memory.stored_rows(whole, setup, lambda tier: tier.compacted) * (
        COMPACTION_ROOM - 1
    )
    return sums | {
        "rank": number,
        "host": number // setup.ranks_per_host,
        "distinct_rows": cached.distinct_rows,
        "hit_rate": complement(sums["unique_misses"], sums["unique_indices"]),
        "pinned_rows": int(records["pinned_rows"].max()),
        "resident_rows": int(records["resident_rows"].max()),
        "steady_from_step": steady_from(records, setup),
        "hbm_bytes": sum(hbm.values()),
        "dram_bytes": sum(dram.values()),
        "store_bytes": on_drive * setup.shape.row_bytes
        if whole.declared_rows is not None
        else None,
        "memory": {
            "hbm": hbm,
            "dram": dram,
            "fbgemm": memory.fbgemm(setup, int(records["requested_indices"].max())),
        },
    }


def _host(
    setup: Setup,
    number: int,
    ranks: list[Totals],
    records: list[Array],
    timed: _Timed,
    scored_steps: int,
    steady: slice | None,
) -> Totals:
    own = [rank for rank in ranks if rank["host"] == number]
    sums: Totals = {
        name: sum(rank[name] for rank in own) for name in (*_RANK_COUNTERS, "dram_bytes")
    }
    sums |= {
        "host": number,
        "store_bytes": None
        if own[0]["store_bytes"] is None
        else sum(r["store_bytes"] for r in own),
        "drive_utilisation": ratio(
            float(timed.drive_busy_ms[number]) / scored_steps, setup.step_time_ms
        ),
        "written_bytes_per_day": None,
        "drives_for_speed": None,
    }
    if steady:
        rows = sum(float(records[rank["rank"]]["rows_written"][steady].mean()) for rank in own)
        sums["written_bytes_per_day"] = (
            rows * setup.shape.row_bytes * MS_PER_DAY / setup.step_time_ms
        )
        queued_ms = float(timed.drive_queue_ms[number]) / len(records[0][steady])
        sums["drives_for_speed"] = whole_drives(queued_ms * setup.drives / setup.step_time_ms)
    return sums


def _drives(setup: Setup, hosts: list[Totals], steady: bool, amplification: float | None) -> Totals:
    """Every host has the same drives, so the busiest one decides."""

    def most(name: str) -> Any:
        return None if hosts[0][name] is None else max(host[name] for host in hosts)

    fills = ratio(most("store_bytes"), setup.device.capacity) if steady else None
    utilisation = most("drive_utilisation")
    return wear(most("written_bytes_per_day"), setup.device, setup.drives, amplification) | {
        "drive_utilisation": utilisation,
        "drive_headroom": None if utilisation is None else 1 - utilisation,
        "drives_for_speed": most("drives_for_speed"),
        "drives_for_capacity": None if fills is None else whole_drives(fills),
    }


def _memory(
    rank_traces: RankTraces, setup: Setup, ranks: list[Totals], hosts: list[Totals]
) -> Totals:
    trace = rank_traces.trace
    job: Counter[str] = Counter()
    for rank in ranks:
        job.update(rank["memory"]["hbm"] | rank["memory"]["dram"])
    # RocksDB's own memory does not grow with the cache, and would swamp a small trace.
    holding_rows = job.total() - job["memtables_bytes"] - job["index_and_filter_bytes"]
    widths = np.array(setup.table_row_bytes, object)
    distinct = np.array([table.distinct_rows for table in trace.tables], object)
    heights = np.array([table.height for table in trace.tables], object)
    cached = np.array([tier.cached for tier in setup.cache.tiers])
    return {
        "hbm_bytes": max(rank["hbm_bytes"] for rank in ranks),
        "dram_bytes": max(host["dram_bytes"] for host in hosts),
        "memory_share": holding_rows / (distinct @ widths),
        "full_memory_share": holding_rows / (heights @ widths) if trace.declared_rows else None,
        "padding_share": complement(
            (distinct * widths)[cached].sum(), distinct[cached].sum() * setup.shape.row_bytes
        ),
    }
