"""Plans L2, FBGEMM's tier in host memory: an LRU without pins between L1 and the store."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline
from ssdcache.planner.ledger import IN_L2, L2_DIRTY, WRITTEN, Ledger
from ssdcache.planner.plan import Plan, RowList, new_row_list
from ssdcache.planner.policies.queue import Queue, new_queue


class L2(NamedTuple):
    capacity: int
    writes_clean: bool
    queue: Queue
    slots: Array  # by row


class L2Plan(NamedTuple):
    """What L2 adds to a plan. The rows that it inserts are the plan's reads, then its dropped."""

    hits: RowList
    hit_slots: RowList
    insert_slots: RowList
    writes: RowList  # its victims that go to the store, in place of the plan's own writes
    written_before: RowList  # for each of those, the insert that displaces it


def new_l2(capacity: int, rows: int, writes_clean: bool) -> L2:
    rows = rows if capacity else 0
    queue = new_queue(min(capacity, rows), places=np.zeros(rows, np.uint32))
    return L2(capacity, writes_clean, queue, np.zeros(rows, np.uint32))


def new_l2_plan(step_rows: int) -> L2Plan:
    return L2Plan(*(new_row_list(2 * step_rows) for _ in L2Plan._fields))


@inline
def plan_l2(l2: L2, ledger: Ledger, plan: Plan, moves: L2Plan, record: Any) -> None:
    """Probe for the plan's reads; insert those that miss, clean; then insert what it drops."""
    for rows in moves:
        rows.empty()
    sought = plan.reads.listed()
    plan.reads.empty()
    for row in sought:
        if ledger.states[row] & IN_L2:
            moves.hits.add(row)
            moves.hit_slots.add(l2.slots[row])
            l2.queue.remove(row)
            l2.queue.push(row)
            record.unwritten_reads -= ledger.states[row] & WRITTEN == 0
        else:
            plan.reads.add(row)
    for row in plan.reads.listed():
        _insert(l2, ledger, moves, row, False, record)
    dirty, dirty_seen = plan.writes.listed(), 0
    for row in plan.dropped.listed():
        is_dirty = dirty_seen < len(dirty) and dirty[dirty_seen] == row
        dirty_seen += is_dirty
        _insert(l2, ledger, moves, row, is_dirty, record)

    record.l2_hits += len(moves.hits.listed())
    record.rows_read -= len(moves.hits.listed())
    record.l2_lookups = record.unique_misses - record.handed_over - record.dram_reads
    ledger.count_writes(record, len(moves.writes.listed()) - len(dirty))
    record.l2_resident_rows = l2.queue.size()


@inline
def _insert(l2: L2, ledger: Ledger, moves: L2Plan, row: int, dirty: bool, record: Any) -> None:
    states = ledger.states
    if states[row] & IN_L2:
        l2.queue.remove(row)
    elif l2.queue.size() < l2.capacity:
        l2.slots[row] = l2.queue.size()
    else:
        victim = l2.queue.pop(states)
        record.l2_evictions += 1
        record.l2_clean_evictions += states[victim] & L2_DIRTY == 0
        if states[victim] & L2_DIRTY or l2.writes_clean:
            moves.writes.add(victim)
            moves.written_before.add(len(moves.insert_slots.listed()))
            states[victim] |= WRITTEN
        states[victim] &= ~(IN_L2 | L2_DIRTY)
        l2.slots[row] = l2.slots[victim]
    states[row] |= IN_L2 | (L2_DIRTY if dirty else 0)
    l2.queue.push(row)
    moves.insert_slots.add(l2.slots[row])
