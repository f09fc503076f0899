"""Puts a run's counters and the models together: cache by cache, rank by rank, host by host."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sim.config.cache import Cache
from sim.config.setup import Setup
from sim.config.stacks.stack import Components, Peaks
from sim.counting.driver import Counts
from sim.model.hosts import drive_totals
from sim.model.job import JobRecords
from sim.model.step_index import RecordRange, StepIndex
from sim.model.sums import MIN_STEADY_STEPS, holds_all_rows, speed, steady_from, sum_up
from sim.model.timing import Timed, time_steps, unfolded
from sim.support.ratios import complement, ratio
from sim.totals import Totals, complete
from sim.traces.trace import Trace
from ssdcache.arrays import Array

_COUNTERS = ("requested_indices", "unique_indices", "unique_misses", "rows_read", "rows_written")
_PEAKS = ("distinct_rows", "pinned_rows", "resident_rows")
# Of all steps' misses over the steady ones', in a trace that is long enough.
_MOST_EXCESS = 1.2
# RocksDB's own memory does not grow with the cache, and would swamp a small trace.
_OF_THE_STORE = ("memtables_bytes", "index_and_filter_bytes")


class Summary(NamedTuple):
    steps: Array | Callable[[], Array]
    totals: Totals
    details: dict[str, Any]


def summarise(
    trace: Trace, setup: Setup, job: JobRecords, amplification: float | None = None
) -> Summary:
    """`amplification` is RocksDB's, if it was measured."""
    counts, course, step_ms = job.counts, job.course, setup.step_time_ms
    start = course.position_of(job.scored_from)
    scored = job.records_from(start)
    caches = [
        _cache(setup, *pair, course, scored) for pair in zip(setup.caches, counts, strict=True)
    ]
    steady_step = _steady_step(caches)
    steady = job.records_from(
        max(course.position_of(steady_step) if steady_step else course.length, start)
    )
    is_steady = steady.steps >= MIN_STEADY_STEPS
    # Wear is that of the steady state or, in a job that ends before one, that of the whole job.
    worn = steady if is_steady else scored if setup.job_steps else None
    timed = time_steps(setup, job, scored, worn or steady)

    in_time, misses = course.positions_from(start), timed.steps["unique_misses"]
    totals = sum_up(timed.steps, scored) | speed(timed.stall_ms, step_ms, in_time)
    totals["stall_ms"] = float(in_time.sum(timed.stall_ms))
    totals |= {"steady_from_step": steady_step, "steady_steps": steady.steps}
    filling = not is_steady or scored.mean(misses) > _MOST_EXCESS * steady.mean(misses)
    totals["too_short"] = bool(caches and filling and not setup.job_steps)
    totals["closing_flush_rows"] = sum(each.dirty_at_end for each in counts)
    ranks = _ranks(setup, caches, job, scored, timed)
    hosts = _hosts(setup, ranks)
    if setup.stack.has_drive:
        totals |= drive_totals(
            setup, job, hosts, timed, scored, worn if step_ms else None, amplification
        )
    totals |= _memory(trace, setup, ranks, hosts)
    loads = timed.loads
    if not setup.prefetch.depth:
        # Without lookahead reads always stall, while writes still hide behind the step.
        loads["writes"] = max(loads["writes"] - scored.steps * step_ms, 0)
    totals["limited_by"] = max(loads, key=loads.__getitem__) if any(loads.values()) else None
    busiest = max(rank["rows_read"] for rank in ranks)
    totals["imbalance"] = ratio(busiest * len(ranks), totals["rows_read"])

    memory = max(ranks, key=lambda rank: rank["hbm_bytes"])["memory"]
    memory = memory | {"dram": max(ranks, key=lambda rank: rank["dram_bytes"])["memory"]["dram"]}
    details: dict[str, Any] = {"memory": memory, "caches": caches}
    if setup.ranks > 1:
        details |= {"ranks": ranks, "hosts": hosts}
    if setup.run.details:
        traffic = np.zeros((2, len(trace.tables)), np.int64)
        for each in counts:
            traffic += (each.table_misses, each.table_writes)
        details["tables"] = [
            {"name": table.name, "unique_misses": missed, "rows_written": written}
            for table, missed, written in zip(trace.tables, *traffic.tolist(), strict=True)
        ]
    steps: Array | Callable[[], Array] = timed.steps[start:]
    if counts and (folded := counts[0].folded):
        steps = partial(unfolded, timed.steps, timed.stall_ms, folded, course.first_step, start)
    return Summary(steps, complete(totals, "run", "device"), details)


