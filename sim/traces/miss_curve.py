"""LRU's misses at any size, from one pass over a trace."""

import numpy as np

from sim.traces.depths import stack_depths
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel


class MissCurve:
    """LRU's misses without lookahead, at any size. Exact from `largest_step` rows on."""

    def __init__(self, depths: Array, uses: int, largest_step: int, rate: float = 1) -> None:
        """`depths` is the histogram of a sample with that share of the rows."""
        self.rate = rate
        self.depths = depths
        self.uses = uses
        self.largest_step = largest_step
        self._misses = depths.sum() + depths[0] - np.cumsum(depths)

    def misses(self, cache_rows: int) -> int:
        depth = min(round(cache_rows * self.rate), len(self._misses) - 1)
        return min(round(int(self._misses[depth]) / self.rate), self.uses)


def miss_curves(trace: Trace, scored_from: int, *, by_table: bool) -> list[MissCurve]:
    groups = (trace.row_tables, len(trace.tables)) if by_table else None
    depths = stack_depths(trace.miniature, scored_from, groups)
    scored = trace.unique_indices(scored_from)
    if not by_table:
        return [MissCurve(depths[0], scored, trace.most_pinned(0), trace.kept_share)]
    uses, largest = np.zeros((2, len(trace.tables)), np.int64)
    if trace.sample:
        shares = trace.table_uses() / trace.unique_indices()
        uses[:], largest[:] = np.rint(shares * scored), np.rint(shares * trace.most_pinned(0))
    else:
        _table_loads(trace.rows, trace.starts, trace.row_tables, scored_from, uses, largest)
    rows = np.array([table.distinct_rows for table in trace.tables])
    kept = trace.by_table(None) if trace.sample else rows
    rates = np.where(kept, kept / rows.clip(1), trace.rate)
    return list(map(MissCurve, depths, uses.tolist(), largest.tolist(), rates.tolist()))


@kernel
def _table_loads(
    rows: Array, starts: Array, row_tables: Array, scored_from: int, uses: Array, largest: Array
) -> None:
    """A step's rows lie table by table, so each table has one run in it."""
    for step in range(len(starts) - 1):
        run, previous = 0, -1
        for row in rows[starts[step] : starts[step + 1]]:
            table = row_tables[row]
            run, previous = run + 1 if table == previous else 1, table
            largest[table] = max(largest[table], run)
            uses[table] += step >= scored_from
