"""Some of a trace's rows as a trace of their own: one rank's, the cached tables', or a sample."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sim.support.scratch import Spool, scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array

_PIECE = 2**18


def row_ids(trace: Trace) -> Array:
    """Each row's number within its own table."""
    ids: Array = trace.keys - _bases([table.height for table in trace.tables])[trace.row_tables]
    return ids


def subset(
    trace: Trace, keep: Array, heights: Sequence[int] | None = None, ids: Array | None = None
) -> Trace:
    """The same steps and tables with only the rows that `keep` marks.

    Keys are laid out anew, from `heights` and from `ids`, which is by row of the whole trace.
    """
    heights = heights or [table.height for table in trace.tables]
    row_tables = trace.row_tables[keep]
    renumbered = np.cumsum(keep, dtype=np.uint32) - np.uint32(1)
    rows, counts = Spool(np.uint32), Spool(np.uint32)
    starts = scratch_zeros(trace.steps + 1, np.int64)
    lookups = np.zeros(len(trace.tables))
    for first in range(0, len(trace.rows), _PIECE):
        piece = slice(first, first + _PIECE)
        kept = np.flatnonzero(keep[trace.rows[piece]])
        ending = slice(*np.searchsorted(trace.starts, [first, first + _PIECE], side="right"))
        starts[ending] = rows.length + np.searchsorted(kept, trace.starts[ending] - first)
        kept_rows, kept_counts = trace.rows[piece][kept], trace.counts[piece][kept]
        rows.append(renumbered[kept_rows])
        counts.append(kept_counts)
        lookups += np.bincount(trace.row_tables[kept_rows], kept_counts, len(lookups))
    distinct = np.bincount(row_tables, minlength=len(lookups))
    return replace(
        trace,
        rows=rows.finish(),
        counts=counts.finish(),
        starts=starts,
        keys=_bases(heights)[row_tables] + (row_ids(trace) if ids is None else ids)[keep],
        row_tables=row_tables,
        tables=[
            replace(
                table, height=heights[at], lookups=int(lookups[at]), distinct_rows=int(distinct[at])
            )
            for at, table in enumerate(trace.tables)
        ],
    )


def _bases(heights: Sequence[int]) -> Array:
    return np.cumsum([0, *heights[:-1]], dtype=np.int64)
