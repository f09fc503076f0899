"""The step semantics that every policy shares. Kernels call these on a borrowed state."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.jit.methods import inline_methods
from ssdcache.planner.ledger import (
    DIRTY,
    FLAGS,
    FROZEN,
    IN_DRAM,
    IN_L2,
    IN_PAD,
    RESIDENT,
    SPECULATIVE,
    STEP_SHIFT,
    WRITTEN,
    Ledger,
)
from ssdcache.planner.plan import Plan


@inline_methods
class PlannerState(NamedTuple):
    policy: Any
    ledger: Ledger
    plan: Plan
    unpin_counts: Array  # a ring over the steps in flight: how many rows each one's end unpins


@inline
def plan_step(state: PlannerState, rows: Array, counts: Array, dirty: bool, record: Any) -> None:
    """Plan the next step, given its distinct rows and their lookups, and count into `record`.

    `dirty` marks the rows as updated in advance. They stay pinned until the step ends, so where
    nothing flushes in between, that equals marking them then and saves a pass.
    """
    policy, ledger, plan = state.policy, state.ledger, state.plan
    tally = ledger.tally[0]
    tally.planned += 1
    tally.ending = False
    _pin(ledger, plan, state.unpin_counts, rows, DIRTY if dirty else 0, record)
    policy.tally(rows, counts)
    for at, row in enumerate(plan.hits.listed()):
        policy.expect(plan.hits.ahead(at + AHEAD))
        policy.expect_hit(plan.hits.ahead(at))
        policy.hit(row, ledger)
    _choose_candidates(ledger, plan, rows, counts, record)

    # L1's pinned rows are all pinned rows but those in the pad and those yet to be read.
    pinned_in_l1 = tally.pinned_rows - tally.pad_rows - len(plan.reads.listed())
    plan.admitted.empty()
    plan.dropped.empty()
    policy.place(plan, ledger.capacity - pinned_in_l1, ledger)
    if not policy.trusted():
        _check_victims(ledger, plan)
    _drop(ledger, plan, record)
    _admit(ledger, plan)
    if policy.evicts_pinned():
        for position in range(len(rows)):
            _pad_unless_resident(ledger, rows[position], counts[position], record)
    elif len(plan.admitted.listed()) < len(plan.misses.listed()):
        for position in plan.misses.listed():
            _pad_unless_resident(ledger, rows[position], counts[position], record)
    if policy.bypasses():
        record.bypassed += record.conflict_unique_misses
        record.conflict_unique_misses = record.conflict_misses = 0
    policy.settle(rows, ledger)

    record.requested_indices = _total(counts)
    record.unique_indices = len(rows)
    record.unique_misses = len(plan.misses.listed())
    record.rows_read = len(plan.reads.listed())
    record.handed_over = record.unique_misses - record.rows_read
    record.insertions = len(plan.admitted.listed())
    record.evictions = len(plan.dropped.listed())
    record.resident_rows = tally.resident_rows
    record.pad_rows = tally.pad_rows
    record.pinned_rows = tally.pinned_rows


@inline
def end_step(ledger: Ledger, plan: Plan, unpin_counts: Array, rows: Array, record: Any) -> None:
    """End the oldest step in flight: release its pad rows, unless a later step holds them."""
    tally = ledger.tally[0]
    tally.ended += 1
    tally.ending = True
    tally.pinned_rows -= unpin_counts[tally.ended & (len(unpin_counts) - 1)]
    plan.reads.empty()
    plan.dropped.empty()
    expired = 0
    if record.conflict_unique_misses or record.bypassed or ledger.released & RESIDENT:
        for row in rows:
            row_state = ledger.states[row]
            leaves = (row_state & ledger.released != 0) & (row_state >> STEP_SHIFT == tally.ended)
            plan.dropped.add_if(row, leaves)
            expired += leaves & (row_state & RESIDENT != 0)
    tally.resident_rows -= expired
    tally.pad_rows -= len(plan.dropped.listed()) - expired
    record.released_rows = len(plan.dropped.listed())
    _drop(ledger, plan, record)


@kernel
def plan_extras(state: PlannerState, extras: Array, limit: int, record: Any) -> None:
    """After a step's own misses, fetch up to `limit` of `extras`: clean, and left unpinned.

    Rows that are in memory already do not count. Those that find no victim are dropped.
    """
    policy, ledger, plan = state.policy, state.ledger, state.plan
    tally, states = ledger.tally[0], ledger.states
    plan.candidates.empty()
    plan.misses.empty()
    for row in extras:
        wanted = not states[row] & (RESIDENT | IN_PAD | IN_L2 | IN_DRAM | SPECULATIVE)
        if wanted and len(plan.candidates.listed()) < limit:
            plan.candidates.add(row)
            plan.misses.add(ledger.last_step(row) > 0)  # whether it had been touched
            # Pinned for now, so that the extras do not evict each other.
            states[row] = tally.planned << STEP_SHIFT | states[row] & FLAGS | SPECULATIVE
    plan.admitted.empty()
    plan.dropped.empty()
    tally.speculating, tally.ending = True, False
    policy.place(plan, ledger.capacity - (tally.pinned_rows - tally.pad_rows), ledger)
    tally.speculating = False
    if not policy.trusted():
        _check_victims(ledger, plan)
    _drop(ledger, plan, record)
    _admit(ledger, plan)
    policy.settle(plan.admitted.listed(), ledger)

    plan.reads.empty()
    for at, row in enumerate(plan.candidates.listed()):
        kept = states[row] & (FLAGS if ledger.resident(row) else FLAGS - SPECULATIVE)
        states[row] = np.int64(plan.misses.items[at]) << STEP_SHIFT | kept
        plan.reads.add_if(row, ledger.resident(row))
        record.unwritten_reads += kept & (RESIDENT | WRITTEN) == RESIDENT
    record.speculative_reads = len(plan.reads.listed())
    record.rows_read += record.speculative_reads
    record.evictions += len(plan.dropped.listed())
    record.resident_rows = tally.resident_rows


@inline
def _pin(
    ledger: Ledger, plan: Plan, unpin_counts: Array, rows: Array, mark: int, record: Any
) -> None:
    """Pin the step's rows and split them into hits and misses."""
    states, tally = ledger.states, ledger.tally[0]
    ended, ring_mask = tally.ended, len(unpin_counts) - 1
    stamp = tally.planned << STEP_SHIFT
    hits = misses = foreseen = cold = already_pinned = 0
    for position in range(len(rows)):
        prefetch(states, rows[np.uint64(min(position + 4 * AHEAD, len(rows) - 1))])
        row = rows[position]
        row_state = states[row]
        states[row] = (
            stamp | row_state & (FLAGS - SPECULATIVE) | (0 if row_state & FROZEN else mark)
        )
        foreseen += row_state & SPECULATIVE != 0
        if row_state >> STEP_SHIFT > ended:
            unpin_counts[row_state >> STEP_SHIFT & ring_mask] -= 1
            already_pinned += 1
        cold += (row_state >> STEP_SHIFT) | (row_state & RESIDENT) == 0
        plan.hits.items[np.uint64(hits)] = row
        plan.misses.items[np.uint64(misses)] = position
        hits += row_state & RESIDENT
        misses += 1 - (row_state & RESIDENT)
    plan.hits.length[0].value = hits
    plan.misses.length[0].value = misses
    unpin_counts[tally.planned & ring_mask] = len(rows)
    tally.pinned_rows += len(rows) - already_pinned
    record.cold_misses = cold
    record.useful_prefetches = foreseen


