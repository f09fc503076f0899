"""Simulation: the planner alone, many steps to a call, with no rows and no IO."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sim.counting.task import Task
from sim.counting.warm_start import WarmStart
from sim.support.scratch import pieces, scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.planner.dram import plan_dram
from ssdcache.planner.kernels import PlannerState, end_step, plan_extras, plan_step
from ssdcache.planner.l2 import L2, L2Plan, plan_l2
from ssdcache.planner.ledger import DIRTY, IN_DRAM, L2_DIRTY, Ledger
from ssdcache.planner.plan import Plan
from ssdcache.stats.metrics import COUNTERS

# About this many rows are planned between looks at whether to stop.
_ROWS_PER_CALL = 2**21


class Counts(NamedTuple):
    records: Array  # by step, from the first that was not skipped
    memtable_hits: Array  # likewise; empty unless the stack models them
    table_misses: Array  # over the scored steps; empty unless asked for
    table_writes: Array
    dirty_at_end: int
    unknown_keys: int


class _Memtable(NamedTuple):
    """It holds the rows that were written since the last flush, and is flushed when it is full."""

    capacity: int
    written: Array  # in all
    flush_of: Array  # by row: the one that its last write went into, from 1
    hits: Array  # by step


def _new_memtable(rows: int, steps: int, capacity: int) -> _Memtable:
    flush_of, hits = (
        np.zeros(rows * bool(capacity), np.uint32),
        scratch_zeros(steps * bool(capacity), np.int64),
    )
    return _Memtable(capacity, np.zeros(1, np.int64), flush_of, hits)


class _LowerTiers(NamedTuple):
    """What lies behind L1, and where each table's share of the traffic is added up."""

    has_dram: bool
    l2: L2
    l2_plan: L2Plan
    memtable: _Memtable
    row_tables: Array
    table_misses: Array
    table_writes: Array


def count(trace: Trace, task: Task, check: Callable[[], None]) -> Counts:
    """`check` is called often, and raises to abandon the run."""
    first = task.warm_start
    start, predictor = WarmStart(trace, task), task.prefetch.predictor(trace)
    planner, steps = start.planner, trace.steps - first
    depth, largest = min(task.prefetch.depth, steps), trace.most_pinned(0)
    planner.reserve(max(largest, len(start.warm_rows)), depth + 1)
    table_counts = np.zeros((2, len(trace.tables) * task.by_table), np.int64)

    memtable = _new_memtable(len(trace.keys), steps, task.memtable_rows)

    def lower() -> _LowerTiers:
        tiers = bool(task.in_dram), planner.l2, planner.l2_plan, memtable
        return _LowerTiers(*tiers, trace.row_tables, *table_counts)

    if first:
        unscored = np.zeros(1, COUNTERS)
        warm = start.warm_rows, np.ones_like(start.warm_rows), np.array([0, len(start.warm_rows)])
        _run_steps(planner.state, lower(), *warm, 0, 2, 0, False, 1, unscored)
        start.warmed()
    records = scratch_zeros(steps, COUNTERS)
    arrays, scored = (trace.rows, trace.counts, trace.starts[first:]), task.scored_from - first
    stride, ticks = 1 if predictor else max(_ROWS_PER_CALL // (largest + 16), 1), steps + depth + 1
    for tick in range(0, ticks, stride):
        check()
        stop = min(tick + stride, ticks)
        _run_steps(planner.state, lower(), *arrays, tick, stop, depth, True, scored, records)
        if predictor and tick < steps:
            extras, limit = predictor.extras(first + tick)
            planner.reserve(min(len(extras), limit), 1)
            state = planner.state
            plan_extras(state, extras, limit, records[tick])
            _plan_lower_tiers(state.ledger, state.plan, lower(), tick, scored, records[tick])
    dirty_at_end = _count_dirty(planner.states)
    unknown_keys = predictor.unknown_keys if predictor else 0
    return Counts(
        records, memtable.hits, table_counts[0], table_counts[1], dirty_at_end, unknown_keys
    )


def count_resident(trace: Trace, first: int) -> Array:
    """The records of tables that lie wholly in HBM, whose rows all count as hits."""
    records = scratch_zeros(trace.steps - first, COUNTERS)
    records["requested_indices"] = trace.step_lookups()[first:]
    for part in pieces(0, len(records)):
        rows = trace.step_rows(slice(first + part.start, first + part.stop))
        records["resident_hits"][part] = records["unique_indices"][part] = rows
    return records


@kernel
def _run_steps(
    state: PlannerState,
    lower: _LowerTiers,
    rows: Array,
    counts: Array,
    starts: Array,
    first_tick: int,
    stop_tick: int,
    depth: int,
    dirty: bool,
    scored: int,
    records: Array,
) -> None:
    """At tick t, step t - depth - 1 ends and step t is prefetched."""
    ledger, plan = state.ledger, state.plan
    for tick in range(first_tick, stop_tick):
        if tick > depth:
            step = tick - depth - 1
            record = records[step]
            end_step(
                ledger, plan, state.unpin_counts, rows[starts[step] : starts[step + 1]], record
            )
            _plan_lower_tiers(ledger, plan, lower, step, scored, record)
        if tick < len(records):
            start, stop = starts[tick], starts[tick + 1]
            plan_step(state, rows[start:stop], counts[start:stop], dirty, records[tick])
            if len(lower.table_misses) and tick >= scored:
                for position in plan.misses.listed():
                    lower.table_misses[lower.row_tables[rows[start + position]]] += 1
            _plan_lower_tiers(ledger, plan, lower, tick, scored, records[tick])


@kernel
def _plan_lower_tiers(
    ledger: Ledger, plan: Plan, lower: _LowerTiers, step: int, scored: int, record: Any
) -> None:
    if lower.has_dram:
        plan_dram(ledger, plan, record)
    writes = plan.writes
    if lower.l2.capacity:
        plan_l2(lower.l2, ledger, plan, lower.l2_plan, record)
        writes = lower.l2_plan.writes
    if lower.memtable.capacity:
        memtable = lower.memtable
        filling = memtable.written[0] // memtable.capacity + 1
        for row in plan.reads.listed():
            memtable.hits[step] += memtable.flush_of[row] == filling
        for row in writes.listed():
            memtable.flush_of[row] = memtable.written[0] // memtable.capacity + 1
            memtable.written[0] += 1
    if len(lower.table_writes) and step >= scored:
        for row in writes.listed():
            lower.table_writes[lower.row_tables[row]] += 1


@kernel
def _count_dirty(states: Array) -> int:
    """The rows that a closing flush would write."""
    dirty = 0
    for row in range(len(states)):
        dirty += (states[row] & (DIRTY | L2_DIRTY) != 0) & (states[row] & IN_DRAM == 0)
    return dirty
