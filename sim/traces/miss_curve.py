"""LRU's misses at any size, from one pass over a trace."""

from typing import Any

import numpy as np

from sim.support.ratios import complement
from sim.traces.depths import Depths, stack_depths
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel


class MissCurve:
    """LRU's misses without lookahead, at any size. Exact from `largest_step` rows on."""

    def __init__(self, depths: Depths, uses: int, largest_step: int) -> None:
        self.depths = depths
        self.uses = uses
        self.largest_step = largest_step
        self._hits = np.cumsum(depths.counts) - depths.counts[0]
        self._counted = int(depths.counts.sum())

    def misses(self, cache_rows: int) -> int:
        hits = int(self._hits[min(cache_rows // self.depths.unit, len(self._hits) - 1)])
        # A sample gives the share of uses that miss; the uses themselves are known.
        return (self._counted - hits) * self.uses // self._counted if self._counted else self.uses

    def point(self, cache_rows: int) -> dict[str, Any]:
        misses = self.misses(cache_rows)
        return {
            "cache_rows": cache_rows,
            "unique_misses": misses,
            "hit_rate": complement(misses, self.uses),
            "approximate": cache_rows < self.largest_step,
        }


def miss_curves(
    trace: Trace, scored_from: int, *, by_table: bool, sample: tuple[Trace, Array] | None = None
) -> list[MissCurve]:
    source, weights = sample or (trace, None)
    depths = stack_depths(source, scored_from, by_table=by_table, weights=weights)
    if not by_table:
        return [
            MissCurve(
                depths[0], len(trace.rows) - int(trace.starts[scored_from]), trace.most_pinned(0)
            )
        ]
    uses, largest = np.zeros((2, len(trace.tables)), np.int64)
    _table_loads(trace.rows, trace.starts, trace.row_tables, scored_from, uses, largest)
    return [
        MissCurve(*curve) for curve in zip(depths, uses.tolist(), largest.tolist(), strict=True)
    ]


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
