"""Puts a run's counters and the models together: cache by cache, rank by rank, host by host."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sim.config.cache import Cache
from sim.config.setup import Setup
from sim.config.stacks.stack import Components, Peaks
from sim.counting.driver import Counts, count_resident
from sim.model.sums import demand, speed, steady_from, sum_up
from sim.model.timing import Timed, time_steps
from sim.model.wear import wear, whole_drives
from sim.support.ratios import complement, ratio
from sim.support.units import MS_PER_DAY
from sim.totals import Totals, complete
from sim.traces.trace import Trace
from ssdcache.arrays import Array

_COUNTERS = ("requested_indices", "unique_indices", "unique_misses", "rows_read", "rows_written")
_PEAKS = ("distinct_rows", "pinned_rows", "resident_rows")
# RocksDB's own memory does not grow with the cache, and would swamp a small trace.
_OF_THE_STORE = ("memtables_bytes", "index_and_filter_bytes")


class Summary(NamedTuple):
    steps: Array
    totals: Totals
    details: dict[str, Any]


def summarise(
    trace: Trace, setup: Setup, counts: Sequence[Counts], amplification: float | None = None
) -> Summary:
    """`counts` has an entry for each cache. `amplification` is RocksDB's, if it was measured."""
    first = setup.run.warm_start
    scored = setup.scored_from(trace) - first
    caches = [_cache(setup, *pair, scored) for pair in zip(setup.caches, counts, strict=True)]
    resident = [count_resident(tables.trace, first) for tables in setup.resident]
    steady_step = _steady_step(caches)
    steady = max((steady_step or trace.steps) - first, scored)
    timed = time_steps(setup, counts, resident, scored, steady)

    steps, steady_steps = timed.steps[scored:], timed.steps[steady:]
    totals = sum_up(steps) | speed(steps["stall_ms"], setup.step_time_ms)
    totals |= {"steady_from_step": steady_step, "steady_steps": len(steady_steps)}
    totals["closing_flush_rows"] = sum(each.dirty_at_end for each in counts)
    ranks = _ranks(setup, caches, resident, scored, timed)
    hosts = _hosts(setup, ranks)
    if setup.stack.has_drive:
        totals |= demand(steps, timed.drive_reads[scored:], steady_steps, setup.step_time_ms)
        settled = slice(steady, None) if "written_bytes_per_day" in totals else None
        totals |= _drives(setup, counts, hosts, timed, len(steps), settled, amplification)
    totals |= _memory(trace, setup, ranks, hosts)
    loads = timed.loads
    if not setup.prefetch.depth:
        # Without lookahead reads always stall, while writes still hide behind the step.
        loads["writes"] = max(loads["writes"] - len(steps) * setup.step_time_ms, 0)
    totals["limited_by"] = max(loads, key=loads.__getitem__) if any(loads.values()) else None
    busiest = max(rank["rows_read"] for rank in ranks)
    totals["imbalance"] = ratio(busiest * len(ranks), totals["rows_read"])

    fullest = max(ranks, key=lambda rank: rank["hbm_bytes"])
    details: dict[str, Any] = {"memory": fullest["memory"], "caches": caches}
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
    return Summary(steps, complete(totals, "run", "device"), details)


def _cache(setup: Setup, cache: Cache, counts: Counts, scored: int) -> Totals:
    records, io, has_drive = counts.records, setup.io(cache), setup.stack.has_drive
    # Memory must hold the warm-up too, so its peaks are over all steps.
    peaks = Peaks(int(records["pad_rows"].max()), int(records["requested_indices"].max()))
    memory = setup.stack.memory(cache, setup, peaks)
    sums = _sums(records[scored:])
    on_drive = sum(
        part.rows * (io.space if part.tier.compacted else 1)
        for part in cache.parts
        if part.tier.on_drive
    )
    declared = cache.trace.declared_rows is not None
    return {
        "rank": cache.rank,
        "tables": cache.table_names(),
        "dim": cache.shape.dim,
        "dtype": cache.shape.dtype,
        "pooling": cache.shape.pooling,
        "row_bytes": cache.row_bytes,
        "declared_rows": cache.height if declared else None,
        "distinct_rows": cache.trace.distinct_rows,
        "cache_rows": cache.cache_rows,
        "l2_rows": cache.l2_rows,
        **sums,
        "hit_rate": complement(sums["unique_misses"], sums["unique_indices"]),
        "pinned_rows": int(records["pinned_rows"].max()),
        "resident_rows": int(records["resident_rows"].max()),
        "steady_from_step": steady_from(records, cache, setup.run.warm_start),
        "hbm_bytes": sum(memory["hbm"].values()),
        "dram_bytes": sum(memory["dram"].values()),
        "store_bytes": round(on_drive * cache.row_bytes) if declared and has_drive else None,
        "reads_in_flight": io.reads_in_flight,
        "write_amplification": io.write_amplification if has_drive else None,
        "memory": memory,
    }