@inline
def _choose_candidates(ledger: Ledger, plan: Plan, rows: Array, counts: Array, record: Any) -> None:
    """Sort the misses into those to read and, independently, those that L1 may take."""
    plan.reads.empty()
    plan.candidates.empty()
    missed_indices = unwritten = 0
    for at, position in enumerate(plan.misses.listed()):
        prefetch(ledger.states, rows[plan.misses.ahead(at + AHEAD)])
        row = rows[position]
        missed_indices += counts[position]
        plan.reads.add_if(row, ledger.states[row] & IN_PAD == 0)
        unwritten += ledger.states[row] & (IN_PAD | WRITTEN) == 0
        if ledger.admit_after > 1 and ledger.miss_counts[row] < ledger.admit_after:
            ledger.miss_counts[row] += 1
        plan.candidates.add_if(row, _admissible(ledger, row))
    record.missed_indices = missed_indices
    record.unwritten_reads = unwritten
    record.bypassed = len(plan.misses.listed()) - len(plan.candidates.listed())


@inline
def _admissible(ledger: Ledger, row: int) -> Any:
    return ledger.admit_after <= 1 or ledger.miss_counts[row] >= ledger.admit_after


@inline
def _check_victims(ledger: Ledger, plan: Plan) -> None:
    for row in plan.dropped.listed():
        if row >= len(ledger.states) or ledger.pinned(row) or not ledger.resident(row):
            raise InputError("the policy chose a victim that is pinned, or that L1 does not have")
        ledger.states[row] -= RESIDENT  # so that a row which is chosen twice is found out


@inline
def _drop(ledger: Ledger, plan: Plan, record: Any) -> None:
    plan.writes.empty()
    wasted = 0
    for at, row in enumerate(plan.dropped.listed()):
        prefetch(ledger.states, plan.dropped.ahead(at))
        row_state = ledger.states[row]
        ledger.states[row] = row_state & ~(RESIDENT | IN_PAD | DIRTY | SPECULATIVE) | (
            WRITTEN if row_state & DIRTY else 0
        )
        wasted += row_state & SPECULATIVE != 0
        plan.writes.add_if(row, row_state & DIRTY != 0)
    record.wasted_prefetches += wasted
    ledger.count_writes(record, len(plan.writes.listed()))


@inline
def _admit(ledger: Ledger, plan: Plan) -> None:
    left_pad = 0
    for at, row in enumerate(plan.admitted.listed()):
        prefetch(ledger.states, plan.admitted.ahead(at))
        row_state = ledger.states[row]
        ledger.states[row] = row_state & ~IN_PAD | RESIDENT
        left_pad += row_state & IN_PAD != 0
    ledger.tally[0].pad_rows -= left_pad
    ledger.tally[0].resident_rows += len(plan.admitted.listed()) - len(plan.dropped.listed())


@inline
def _pad_unless_resident(ledger: Ledger, row: int, lookups: int, record: Any) -> None:
    row_state = ledger.states[row]
    if not row_state & RESIDENT:
        ledger.states[row] = row_state | IN_PAD
        ledger.tally[0].pad_rows += row_state & IN_PAD == 0
        if _admissible(ledger, row):
            record.conflict_unique_misses += 1
            record.conflict_misses += lookups


@inline
def _total(counts: Array) -> int:
    total = 0
    for position in range(len(counts)):
        total += counts[position]
    return total
