"""Puts a run's counters and the device model together, rank by rank and host by host."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sim.config.setup import Setup
from sim.config.sharding import RankTraces
from sim.counting.driver import Counts
from sim.model import memory
from sim.model.drive import Columns, Prediction, drive_reads, predict
from sim.model.totals import (
    MIN_STEADY_STEPS,
    Totals,
    demand,
    speed,
    steady_from,
    step_table,
    sum_up,
)
from sim.model.wear import COMPACTION_ROOM, MS_PER_DAY, wear, whole_drives
from sim.support.ratios import complement, ratio
from ssdcache.arrays import Array
from ssdcache.stats.metrics import COUNTERS, byte_metrics

_RANK_COUNTERS = (
    "requested_indices",
    "unique_indices",
    "unique_misses",
    "rows_read",
    "rows_written",
)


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
    prediction = predict(records, setup)

    columns: Columns = {name: sum(r[name] for r in records) for name in COUNTERS.names or ()}  # type: ignore[misc]
    columns |= byte_metrics(columns, cache.cache_rows * cache.ranks, setup.shape.row_bytes)
    columns |= {name: times.max(axis=0) for name, times in prediction.times.items()}
    steps = step_table(columns | {"stall_ms": prediction.stall_ms}, cache.warm_start, scored_from)
    totals = sum_up(steps) | speed(steps["stall_ms"], setup.step_time_ms)
    totals["closing_flush_rows"] = sum(rank.dirty_at_end for rank in counts)

    ranks = [
        _rank(rank_traces, setup, number, rank, scored, prediction)
        for number, rank in enumerate(records)
    ]
    starts = [rank["steady_from_step"] for rank in ranks if rank["distinct_rows"]]
    steady_step = None if None in starts or not starts else max(starts)
    totals |= demand(steps, drive_reads(steps, setup), steady_step, setup)
    steady = None
    if totals["steady_steps"] >= MIN_STEADY_STEPS and setup.step_time_ms:
        steady = slice(max(steady_step or 0, scored_from) - cache.warm_start, None)
    hosts = [
        _host(setup, number, ranks, records, prediction, scored, steady)
        for number in range(len(prediction.drive_busy_ms))
    ]
    totals |= _drives(setup, hosts, steady is not None, amplification)
    totals |= _memory(rank_traces, setup, ranks, hosts)
    loads = {
        name: float(times[:, scored].max(axis=0).sum()) for name, times in prediction.limits.items()
    }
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
    return Summary(steps, totals, details, ranks, hosts)


def _rank(
    rank_traces: RankTraces,
    setup: Setup,
    number: int,
    records: Array,
    scored: slice,
    prediction: Prediction,
) -> Totals:
    whole, cached = rank_traces.get(setup.cache, number)
    sums: Totals = {name: int(records[name][scored].sum()) for name in _RANK_COUNTERS}
    # Memory must hold the warm-up too, so its peaks are over all steps.
    hbm = memory.hbm(whole, setup, int(records["pad_rows"].max()))
    dram = memory.dram(whole, setup)
    on_drive = memory.stored_rows(whole, setup, "ssd") * COMPACTION_ROOM
    on_drive += memory.stored_rows(whole, setup, "readonly")
    return sums | {
        "rank": number,
        "host": number // setup.ranks_per_host,
        "distinct_rows": cached.distinct_rows,
        "hit_rate": complement(sums["unique_misses"], sums["unique_indices"]),
        "prefetch_duration_ms": float(
            prediction.times["prefetch_duration_ms"][number, scored].sum()
        ),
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
    prediction: Prediction,
    scored: slice,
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
            float(prediction.drive_busy_ms[number, scored].mean()), setup.step_time_ms
        ),
        "written_bytes_per_day": None,
        "drives_for_speed": None,
    }
    if steady:
        rows = sum(float(records[rank["rank"]]["rows_written"][steady].mean()) for rank in own)
        sums["written_bytes_per_day"] = (
            rows * setup.shape.row_bytes * MS_PER_DAY / setup.step_time_ms
        )
        queued_ms = float(prediction.drive_queue_ms[number, steady].mean())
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
    cached = np.array(setup.cache.tiers) != "hbm"
    return {
        "hbm_bytes": max(rank["hbm_bytes"] for rank in ranks),
        "dram_bytes": max(host["dram_bytes"] for host in hosts),
        "memory_share": holding_rows / (distinct @ widths),
        "full_memory_share": holding_rows / (heights @ widths) if trace.declared_rows else None,
        "padding_share": complement(
            (distinct * widths)[cached].sum(), distinct[cached].sum() * setup.shape.row_bytes
        ),
    }
