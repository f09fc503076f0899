"""Interleaves the tables' numbered steps into a `Trace`. Memory follows the distinct rows.

Rows are numbered as they first appear in the result, so it does not depend on how the trace was
cut into chunks, or its work divided.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sim.options import MAX_STEPS
from sim.support.cores import spread
from sim.support.scratch import Spool
from sim.tables import TableSpec
from sim.traces.prepare.numbering import Numbered, check_rows
from sim.traces.sampling import check_not_empty, height_in_order, numbered_in_order
from sim.traces.subset import at_full_scale
from sim.traces.trace import Sample, Table
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel

NUMERIC_LIMIT = 2**40


@dataclass
class _Seen:
    """What the steps so far had of one table."""

    rows: Array = field(default_factory=lambda: np.zeros(0, np.uint32))  # by number, with room
    ids: list[Array] = field(default_factory=list)  # likewise, in pieces
    distinct: int = 0
    lookups: int = 0
    uses: int = 0
    lowest: int = 0
    highest: int = -1

    def add(self, part: Numbered, starts: Array, rows: Array, counts: Array) -> None:
        """For each step, `starts` has where its entries go, and its first new row."""
        known = self.distinct
        if len(part.new_ids):
            self.ids.append(part.new_ids)
            self.distinct += len(part.new_ids)
        if self.distinct > len(self.rows):
            self.rows, old = np.empty(2 * self.distinct, np.uint32), self.rows
            self.rows[:known] = old[:known]
        own = part.numbers, part.counts, part.bounds, part.new_bounds
        _interleave(*own, known, self.rows, starts, rows, counts)
        self.lookups += int(part.lookup_bounds[-1])
        self.uses += int(part.row_bounds[-1])
        self.lowest, self.highest = min(self.lowest, part.lowest), max(self.highest, part.highest)


class TraceBuilder:
    def __init__(self, sample_rate: float | None = None) -> None:
        self._rate = sample_rate
        self._tables: defaultdict[str, _Seen] = defaultdict(_Seen)
        self._distinct = 0
        self._rows, self._counts = Spool(np.uint32), Spool(np.uint32)
        self._starts, self._step_lookups, self._step_rows = (Spool(np.int64) for _ in range(3))
        self._starts.append(np.zeros(1))

    @property
    def steps(self) -> int:
        return self._starts.length - 1

    def add(self, steps: int, parts: Mapping[str, Numbered]) -> None:
        """The `parts` are in their tables' order."""
        if self.steps + steps > MAX_STEPS:
            raise InputError(f"a trace may have at most {MAX_STEPS:,} steps; raise --batch-size")
        # Where each step's entries start, and the first of its new rows; then each table's share.
        bounds = np.zeros((2, steps + 1), np.int64)
        for part in parts.values():
            bounds[0] += part.bounds
            bounds[1] += part.new_bounds
        starts = [bounds[:, :-1] + [[0], [self._distinct]]]
        for part in list(parts.values())[:-1]:
            starts.append(following := starts[-1].copy())
            following[0] += part.bounds[1:] - part.bounds[:-1]
            following[1] += part.new_bounds[1:] - part.new_bounds[:-1]
        entries, new_rows = bounds[:, -1].tolist()
        self._distinct += new_rows
        check_rows(self._distinct)
        rows, counts = np.empty(entries, np.uint32), np.empty(entries, np.uint32)
        work = list(zip(map(self._tables.__getitem__, parts), parts.values(), starts, strict=False))
        spread(lambda own: own[0].add(own[1], own[2], rows, counts), work, entries)
        self._starts.append(self._rows.length + bounds[0, 1:])
        pairs = [(self._rows, rows), (self._counts, counts)]
        spread(lambda pair: pair[0].append(pair[1]), pairs, entries)
        if self._rate:
            none = np.zeros(steps + 1, np.int64)
            self._step_lookups.append(np.diff(sum((p.lookup_bounds for p in parts.values()), none)))
            self._step_rows.append(np.diff(sum((p.row_bounds for p in parts.values()), none)))

    def finish(self, specs: Sequence[TableSpec]) -> dict[str, Any]:
        """The trace's arrays and tables. Keys can be given only now that the heights are known."""
        seen = [self._tables[spec.name] for spec in specs]
        tables = list(map(self._table, specs, seen))
        bases = np.cumsum([0, *(table.height for table in tables)])
        keys, row_tables = np.empty(self._distinct, np.int64), np.empty(self._distinct, np.uint16)
        keeps_ids = not (self._rate or all(table.numeric for table in tables))
        raw_ids = np.empty_like(keys) if keeps_ids else None

        def give_keys(number: int) -> None:
            own, first = seen[number], 0
            numeric = tables[number].numeric
            in_order = None if numeric else numbered_in_order(own.distinct, self._rate or 1)
            for ids in own.ids:
                piece = slice(first, first := first + len(ids))
                rows = own.rows[piece].astype(np.intp)
                keys[rows] = bases[number] + (ids if in_order is None else in_order[piece])
                row_tables[rows] = number
                if raw_ids is not None:
                    raw_ids[rows] = ids

        spread(give_keys, range(len(tables)), self._distinct)
        sample, step_sums = None, [self._step_lookups.finish(), self._step_rows.finish()]
        if self._rate:
            check_not_empty(bool(self._distinct) or not any(t.lookups for t in tables), self._rate)
            uses = [own.uses for own in seen]
            tables = [
                at_full_scale(table, self._rate, table.lookups, own)
                for table, own in zip(tables, uses, strict=True)
            ]
            sample = Sample(
                rate=self._rate,
                step_lookups=step_sums[0],
                step_rows=step_sums[1],
                table_uses=np.array(uses, np.int64),
            )
        return {
            "rows": self._rows.finish(),
            "counts": self._counts.finish(),
            "starts": self._starts.finish(),
            "keys": keys,
            "row_tables": row_tables,
            "raw_ids": raw_ids,
            "tables": tables,
            "sample": sample,
        }

    def _table(self, spec: TableSpec, seen: _Seen) -> Table:
        numeric = spec.height is not None or (seen.lowest >= 0 and seen.highest < NUMERIC_LIMIT)
        found = seen.highest + 1 if numeric else height_in_order(seen.distinct, self._rate or 1)
        return Table(
            name=spec.name,
            features=list(spec.features),
            lookups=seen.lookups,
            distinct_rows=seen.distinct,
            height=spec.height or found,
            height_declared=spec.height is not None,
            numeric=numeric,
            dim=spec.dim,
            rank=spec.rank,
            dtype=spec.dtype,
            pooling=spec.pooling,
        )


@kernel
def _interleave(
    numbers: Array,
    own_counts: Array,
    bounds: Array,
    new_bounds: Array,
    known: int,
    row_of: Array,
    starts: Array,
    rows: Array,
    counts: Array,
) -> None:
    # While all rows are of one table, its numbers are the rows, and need not be looked up.
    alone = known == starts[1, 0] and len(numbers) == len(rows)
    for step in range(len(bounds) - 1):
        first_new = np.int64(new_bounds[step])
        for new in range(np.int64(new_bounds[step + 1]) - first_new):
            row_of[np.uint64(known + first_new + new)] = starts[1, step] + new
        first, target = np.uint64(bounds[step]), np.uint64(starts[0, step])
        for at in range(np.uint64(bounds[step + 1]) - first):
            number = numbers[first + at]
            rows[target + at] = number if alone else row_of[number]
            counts[target + at] = own_counts[first + at]
