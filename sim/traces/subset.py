"""Some of a trace's rows as a trace of their own: one rank's, the cached tables', or a sample."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sim.support.scratch import Spool, pieces, scratch_zeros
from sim.traces.trace import Sample, Table, Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel

_PIECE = 2**20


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
    places = np.empty(_PIECE, np.int64)
    for first in range(0, len(trace.rows), _PIECE):
        piece = slice(first, first + _PIECE)
        kept = places[: _find_kept(trace.rows[piece], keep, places)]
        ending = slice(*np.searchsorted(trace.starts, [first, first + _PIECE], side="right"))
        starts[ending] = rows.length + np.searchsorted(kept, trace.starts[ending] - first)
        kept_rows, kept_counts = trace.rows[piece][kept], trace.counts[piece][kept]
        rows.append(renumbered[kept_rows])
        counts.append(kept_counts)
        lookups += np.bincount(trace.row_tables[kept_rows], kept_counts, len(lookups))
    distinct = np.bincount(row_tables, minlength=len(lookups))
    part = replace(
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
        sample=None,
        raw_ids=None,
    )
    return _with_its_share(part, trace, trace.sample) if trace.sample else part


def at_full_scale(sampled: Table, rate: float, lookups: int, uses: int) -> Table:
    """A sampled table, given the lookups and uses that all its rows have."""
    distinct = min(max(round(sampled.distinct_rows / rate), 1), sampled.height, uses)
    return replace(sampled, lookups=lookups, distinct_rows=distinct)


def _with_its_share(part: Trace, whole: Trace, sample: Sample) -> Trace:
    """A part of a table has the share of its sums that it has of its sampled uses."""
    by_height = [
        own.height / max(t.height, 1) for own, t in zip(part.tables, whole.tables, strict=True)
    ]
    shares = (part.table_uses() + by_height) / (whole.miniature.table_uses() + 1)
    lookups = np.rint(shares * [table.lookups for table in whole.tables]).astype(np.int64)
    uses = np.rint(shares * sample.table_uses).astype(np.int64)
    own = Sample(
        rate=sample.rate,
        step_lookups=_scaled(sample.step_lookups, int(lookups.sum()) / whole.lookups),
        step_rows=_scaled(sample.step_rows, uses.sum() / sample.table_uses.sum()),
        table_uses=uses,
    )
    sums = zip(part.tables, lookups.tolist(), uses.tolist(), strict=True)
    return replace(part, sample=own, tables=[at_full_scale(t, sample.rate, *n) for t, *n in sums])


def _scaled(amounts: Array, share: float) -> Array:
    """Rounded so that the errors do not add up."""
    scaled, before = scratch_zeros(len(amounts), np.int64), 0
    for part in pieces(0, len(amounts)):
        running = before + np.cumsum(amounts[part])
        scaled[part] = np.diff(np.rint(running * share), prepend=np.rint(before * share))
        before = running[-1]
    return scaled


def _bases(heights: Sequence[int]) -> Array:
    return np.cumsum([0, *heights[:-1]], dtype=np.int64)


@kernel
def _find_kept(rows: Array, keep: Array, places: Array) -> int:
    kept = 0
    for at in range(len(rows)):
        places[np.uint64(kept)] = at
        kept += keep[rows[at]]
    return kept
