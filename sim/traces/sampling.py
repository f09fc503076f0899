"""Keeps a share of a trace's rows, by hash, and the exact sums of all of them."""

import zlib
from dataclasses import replace

import numpy as np

from sim.support.scratch import pieces, scratch_zeros
from sim.traces.subset import at_full_scale, row_ids, subset
from sim.traces.trace import Sample, Trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import kernel
from ssdcache.jit.hashing import mix_pair

_GUIDING_ROWS = 2**15


def sampled(trace: Trace, rate: float, jobs: int = 1) -> Trace:
    """Of a whole trace. It has the same rows and keys as one that was sampled while it was read."""
    salts = np.array([_salt(table.name) for table in trace.tables])
    ids, keep = row_ids(trace), np.empty(len(trace.keys), bool)
    hashed = ids if trace.raw_ids is None else trace.raw_ids
    _choose(salts, trace.row_tables, hashed, _threshold(rate), keep)
    check_not_empty(bool(keep.any()), rate)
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
                ids[rows] = numbered_in_order(len(rows), rate)
                height = height_in_order(len(rows), rate)
                small = replace(table, height=height, distinct_rows=len(rows))
                tables[at] = at_full_scale(small, rate, table.lookups, int(sample.table_uses[at]))
    heights = [table.height for table in tables]
    return replace(subset(trace, keep, heights, ids, jobs), tables=tables, sample=sample)


def numbered_in_order(rows: int, rate: float) -> Array:
    """For a table whose IDs are no row numbers. A sampled row leaves room for those left out."""
    return (np.arange(rows) * (1 / rate)).astype(np.int64)


def height_in_order(rows: int, rate: float) -> int:
    return max(round(rows * (1 / rate)), 1)


def thinned(trace: Trace, jobs: int = 1) -> Trace:
    """A sample that is large enough to guide a search, or the trace itself if that is no larger."""
    rate = _GUIDING_ROWS / max(len(trace.keys), 1)
    if trace.sample or rate > 1 / 4:
        return trace
    return sampled(replace(trace, raw_ids=None), rate, jobs)  # which keeps the tables' exact sizes


def kept_ids(table: str, ids: Array, rate: float) -> Array:
    """The positions of those of a table's IDs that a sample has."""
    keep = np.empty(len(ids), bool)
    _choose(np.array([_salt(table)]), np.zeros(len(ids), np.uint16), ids, _threshold(rate), keep)
    return np.flatnonzero(keep)


def check_not_empty(has_rows: bool, rate: float) -> None:
    if not has_rows:
        raise InputError(f"--sample {rate:g} keeps none of the rows; raise it, or leave it out")


def _salt(table: str) -> int:
    return zlib.crc32(table.encode(errors="surrogatepass"))


def _threshold(rate: float) -> int:
    return round(rate * 2**32)


@kernel
def _choose(salts: Array, row_tables: Array, ids: Array, threshold: int, keep: Array) -> None:
    for row in range(len(keep)):
        hashed = mix_pair(salts[row_tables[row]], ids[row])
        keep[row] = np.int64(hashed >> np.uint64(32)) < threshold
