"""Puts a run's counters and the models together: cache by cache, rank by rank, host by host."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sim.config.cache import Cache
from sim.config.stacks.stack import Components, Io, Peaks, Stack, scheme_bytes
from sim.layout.layout import Layout
from sim.model.drive import CALIBRATED_SPREAD
from sim.model.hosts import drive_totals, host_wear, with_drives
from sim.model.job import JobRecords
from sim.model.steady import MIN_STEADY_STEPS, Periods, Settling, periods_of, steady_step
from sim.model.sums import speed, sum_up
from sim.model.timing import Timer
from sim.results.summary import (
    CacheTotals,
    Figures,
    HostTotals,
    Range,
    RankTotals,
    Summary,
    TableTotals,
    Traffic,
)
from sim.steps import RecordRange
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


def summarise(layout: Layout, job: JobRecords, amplification: float | None = None) -> Summary:
    """`amplification` is RocksDB's, if it was measured."""
    stack, hardware, workload = layout.stack, layout.hardware, layout.stack.workload
    periods = periods_of(job, layout.caches, bool(workload.job_steps))
    scored, steady, step_ms = periods.scored, periods.steady, workload.step_time_ms
    timed = Timer(layout, job).timed(scored, periods.worn or steady)
    each_cache = zip(layout.caches, layout.ios, job.counts, periods.caches, strict=True)
    caches = [
        _cache(stack, cache, io, counts.records, settling, scored)
        for cache, io, counts, settling in each_cache
    ]
    ranks = _ranks(layout, caches, job.resident, periods, timed.prefetch_ms)
    hosts = _hosts(ranks, hardware.ranks_per_host)

    totals = sum_up(timed.records, scored) | _speed(job, timed.stall_ms, step_ms)
    misses = timed.records["unique_misses"]
    filling = steady.steps < MIN_STEADY_STEPS or (
        scored.mean(misses) > _MOST_EXCESS * steady.mean(misses)
    )
    loads = timed.loads
    if not stack.scheme.depth:
        # Without lookahead reads always stall, while writes still hide behind the step.
        loads["writes"] = max(loads["writes"] - scored.steps * step_ms, 0)
    totals |= {
        "memtable_hits": totals.get("memtable_hits"),
        "steady_from_step": steady_step(periods.caches),
        "steady_steps": steady.steps,
        "too_short": bool(caches and filling and not workload.job_steps),
        "closing_flush_rows": sum(each.dirty_at_end for each in job.counts),
        "limited_by": max(loads, key=loads.__getitem__) if any(loads.values()) else None,
        "state_transfer_ms": timed.state_ms,
        "imbalance": ratio(max(r.rows_read for r in ranks) * len(ranks), totals["rows_read"]),
        "hbm_bytes": max(rank.hbm_bytes for rank in ranks),
        "scheme_bytes": max(scheme_bytes(*rank.memory.values()) for rank in ranks),
        "dram_bytes": max(host.dram_bytes for host in hosts),
        **_memory_shares(layout.holders, ranks),
    }
    if stack.has_drive:
        worn = periods.worn if step_ms else None
        per_day, wear = host_wear(layout, job, worn, step_ms, amplification)
        hosts = with_drives(hosts, per_day, hardware.drives, timed, scored, worn, step_ms)
        totals |= wear | drive_totals(hosts, hardware.device.capacity, timed, scored, worn, step_ms)
    ranges = {}
    if timed.cautious_stall_ms is not None:
        cautious = _speed(job, timed.cautious_stall_ms, step_ms)
        for name in ("stall_ms", "offload_efficiency"):
            ranges[name] = Range(*sorted([totals[name], cautious[name]]))
    if hardware.device.calibrated and hardware.device.row_bytes and stack.has_drive:
        ms = totals["prefetch_duration_ms"]
        ranges["prefetch_duration_ms"] = Range(ms / CALIBRATED_SPREAD, ms * CALIBRATED_SPREAD)
    # A forecast's warm-up may outlast the recorded steps, which then all count.
    start = job.step_index.position_of(layout.scored_from)
    return Summary(
        step_table=job.step_index.table(timed.records, timed.stall_ms, start),
        totals=Figures(complete(totals, "run", "device")),
        ranges=ranges,
        memory={
            "hbm": max(ranks, key=lambda rank: rank.hbm_bytes).memory["hbm"],
            "dram": max(ranks, key=lambda rank: rank.dram_bytes).memory["dram"],
        },
        caches=caches,
        ranks=ranks,
        hosts=hosts,
    )


def ranged_totals(layout: Layout, job: JobRecords, cautious: bool) -> Totals:
    """Only those of `RANGED`, for one end of a range. `cautious` is of what hides a prefetch."""
    workload = layout.stack.workload
    periods = periods_of(job, layout.caches, bool(workload.job_steps))
    step_ms = workload.step_time_ms
    totals = _sums([*(each.records for each in job.counts), *job.resident], periods.scored)
    totals |= _speed(job, Timer(layout, job).stall_ms(cautious), step_ms)
    totals["hit_rate"] = complement(totals["unique_misses"], totals["unique_indices"])
    totals["written_bytes_per_day"] = totals["ssd_life_days"] = None
    if layout.stack.has_drive and periods.worn and step_ms:
        per_day, wear = host_wear(layout, job, periods.worn, step_ms)
        totals |= wear | {"written_bytes_per_day": sum(each or 0.0 for each in per_day)}
    return totals


def cautious_efficiency(layout: Layout, job: JobRecords) -> float:
    stall_ms = Timer(layout, job).stall_ms(cautious=True)
    return float(_speed(job, stall_ms, layout.stack.workload.step_time_ms)["offload_efficiency"])


