"""Plans tables that live in host memory. Their rows pass through L1, but never L2 or the store."""

from typing import Any

from ssdcache.jit.decorators import inline
from ssdcache.planner.ledger import IN_DRAM, WRITTEN, Ledger
from ssdcache.planner.plan import Plan, RowList


@inline
def plan_dram(ledger: Ledger, plan: Plan, record: Any) -> None:
    """Take their rows out of the plan, before L2 sees it."""
    for row in plan.reads.listed():
        record.unwritten_reads -= ledger.states[row] & (IN_DRAM | WRITTEN) == IN_DRAM
    from_dram = _take_out(ledger, plan.reads)
    record.dram_reads += from_dram
    record.rows_read -= from_dram
    ledger.count_writes(record, -_take_out(ledger, plan.writes))
    _take_out(ledger, plan.dropped)


@inline
def _take_out(ledger: Ledger, rows: RowList) -> int:
    before = rows.listed()
    rows.empty()
    for row in before:
        rows.add_if(row, ledger.states[row] & IN_DRAM == 0)
    return len(before) - len(rows.listed())
