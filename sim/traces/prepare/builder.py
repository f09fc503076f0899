"""Builds a `Trace` from chunks of steps. Memory follows the distinct rows, not the length."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from sim.options import MAX_STEPS
from sim.support.scratch import Spool
from sim.tables import TableSpec
from sim.traces.prepare.block import Chunk, Steps
from sim.traces.prepare.numbering import NumberedSteps, Numbering
from sim.traces.sampling import StreamSampler, numbered_in_order
from sim.traces.trace import Table
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel

NUMERIC_LIMIT = 2**40


class TraceBuilder:
    def __init__(self, sample_rate: float | None = None) -> None:
        self._sampler = StreamSampler(sample_rate) if sample_rate else None
        self._numberings: defaultdict[str, Numbering] = defaultdict(Numbering)
        self._rows, self._counts = Spool(np.uint32), Spool(np.uint32)
        self._starts = Spool(np.int64)
        self._starts.append(np.zeros(1))
        self._ids = Spool(np.int64)  # by row
        self._runs: defaultdict[str, list[slice]] = defaultdict(list)  # each table's rows
        self._bounds: dict[str, tuple[int, int]] = {}  # its lowest and highest ID

    @property
    def steps(self) -> int:
        return self._starts.length - 1

    def add(self, chunk: Chunk, tables: Sequence[TableSpec]) -> None:
        if self.steps + chunk.steps > MAX_STEPS:
            raise InputError(f"a trace may have at most {MAX_STEPS:,} steps; raise --batch-size")
        parts = []
        sizes = np.zeros(chunk.steps, np.int64)
        merged = {
            table.name: _merge(features)
            for table in tables
            if (features := [chunk.features[f] for f in table.features if f in chunk.features])
        }
        kept = self._sampler.select(chunk.steps, merged) if self._sampler else merged.values()
        for name, steps in zip(merged, kept, strict=True):
            parts.append(self._numberings[name].deduplicate(Steps(*steps), self._ids.length))
            self._note_new_rows(name, parts[-1].new_ids)
            sizes += np.diff(parts[-1].bounds)
        ends = np.cumsum(sizes)
        rows, counts = np.empty(ends[-1], np.uint32), np.empty(ends[-1], np.uint32)
        cursors = ends - sizes
        for part in parts:
            _interleave(part, cursors, rows, counts)
        self._starts.append(self._rows.length + ends)
        self._rows.append(rows)
        self._counts.append(counts)

    def _note_new_rows(self, table: str, ids: Array) -> None:
        if len(ids):
            self._runs[table].append(slice(self._ids.length, self._ids.length + len(ids)))
            self._ids.append(ids)
            low, high = self._bounds.get(table, (0, -1))
            self._bounds[table] = int(ids.min(initial=low)), int(ids.max(initial=high))

    def finish(self, specs: Sequence[TableSpec]) -> dict[str, Any]:
        """The trace's arrays and tables. Keys can be given only now that the heights are known."""
        sums = {name: (each.lookups, each.distinct) for name, each in self._numberings.items()}
        self._numberings.clear()
        keys, row_tables = (
            np.empty(self._ids.length, np.int64),
            np.empty(self._ids.length, np.uint16),
        )
        ids, tables, base, sampler = self._ids.finish(), [], 0, self._sampler
        for number, spec in enumerate(specs):
            runs, (lookups, distinct) = self._runs[spec.name], sums.get(spec.name, (0, 0))
            lowest, highest = (sampler.bounds if sampler else self._bounds).get(spec.name, (0, -1))
            numeric = spec.height is not None or (lowest >= 0 and highest < NUMERIC_LIMIT)
            if not numeric:
                numbers, height = numbered_in_order(distinct, sampler.rate if sampler else 1)
                highest = height - 1
            for run in runs:
                if numeric:
                    own = ids[run]
                else:
                    own, numbers = np.split(numbers, [run.stop - run.start])
                keys[run], row_tables[run] = base + own, number
            tables.append(
                Table(
                    name=spec.name,
                    features=list(spec.features),
                    lookups=lookups,
                    distinct_rows=distinct,
                    height=spec.height or highest + 1,
                    height_declared=spec.height is not None,
                    numeric=numeric,
                    dim=spec.dim,
                    rank=spec.rank,
                    dtype=spec.dtype,
                    pooling=spec.pooling,
                )
            )
            base += tables[-1].height
        return {
            "rows": self._rows.finish(),
            "counts": self._counts.finish(),
            "starts": self._starts.finish(),
            "keys": keys,
            "row_tables": row_tables,
            "raw_ids": None if sampler or all(table.numeric for table in tables) else ids,
            **(sampler.finish(tables) if sampler else {"tables": tables}),
        }


def _merge(features: list[Steps]) -> Steps:
    """Features that share a table: within each step, one after the other."""
    if len(features) == 1:
        return features[0]
    numbers = np.arange(len(features[0].bounds) - 1)
    steps = np.concatenate([np.repeat(numbers, np.diff(bounds)) for _, bounds in features])
    ids = np.concatenate([ids for ids, _ in features])[np.argsort(steps, kind="stable")]
    return Steps(ids, np.sum([bounds for _, bounds in features], axis=0))


@kernel
def _interleave(part: NumberedSteps, cursors: Array, rows: Array, counts: Array) -> None:
    """Append one table's share of each step to what the tables before it left there."""
    for step in range(len(cursors)):
        first, target = np.uint64(part.bounds[step]), np.uint64(cursors[step])
        size = np.uint64(part.bounds[step + 1]) - first
        for at in range(size):
            rows[target + at] = part.rows[first + at]
            counts[target + at] = part.counts[first + at]
        cursors[step] += np.int64(size)