def table_totals(trace: Trace, job: JobRecords) -> list[TableTotals]:
    traffic = np.zeros((2, len(trace.tables)), np.int64)
    for each in job.counts:
        traffic += (each.table_misses, each.table_writes)
    return list(map(TableTotals, (table.name for table in trace.tables), *traffic.tolist()))


def _speed(job: JobRecords, stall_ms: Array, step_ms: float) -> Totals:
    in_time = job.step_index.positions_from(job.step_index.position_of(job.scored_from))
    return speed(stall_ms, step_ms, in_time) | {"stall_ms": float(in_time.sum(stall_ms))}


def _sums(records: Sequence[Array], scored: RecordRange) -> Totals:
    return {name: round(sum(scored.sum(own[name]).item() for own in records)) for name in _COUNTERS}


def _cache(
    stack: Stack, cache: Cache, io: Io, records: Array, settling: Settling, scored: RecordRange
) -> CacheTotals:
    # Memory must hold the warm-up too, so its peaks are over all steps.
    most = (int(records[n].max()) for n in ("pad_rows", "requested_indices", "unique_indices"))
    peaks = Peaks(*most)._replace(steps=round(scored.steps) + stack.workload.warmup)
    memory, sums = stack.all_memory(cache, peaks), _sums([records], scored)
    return CacheTotals(
        rank=cache.rank,
        tables=cache.table_names(),
        dim=cache.shape.dim,
        dtype=cache.shape.dtype,
        pooling=cache.shape.pooling,
        row_bytes=cache.row_bytes,
        declared_rows=cache.height if cache.heights_declared else None,
        distinct_rows=cache.used_rows,
        cache_rows=cache.cache_rows,
        l2_rows=cache.l2_rows,
        pinned_rows=int(records["pinned_rows"].max()),
        resident_rows=int(records["resident_rows"].max()),
        steady_from_step=settling.steady_from_step,
        holds_all_rows=settling.holds_all_rows,
        store_bytes=stack.space_on_drive(cache, io),
        reads_in_flight=io.reads_in_flight,
        write_amplification=io.write_amplification if stack.has_drive else None,
        **_with_rates(sums, memory),
    )


def _with_rates(sums: Totals, memory: Mapping[str, Components]) -> Totals:
    return sums | {
        "hit_rate": complement(sums["unique_misses"], sums["unique_indices"]),
        "hbm_bytes": sum(memory["hbm"].values()),
        "dram_bytes": sum(memory["dram"].values()),
        "memory": memory,
    }


def _ranks(
    layout: Layout,
    caches: list[CacheTotals],
    resident: Sequence[Array],
    periods: Periods,
    prefetch_ms: Array,
) -> list[RankTotals]:
    held: list[list[int]] = [[] for _ in range(layout.hardware.ranks)]
    for number, cache in enumerate(caches):
        held[cache.rank].append(number)
    in_hbm = {pair[0].rank: pair for pair in zip(layout.resident, resident, strict=True)}
    kinds = layout.stack.memory(layout.widest, Peaks(0, 0))
    ranks = []
    for rank, numbers in enumerate(held):
        own = [caches[number] for number in numbers]
        sums = _added(own, (*_COUNTERS, *_PEAKS))
        memory = {kind: dict.fromkeys(parts, 0) for kind, parts in kinds.items()}
        for cache in own:
            for kind, parts in cache.memory.items():
                _add(memory[kind], parts)
        _add(memory["hbm"], {"hbm_tables_bytes": 0})
        if rank in in_hbm:
            tables, records = in_hbm[rank]
            _add(sums, _sums([records], periods.scored))
            _add(memory["hbm"], layout.stack.resident_memory(tables))
        ranks.append(
            RankTotals(
                rank=rank,
                host=layout.hardware.host_of(rank),
                prefetch_duration_ms=float(prefetch_ms[rank]),
                steady_from_step=steady_step(periods.caches[number] for number in numbers),
                **_with_rates(sums, memory),
            )
        )
    return ranks


def _hosts(ranks: list[RankTotals], per_host: int) -> list[HostTotals]:
    return [
        HostTotals(host=host, **_added(ranks[first : first + per_host], (*_COUNTERS, "dram_bytes")))
        for host, first in enumerate(range(0, len(ranks), per_host))
    ]


def _added(parts: Sequence[Traffic], names: Iterable[str]) -> dict[str, Any]:
    """With the size of their stores, if each one's is known."""
    stores = [part.store_bytes for part in parts]
    sums = {name: sum(getattr(part, name) for part in parts) for name in names}
    return sums | {"store_bytes": None if None in stores else sum(filter(None, stores))}


def _add(sums: dict[str, int], amounts: Mapping[str, int]) -> None:
    for name, amount in amounts.items():
        sums[name] = sums.get(name, 0) + amount


def _memory_shares(holders: Sequence[Cache], ranks: list[RankTotals]) -> Totals:
    job: Counter[str] = Counter()
    for rank in ranks:
        job.update(rank.memory["hbm"])
        job.update(rank.memory["dram"])
    holding_rows = job.total() - sum(job[name] for name in _OF_THE_STORE)
    in_trace = in_tables = cached = padded = 0
    for cache in holders:
        for part in cache.parts:
            in_trace += part.used * part.row_bytes
            in_tables += part.span.height * part.row_bytes
            if part.tier.cached:
                cached += part.used * part.row_bytes
                padded += part.used * cache.row_bytes
    return {
        "memory_share": holding_rows / in_trace,
        "full_memory_share": holding_rows / in_tables if holders[0].heights_declared else None,
        "padding_share": complement(cached, padded),
    }
