"""Simulation: the planner alone, many steps to a call, with no rows and no IO."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sim.counting.folding import (
    RecordDeduplicator,
    drain,
    finished,
    new_deduplicator,
    worth_folding,
)
from sim.counting.task import Task
from sim.counting.warm_start import WarmStart
from sim.steps import StepIndex
from sim.support.scratch import Spool, pieces, scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.jit.hashing import power_of_two
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.registers import borrow, give_back
from ssdcache.planner.dram import plan_dram
from ssdcache.planner.kernels import PlannerState, end_step, plan_step
from ssdcache.planner.l2 import L2, L2Plan, plan_l2
from ssdcache.planner.ledger import DIRTY, IN_DRAM, L2_DIRTY, Ledger
from ssdcache.planner.plan import Plan
from ssdcache.stats.metrics import COUNTERS

# About this many rows are planned between looks at whether to stop.
_ROWS_PER_CALL = 2**21
_COST_OF_A_STEP = 128  # in rows; it also bounds the records that one call folds


class Counts(NamedTuple):
    records: Array
    step_index: StepIndex  # from the first step that was not skipped
    memtable_hits: Array  # by record; empty unless the stack models them
    table_misses: Array  # over the scored steps; empty unless asked for
    table_writes: Array
    dirty_at_end: int


class _Steps(NamedTuple):
    rows: Array
    counts: Array
    starts: Array
    depth: int
    dirty: bool
    scored: int


class _Memtable(NamedTuple):
    """It holds the rows that were written since the last flush, and is flushed when it is full."""

    capacity: int
    written: Array  # in all
    flush_of: Array  # by row: the one that its last write went into, from 1
    hits: Array  # by step


def _new_memtable(rows: int, steps: int, capacity: int) -> _Memtable:
    flush_of = np.zeros(rows * bool(capacity), np.uint32)
    hits = scratch_zeros(steps * bool(capacity), np.int64)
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


def count(
    trace: Trace,
    task: Task,
    check: Callable[[], None],
    pick: Callable[[int, int], tuple[Array, Array, Array]] | None = None,
) -> Counts:
    """`check` is called often, and raises to abandon the run.

    `pick` gives `rows`, `counts` and `starts` in place of the trace's, for a range of steps.
    """
    first, folds = task.warm_start, worth_folding(trace, task)
    start, predicts = WarmStart(trace, task), task.prefetch.kind.predicts
    planner, steps = start.planner, trace.steps - first
    depth, largest = min(task.prefetch.depth, steps), trace.most_pinned(0)
    planner.reserve(max(largest, len(start.warm_rows)), depth + 1)
    view = min(task.prefetch.view, steps) or None  # None spares compiling it
    if view:
        planner.reserve_view(min((view + 1) * largest, len(trace.rows)) + len(start.warm_rows))
    table_counts = np.zeros((2, len(trace.tables) * task.by_table), np.int64)

    memtable = _new_memtable(len(planner.keys), steps, task.memtable_rows)

    def lower() -> _LowerTiers | None:
        """None spares compiling them."""
        if not (task.in_dram or task.l2_rows or task.memtable_rows or task.by_table):
            return None
        tiers = bool(task.in_dram), planner.l2, planner.l2_plan, memtable
        return _LowerTiers(*tiers, start.row_tables, *table_counts)

    if start.warms:
        unscored, rows = np.zeros(1, COUNTERS), start.warm_rows
        warm = _Steps(rows, np.ones_like(rows), np.array([0, len(rows)]), 0, False, 1)
        _run_steps(planner.state, lower(), warm, view, 0, 2, unscored, None)
        start.warmed()
    scored = task.scored_from - first
    trace_steps = _Steps(trace.rows, trace.counts, trace.starts[first:], depth, True, scored)
    stride = 1 if predicts else max(_ROWS_PER_CALL // (largest + _COST_OF_A_STEP), 1)
    ticks = steps + depth + 1
    records = scratch_zeros(power_of_two(depth + 1) if folds else steps, COUNTERS)
    deduplicator, kinds = new_deduplicator(steps * folds, records, stride), Spool(COUNTERS)
    for tick in range(0, ticks, stride):
        check()
        if pick:
            picked = pick(max(tick - depth - 1, 0), min(tick + stride, steps))
            trace_steps = _Steps(*picked, depth, True, scored)
        _run_steps(
            planner.state,
            lower(),
            trace_steps,
            view,
            tick,
            min(tick + stride, ticks),
            records,
            deduplicator if folds else None,
        )
        if folds:
            drain(deduplicator, kinds)
        if predicts and tick < steps:
            planner.predict(trace.rows[trace.span(first + tick)], start.rows_of, records[tick])
            state, more = planner.state, len(planner.keys) - len(memtable.flush_of)
            if more and memtable.capacity:
                memtable = memtable._replace(flush_of=np.pad(memtable.flush_of, (0, more)))
            if tiers := lower():
                _plan_lower_tiers(state.ledger, state.plan, tiers, tick, scored, records[tick])
    by_kind = finished(deduplicator, kinds)
    return Counts(
        records=by_kind if folds else records,
        step_index=StepIndex(first, steps, folded=deduplicator.folded if folds else None),
        memtable_hits=memtable.hits,
        table_misses=table_counts[0],
        table_writes=table_counts[1],
        dirty_at_end=_count_dirty(planner.states),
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
    lower: _LowerTiers | None,
    steps: _Steps,
    view: int | None,
    first_tick: int,
    stop_tick: int,
    records: Array,
    deduplicator: RecordDeduplicator | None,
) -> None:
    """At tick t, step t - depth - 1 ends and step t is prefetched. Folded, `records` is a ring."""
    own, rows, starts = borrow(state), steps.rows, steps.starts
    ledger, plan = own.ledger, own.plan
    ring = -1 if deduplicator is None else len(records) - 1
    for tick in range(first_tick, stop_tick):
        if tick > steps.depth:
            step = tick - steps.depth - 1
            record = records[step & ring]
            end_step(ledger, plan, own.unpin_counts, rows[starts[step] : starts[step + 1]], record)
            if lower is not None:
                _plan_lower_tiers(ledger, plan, lower, step, steps.scored, record)
            if deduplicator is not None:
                deduplicator.fold(step)
        if tick < len(starts) - 1:
            start, stop, record = starts[tick], starts[tick + 1], records[tick & ring]
            # A step of a few rows cannot look ahead by itself.
            if start + AHEAD < len(rows):
                prefetch(ledger.states, rows[start + AHEAD])
                own.policy.expect(rows[start + AHEAD])
            if view is not None:
                for coming in range(
                    tick + view if tick else 0, min(tick + view + 1, len(starts) - 1)
                ):
                    ledger.coming.announce(rows[starts[coming] : starts[coming + 1]])
                ledger.coming.advance(rows[start:stop])
            plan_step(own, rows[start:stop], steps.counts[start:stop], steps.dirty, record)
            if lower is not None:
                if len(lower.table_misses) and tick >= steps.scored:
                    for position in plan.misses.listed():
                        lower.table_misses[lower.row_tables[rows[start + position]]] += 1
                _plan_lower_tiers(ledger, plan, lower, tick, steps.scored, record)
    give_back(own, state)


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


def _count_dirty(states: Array) -> int:
    """The rows that a closing flush would write."""
    flags = (states[part] & (DIRTY | L2_DIRTY | IN_DRAM) for part in pieces(0, len(states)))
    return sum(int(np.count_nonzero((own > 0) & (own < IN_DRAM))) for own in flags)
