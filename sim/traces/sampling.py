"""Keeps a share of a trace's rows, by hash, and the exact sums of all of them."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sim.support.scratch import Spool, pieces, scratch_zeros
from sim.traces.subset import at_full_scale, row_ids, subset
from sim.traces.trace import Sample, Table, Trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import mix_pair, power_of_two

_GUIDING_ROWS = 2**15
_SEEN = np.dtype([("hash", np.uint64), ("step", np.int64)])


def sampled(trace: Trace, rate: float, jobs: int = 1) -> Trace:
    """Of a whole trace. It has the same rows and keys as one that was sampled while it was read."""
    salts = np.array([_salt(table.name) for table in trace.tables])
    ids, keep = row_ids(trace), np.empty(len(trace.keys), bool)
    hashed = ids if trace.raw_ids is None else trace.raw_ids
    _choose(salts, trace.row_tables, hashed, _threshold(rate), keep)
    _check_not_empty(bool(keep.any()), rate)
    step_rows = scratch_zeros(trace.steps, np.int64)
    for part in pieces(0, trace.steps):
        step_rows[part] = trace.step_rows(part)
    sample = Sample(
        rate=rate,
        step_lookups=trace.step_lookups(),
        step_rows=step_rows,
        table_uses=trace.table_uses(),
    )
    tables = list(trace.tables)
    if trace.raw_ids is not None:
        kept = np.flatnonzero(keep)
        ends = np.cumsum(np.bincount(trace.row_tables[kept], minlength=len(tables)))
        by_table = np.split(kept[np.argsort(trace.row_tables[kept], kind="stable")], ends[:-1])
        for at, (table, rows) in enumerate(zip(trace.tables, by_table, strict=True)):
            if not table.numeric:
                ids[rows], height = numbered_in_order(len(rows), rate)
                small = replace(table, height=height, distinct_rows=len(rows))
                tables[at] = at_full_scale(small, rate, table.lookups, int(sample.table_uses[at]))
    heights = [table.height for table in tables]
    return replace(subset(trace, keep, heights, ids, jobs), tables=tables, sample=sample)


def numbered_in_order(rows: int, rate: float) -> tuple[Array, int]:
    """For a table whose IDs are no row numbers: its rows' numbers, and its height.

    A sampled row leaves room for those that it stands for.
    """
    return (np.arange(rows) * (1 / rate)).astype(np.int64), max(round(rows * (1 / rate)), 1)


def thinned(trace: Trace, jobs: int = 1) -> Trace:
    """A sample that is large enough to guide a search, or the trace itself if that is no larger."""
    rate = _GUIDING_ROWS / max(len(trace.keys), 1)
    if trace.sample or rate > 1 / 4:
        return trace
    return sampled(replace(trace, raw_ids=None), rate, jobs)  # which keeps the tables' exact sizes


class StreamSampler:
    """Drops IDs on their way to being numbered. It remembers no more than one step of them."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.bounds: dict[str, tuple[int, int]] = {}  # by table: its lowest and highest ID
        self._lookups: Counter[str] = Counter()
        self._uses: Counter[str] = Counter()
        self._step_lookups, self._step_rows = Spool(np.int64), Spool(np.int64)

    def select(
        self, steps: int, tables: Mapping[str, tuple[Array, Array]]
    ) -> list[tuple[Array, Array]]:
        """Each table has its IDs, and where each step starts among them."""
        lookups, rows = np.zeros((2, steps), np.int64)
        kept = []
        for name, (ids, starts) in tables.items():
            sizes = np.diff(starts)
            seen = np.zeros(power_of_two(2 * int(sizes.max()) + 1), _SEEN)
            own, own_starts = np.empty(len(ids), np.int64), np.zeros_like(starts)
            salt, threshold = _salt(name), _threshold(self.rate)
            self._uses[name] += _select(ids, starts, salt, threshold, seen, own, own_starts, rows)
            self._lookups[name] += len(ids)
            lookups += sizes
            low, high = self.bounds.get(name, (0, -1))
            self.bounds[name] = int(ids.min(initial=low)), int(ids.max(initial=high))
            kept.append((own[: own_starts[-1]], own_starts))
        self._step_lookups.append(lookups)
        self._step_rows.append(rows)
        return kept

    def finish(self, tables: list[Table]) -> dict[str, Any]:
        """The `tables` and `sample` of the trace, given the tables as they were sampled."""
        _check_not_empty(any(t.lookups for t in tables) or not self._lookups.total(), self.rate)
        return {
            "tables": [
                at_full_scale(table, self.rate, self._lookups[table.name], self._uses[table.name])
                for table in tables
            ],
            "sample": Sample(
                rate=self.rate,
                step_lookups=self._step_lookups.finish(),
                step_rows=self._step_rows.finish(),
                table_uses=np.array([self._uses[table.name] for table in tables], np.int64),
            ),
        }


def _check_not_empty(has_rows: bool, rate: float) -> None:
    if not has_rows:
        raise InputError(f"--sample {rate:g} keeps none of the rows; raise it, or leave it out")


def _salt(table: str) -> int:
    return zlib.crc32(table.encode(errors="surrogatepass"))


def _threshold(rate: float) -> int:
    return round(rate * 2**32)


@inline
def _is_kept(hashed: Any, threshold: int) -> Any:
    return np.int64(hashed >> np.uint64(32)) < threshold


@kernel
def _choose(salts: Array, row_tables: Array, ids: Array, threshold: int, keep: Array) -> None:
    for row in range(len(keep)):
        keep[row] = _is_kept(mix_pair(salts[row_tables[row]], ids[row]), threshold)


@kernel
def _select(
    ids: Array,
    starts: Array,
    salt: int,
    threshold: int,
    seen: Array,
    kept: Array,
    kept_starts: Array,
    step_rows: Array,
) -> int:
    """Adds each step's distinct IDs to `step_rows`, and returns their sum. No two hash alike."""
    mask = np.uint64(len(seen) - 1)
    count = uses = 0
    for step in range(1, len(starts)):
        distinct = 0
        for wanted in ids[starts[step - 1] : starts[step]]:
            hashed = mix_pair(salt, wanted)
            bucket = hashed & mask
            while (seen[bucket].step == step) & (seen[bucket].hash != hashed):
                bucket = (bucket + np.uint64(1)) & mask
            distinct += seen[bucket].step != step
            seen[bucket].hash, seen[bucket].step = hashed, step
            kept[np.uint64(count)] = wanted
            count += _is_kept(hashed, threshold)
        kept_starts[step] = count
        step_rows[step - 1] += distinct
        uses += distinct
    return uses
