"""Some of a trace's rows as a trace of their own: a cache's, a group of sets', or a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from sim.support.cores import in_parallel
from sim.support.scratch import pieces, scratch_zeros
from sim.traces.trace import Sample, Table, Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.jit.intrinsics import AHEAD, prefetch

_ENTRIES_PER_CALL = 2**21


def row_ids(trace: Trace) -> Array:
    """Each row's number within its own table."""
    ids: Array = trace.keys - bases([table.height for table in trace.tables])[trace.row_tables]
    return ids


def bases(heights: Sequence[int]) -> Array:
    """Each table's first key."""
    return np.cumsum([0, *heights[:-1]], dtype=np.int64)


def split(trace: Trace, owners: Array, keys: Array, parts: int, jobs: int = 1) -> list[Trace]:
    """The same steps for each part, with the rows that it owns. `tables` stay those of the whole.

    `owners` and the new `keys` are by row, and the owner of a row that none has is `parts`. The
    time does not grow with the number of parts.
    """
    firsts = np.cumsum([0, *np.bincount(owners, minlength=parts + 1)[:parts]])
    places, members = np.empty(len(owners), np.uint64), np.empty(firsts[-1], np.uint32)
    _number(owners, firsts, np.zeros(parts + 1, np.int64), places, members)
    stride = max(_ENTRIES_PER_CALL * trace.steps // max(len(trace.rows), 1), 1)
    stretches = [(at, min(at + stride, trace.steps)) for at in range(0, trace.steps, stride)]
    starts = scratch_zeros(parts * (trace.steps + 1), np.int64).reshape(parts, -1)

    def scatter(offsets: Array, rows: Array, counts: Array) -> None:
        entries = trace.rows, trace.counts, trace.starts, places, starts, rows, counts

        def of(steps: tuple[int, int]) -> None:
            # The spare room keeps two threads' cursors off one line of the processor's cache.
            _scatter(*entries, *steps, offsets, np.zeros(parts + 16, np.int64))

        in_parallel(of, stretches, jobs)

    scatter(np.zeros(0, np.int64), *np.zeros((2, 0), np.uint32))
    np.cumsum(starts, axis=1, out=starts)
    offsets = np.cumsum([0, *starts[:, -1]])
    rows, counts = (scratch_zeros(int(offsets[-1]), np.uint32) for _ in range(2))
    scatter(offsets, rows, counts)

    def part(at: int) -> Trace:
        entries, own = slice(*offsets[at : at + 2]), members[slice(*firsts[at : at + 2])]
        arrays = {"keys": keys[own], "row_tables": trace.row_tables[own], "starts": starts[at]}
        return replace(
            trace, rows=rows[entries], counts=counts[entries], sample=None, raw_ids=None, **arrays
        )

    return in_parallel(part, range(parts), jobs)


def with_own_tables(
    whole: Trace, parts: Sequence[Trace], heights: Sequence[Mapping[int, int]], jobs: int = 1
) -> list[Trace]:
    """For parts that were split off: each has the tables whose heights are given, and no others."""
    empty = [replace(table, height=0, lookups=0, distinct_rows=0) for table in whole.tables]
    sampled_uses = whole.by_table(whole.uses()) if whole.sample else np.zeros(0)

    def described(at: int) -> Trace:
        part, tables = parts[at], empty.copy()
        lookups, distinct = part.by_table(part.uses(lookups=True)), part.by_table(None)
        for table, height in heights[at].items():
            asked, rows = int(lookups[table]), int(distinct[table])
            tables[table] = replace(tables[table], height=height, lookups=asked, distinct_rows=rows)
        part = replace(part, tables=tables)
        return _with_its_share(part, whole, whole.sample, sampled_uses) if whole.sample else part

    return in_parallel(described, range(len(parts)), jobs)


def subset(
    trace: Trace,
    keep: Array,
    heights: Sequence[int] | None = None,
    ids: Array | None = None,
    jobs: int = 1,
) -> Trace:
    """The same steps and tables with only the rows that `keep` marks.

    Keys are laid out anew, from `heights` and from `ids`, which is by row of the whole trace.
    """
    heights = heights or [table.height for table in trace.tables]
    keys = trace.keys if ids is None else bases(heights)[trace.row_tables] + ids
    parts = split(trace, (~keep).astype(np.int32), keys, 1, jobs)
    return with_own_tables(trace, parts, [dict(enumerate(heights))])[0]


def at_full_scale(sampled: Table, rate: float, lookups: int, uses: int) -> Table:
    """A sampled table, given the lookups and uses that all its rows have."""
    distinct = min(max(round(sampled.distinct_rows / rate), 1), sampled.height, uses)
    return replace(sampled, lookups=lookups, distinct_rows=distinct)


def _with_its_share(part: Trace, whole: Trace, sample: Sample, sampled_uses: Array) -> Trace:
    """A part of a table has the share of its sums that it has of its sampled uses."""
    by_height = [
        own.height / max(t.height, 1) for own, t in zip(part.tables, whole.tables, strict=True)
    ]
    shares = (part.table_uses() + by_height) / (sampled_uses + 1)
    lookups = np.rint(shares * [table.lookups for table in whole.tables]).astype(np.int64)
    uses = np.rint(shares * sample.table_uses).astype(np.int64)
    step_rows = _scaled(sample.step_rows, uses.sum() / sample.table_uses.sum())
    # Duplicates are scaled apart, so that no rounding leaves a step fewer lookups than rows.
    steps, duplicates = len(step_rows), max(whole.lookups - sample.table_uses.sum(), 1)
    extra = np.subtract(sample.step_lookups, sample.step_rows, out=scratch_zeros(steps, np.int64))
    step_lookups = _scaled(extra, (lookups - uses).sum() / duplicates)
    step_lookups += step_rows
    own = Sample(rate=sample.rate, step_lookups=step_lookups, step_rows=step_rows, table_uses=uses)
    sums = zip(part.tables, lookups.tolist(), uses.tolist(), strict=True)
    tables = [at_full_scale(t, sample.rate, *n) if t.height else t for t, *n in sums]
    return replace(part, sample=own, tables=tables)


def _scaled(amounts: Array, share: float) -> Array:
    """Rounded so that the errors do not add up."""
    scaled, before = scratch_zeros(len(amounts), np.int64), 0
    for part in pieces(0, len(amounts)):
        running = before + np.cumsum(amounts[part])
        scaled[part] = np.diff(np.rint(running * share), prepend=np.rint(before * share))
        before = running[-1]
    return scaled


@kernel
def _number(owners: Array, firsts: Array, sizes: Array, places: Array, members: Array) -> None:
    """A row's place is its owner and, in the lower half, its number there."""
    for row, owner in enumerate(owners):
        places[row] = np.int64(owner) << 32 | sizes[owner]
        if owner < len(firsts) - 1:
            members[firsts[owner] + sizes[owner]] = row
            sizes[owner] += 1


@kernel
def _scatter(
    rows: Array,
    counts: Array,
    starts: Array,
    places: Array,
    own_starts: Array,
    own_rows: Array,
    own_counts: Array,
    first_step: int,
    stop_step: int,
    offsets: Array,
    cursors: Array,
) -> None:
    """Without `offsets` it only notes the size of each part's step, after its start."""
    parts, last = len(own_starts), np.uint64(max(len(rows) - 1, 0))
    for step in range(first_step, stop_step):
        for part in range(parts):
            cursors[part] = offsets[part] + own_starts[part, step] if len(offsets) else 0
        for at in range(np.uint64(starts[step]), np.uint64(starts[step + 1])):
            prefetch(places, rows[min(at + np.uint64(4 * AHEAD), last)])
            place = places[rows[at]]
            owner = place >> np.uint64(32)
            cursor = np.uint64(cursors[owner])
            cursors[owner] += 1
            if len(offsets) and owner < np.uint64(parts):
                own_rows[cursor], own_counts[cursor] = place, counts[at]
        for part in range(0 if len(offsets) else parts):
            own_starts[part, step + 1] = cursors[part]