def _sums(records: Array) -> Totals:
    return {name: int(records[name].sum()) for name in _COUNTERS}


def _steady_step(caches: Iterable[Totals]) -> int | None:
    """Caches that can hold their tables whole may never turn over, and are not waited for."""
    starts = [
        cache["steady_from_step"]
        for cache in caches
        if cache["steady_from_step"] or not (cache["distinct_rows"] == 0 or holds_all(cache))
    ]
    return None if None in starts or not starts else max(starts)


def holds_all(cache: Totals) -> bool:
    return cache["declared_rows"] is not None and cache["cache_rows"] >= cache["declared_rows"]


def _ranks(
    setup: Setup, caches: list[Totals], resident: list[Array], scored: int, timed: Timed
) -> list[Totals]:
    held: list[list[Totals]] = [[] for _ in range(setup.ranks)]
    for cache in caches:
        held[cache["rank"]].append(cache)
    tables_of = {
        tables.rank: (tables, r) for tables, r in zip(setup.resident, resident, strict=True)
    }
    ranks = []
    for number, own in enumerate(held):
        rank: Totals = {name: sum(c[name] for c in own) for name in (*_COUNTERS, *_PEAKS)}
        memory: dict[str, Components] = {"hbm": {}, "dram": {}}
        for cache in own:
            for kind, parts in cache["memory"].items():
                _add(memory.setdefault(kind, {}), parts)
        _add(memory["hbm"], {"hbm_tables_bytes": 0})
        if number in tables_of:
            tables, records = tables_of[number]
            _add(rank, _sums(records[scored:]))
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


def _drives(
    setup: Setup,
    counts: Sequence[Counts],
    hosts: list[Totals],
    timed: Timed,
    scored_steps: int,
    steady: slice | None,
    measured_amplification: float | None,
) -> Totals:
    """Fills in each host's figures. All have the same drives, so the busiest one decides."""
    step_ms = setup.step_time_ms
    row_bytes: defaultdict[int, float] = defaultdict(float)
    drive_bytes: defaultdict[int, float] = defaultdict(float)
    for cache, each in zip(setup.caches, counts, strict=True) if steady else ():
        written = float(each.records["rows_written"][steady].mean()) * cache.row_bytes
        row_bytes[cache.rank // setup.ranks_per_host] += written
        drive_bytes[cache.rank // setup.ranks_per_host] += (
            written * setup.io(cache).write_amplification
        )
    for number, host in enumerate(hosts):
        host["drive_utilisation"] = ratio(
            float(timed.drive_busy_ms[number]) / scored_steps, step_ms
        )
        if steady:
            host["written_bytes_per_day"] = row_bytes[number] * MS_PER_DAY / step_ms
            queued_ms = float(timed.drive_queue_ms[number]) / len(timed.steps[steady])
            host["drives_for_speed"] = whole_drives(queued_ms * setup.drives / step_ms)

    def most(name: str) -> Any:
        return max((host[name] for host in hosts if host[name] is not None), default=None)

    worn = max(range(len(hosts)), key=drive_bytes.__getitem__)
    largest = max(setup.caches, key=setup.store_bytes, default=setup.widest)
    amplification = (
        ratio(drive_bytes[worn], row_bytes[worn]) or setup.io(largest).write_amplification
    )
    fills = ratio(most("store_bytes"), setup.device.capacity) if steady else None
    utilisation = most("drive_utilisation")
    return wear(
        hosts[worn]["written_bytes_per_day"], setup, round(amplification, 9), measured_amplification
    ) | {
        "drive_utilisation": utilisation,
        "drive_headroom": None if utilisation is None else 1 - utilisation,
        "drives_for_speed": most("drives_for_speed"),
        "drives_for_capacity": None if fills is None else whole_drives(fills),
    }


def _memory(trace: Trace, setup: Setup, ranks: list[Totals], hosts: list[Totals]) -> Totals:
    job: Counter[str] = Counter()
    for rank in ranks:
        job.update(rank["memory"]["hbm"])
        job.update(rank["memory"]["dram"])
    holding_rows = job.total() - sum(job[name] for name in _OF_THE_STORE)
    in_trace = in_tables = cached = padded = 0
    for cache in (*setup.caches, *setup.resident):
        for part in cache.parts:
            distinct = cache.trace.tables[part.span.table].distinct_rows
            in_trace += distinct * part.row_bytes
            in_tables += part.span.height * part.row_bytes
            cached += distinct * part.row_bytes * part.tier.cached
            padded += distinct * cache.row_bytes * part.tier.cached
    return {
        "hbm_bytes": max(rank["hbm_bytes"] for rank in ranks),
        "dram_bytes": max(host["dram_bytes"] for host in hosts),
        "memory_share": holding_rows / in_trace,
        "full_memory_share": holding_rows / in_tables if trace.declared_rows else None,
        "padding_share": complement(cached, padded),
    }