def _cache(
    setup: Setup, cache: Cache, counts: Counts, course: StepIndex, scored: RecordRange
) -> Totals:
    records, io, has_drive = counts.records, setup.io(cache), setup.stack.has_drive
    # Memory must hold the warm-up too, so its peaks are over all steps.
    peaks = Peaks(int(records["pad_rows"].max()), int(records["requested_indices"].max()))
    memory = setup.stack.memory(cache, setup, peaks)
    sums = _sums(records, scored)
    declared = cache.trace.declared_rows is not None
    return {
        "rank": cache.rank,
        "tables": cache.table_names(),
        "dim": cache.shape.dim,
        "dtype": cache.shape.dtype,
        "pooling": cache.shape.pooling,
        "row_bytes": cache.row_bytes,
        "declared_rows": cache.height if declared else None,
        "distinct_rows": cache.used_rows,
        "cache_rows": cache.cache_rows,
        "l2_rows": cache.l2_rows,
        **sums,
        "hit_rate": complement(sums["unique_misses"], sums["unique_indices"]),
        "pinned_rows": int(records["pinned_rows"].max()),
        "resident_rows": int(records["resident_rows"].max()),
        "steady_from_step": steady_from(records, cache, course),
        "holds_all_rows": holds_all_rows(records, cache, course),
        "hbm_bytes": sum(memory["hbm"].values()),
        "dram_bytes": sum(memory["dram"].values()),
        "store_bytes": setup.space_on_drive(cache),
        "reads_in_flight": io.reads_in_flight,
        "write_amplification": io.write_amplification if has_drive else None,
        "memory": memory,
    }


def _sums(records: Array, scored: RecordRange) -> Totals:
    return {name: round(scored.sum(records[name]).item()) for name in _COUNTERS}


def _steady_step(caches: Iterable[Totals]) -> int | None:
    """Caches that can hold their tables whole may never turn over, and are not waited for."""
    starts = [
        cache["steady_from_step"]
        for cache in caches
        if cache["steady_from_step"] or not (cache["distinct_rows"] == 0 or cache["holds_all_rows"])
    ]
    return None if None in starts or not starts else max(starts)


def _ranks(
    setup: Setup, caches: list[Totals], job: JobRecords, scored: RecordRange, timed: Timed
) -> list[Totals]:
    held: list[list[Totals]] = [[] for _ in range(setup.ranks)]
    for cache in caches:
        held[cache["rank"]].append(cache)
    tables_of = {
        tables.rank: (tables, r) for tables, r in zip(setup.resident, job.resident, strict=True)
    }
    kinds = setup.stack.memory(setup.widest, setup, Peaks(0, 0))
    ranks = []
    for number, own in enumerate(held):
        rank: Totals = {name: sum(c[name] for c in own) for name in (*_COUNTERS, *_PEAKS)}
        memory: dict[str, Components] = {
            kind: dict.fromkeys(parts, 0) for kind, parts in kinds.items()
        }
        for cache in own:
            for kind, parts in cache["memory"].items():
                _add(memory[kind], parts)
        _add(memory["hbm"], {"hbm_tables_bytes": 0})
        if number in tables_of:
            tables, records = tables_of[number]
            _add(rank, _sums(records, scored))
            _add(memory["hbm"], setup.stack.resident_memory(tables, setup))
        stores = [cache["store_bytes"] for cache in own]
        rank |= {
            "rank": number,
            "host": number // setup.ranks_per_host,
            "hit_rate": complement(rank["unique_misses"], rank["unique_indices"]),
            "prefetch_duration_ms": float(timed.prefetch_ms[number]),
            "steady_from_step": _steady_step(own),
            "hbm_bytes": sum(memory["hbm"].values()),
            "dram_bytes": sum(memory["dram"].values()),
            "store_bytes": None if None in stores else sum(stores),
            "memory": memory,
        }
        ranks.append(rank)
    return ranks


def _add(sums: dict[str, int], amounts: dict[str, int]) -> None:
    for name, amount in amounts.items():
        sums[name] = sums.get(name, 0) + amount


def _hosts(setup: Setup, ranks: list[Totals]) -> list[Totals]:
    hosts: list[Totals] = []
    for first in range(0, len(ranks), setup.ranks_per_host):
        own = ranks[first : first + setup.ranks_per_host]
        host: Totals = {name: sum(r[name] for r in own) for name in (*_COUNTERS, "dram_bytes")}
        stores = [rank["store_bytes"] for rank in own]
        host |= {"host": len(hosts), "store_bytes": None if None in stores else sum(stores)}
        hosts.append(
            host | dict.fromkeys(["drive_utilisation", "written_bytes_per_day", "drives_for_speed"])
        )
    return hosts


def _memory(trace: Trace, setup: Setup, ranks: list[Totals], hosts: list[Totals]) -> Totals:
    job: Counter[str] = Counter()
    for rank in ranks:
        job.update(rank["memory"]["hbm"])
        job.update(rank["memory"]["dram"])
    holding_rows = job.total() - sum(job[name] for name in _OF_THE_STORE)
    in_trace = in_tables = cached = padded = 0
    for cache in (*setup.caches, *setup.resident):
        for part in cache.parts:
            in_trace += part.used * part.row_bytes
            in_tables += part.span.height * part.row_bytes
            cached += part.used * part.row_bytes * part.tier.cached
            padded += part.used * cache.row_bytes * part.tier.cached
    return {
        "hbm_bytes": max(rank["hbm_bytes"] for rank in ranks),
        "dram_bytes": max(host["dram_bytes"] for host in hosts),
        "memory_share": holding_rows / in_trace,
        "full_memory_share": holding_rows / in_tables if trace.declared_rows else None,
        "padding_share": complement(cached, padded),
    }
