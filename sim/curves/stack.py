"""LRU stack depths: how many rows lie above a row, itself included, when its step starts.

Each use appends the row to a log and clears its old entry, so a row's depth is the weight of the
log from its entry on. A Fenwick tree over blocks of the log gives that in O(log n). A full log is
compacted, so memory follows the distinct rows.
"""

from typing import Any, NamedTuple

import numpy as np

from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.intrinsics import AHEAD, prefetch
from ssdcache.jit import inline, kernel

_BLOCK = 16
_STEPS_ROWS = 2**22
# One stack: where its log and its histogram lie in the shared arrays, and how full it is.
_STACK = np.dtype(
    [(name, np.int64) for name in ("start", "size", "head", "live", "first_bin", "unit")]
)


class Depths(NamedTuple):
    """`counts[i]` uses found their row at a depth in (unit * (i - 1), unit * i]. Bin 0 is cold."""

    counts: Array
    unit: int


class _Logs(NamedTuple):
    stacks: Array
    row_stacks: Array  # by row; empty if there is one stack
    row_weights: Array  # by row; empty if all are 1
    places: Array  # by row: its entry + 1, or 0
    owners: Array  # by entry
    weights: Array  # by entry; 0 once cleared
    tree: Array  # by full block
    histogram: Array


def stack_depths(
    trace: Trace, scored_from: int, *, by_table: bool, weights: Array | None = None
) -> list[Depths]:
    """One histogram, or one for each table. A sampled row stands for `weights[row]` rows."""
    row_stacks = trace.row_tables if by_table else trace.row_tables[:0]
    rows = np.array([t.distinct_rows for t in trace.tables] if by_table else [trace.distinct_rows])
    totals = rows
    if weights is not None:
        sums = np.bincount(row_stacks, weights, len(rows)) if by_table else [weights.sum()]
        totals = np.array(sums, np.int64)
    stacks = np.zeros(len(rows), _STACK)
    stacks["size"] = (2 * rows // _BLOCK + 1) * _BLOCK
    stacks["start"] = np.cumsum(stacks["size"]) - stacks["size"]
    stacks["unit"] = np.maximum(totals // np.maximum(4 * rows, 2**16), 1)
    bins = -(-totals // stacks["unit"]) + 1
    stacks["first_bin"] = np.cumsum(bins) - bins
    entries = int(stacks["size"].sum())
    logs = _Logs(
        stacks=stacks,
        row_stacks=row_stacks,
        row_weights=np.zeros(0, np.uint32) if weights is None else weights.astype(np.uint32),
        places=np.zeros(trace.distinct_rows, np.uint32 if entries < 2**32 else np.int64),
        owners=np.zeros(entries, np.uint32),
        weights=np.zeros(entries, np.uint32),
        tree=np.zeros(entries // _BLOCK, np.int64),
        histogram=np.zeros(int(bins.sum()), np.int64),
    )
    stride = max(_STEPS_ROWS // (trace.most_pinned(0) + 1), 1)
    for first in range(0, trace.steps, stride):
        _walk(logs, trace.rows, trace.starts[first : first + stride + 1], scored_from - first)
    parts = np.split(logs.histogram, stacks["first_bin"][1:])
    return [Depths(part, int(unit)) for part, unit in zip(parts, stacks["unit"], strict=True)]


@kernel
def _walk(logs: _Logs, rows: Array, starts: Array, scored_from: int) -> None:
    for step in range(len(starts) - 1):
        step_rows = rows[starts[step] : starts[step + 1]]
        # Hits come first, so every depth is taken before any row of the step moves.
        if step >= scored_from:
            for at in range(len(step_rows)):
                _look_ahead(logs, step_rows, at)
                _count(logs, step_rows[at])
        for at in range(len(step_rows)):
            _look_ahead(logs, step_rows, at)
            _move_to_top(logs, step_rows[at])


@inline
def _look_ahead(logs: _Logs, rows: Array, at: int) -> None:
    prefetch(logs.places, rows[min(at + 2 * AHEAD, len(rows) - 1)])
    prefetch(logs.weights, logs.places[rows[min(at + AHEAD, len(rows) - 1)]])


@inline
def _stack_of(logs: _Logs, row: int) -> Any:
    return logs.row_stacks[row] if len(logs.row_stacks) else 0


@inline
def _weight_of(logs: _Logs, row: int) -> Any:
    return np.int64(logs.row_weights[row] if len(logs.row_weights) else 1)


@inline
def _count(logs: _Logs, row: int) -> None:
    stack, weight = logs.stacks[_stack_of(logs, row)], _weight_of(logs, row)
    depth_bin = 0
    if logs.places[row]:
        entry = logs.places[row] - 1
        block_start, below = entry // _BLOCK * _BLOCK, 0
        for offset in range(_BLOCK):
            below += logs.weights[np.uint64(block_start + offset)] * (block_start + offset < entry)
        node = (entry - stack.start) // _BLOCK
        while node:
            below += logs.tree[np.uint64(stack.start // _BLOCK + node - 1)]
            node &= node - 1
        # The rows that a sampled one stands for lie, on average, half above it and half below.
        depth_bin = stack.live - below - weight // 2
        if stack.unit > 1:
            depth_bin = -(-depth_bin // stack.unit)
    logs.histogram[stack.first_bin + depth_bin] += weight


@inline
def _move_to_top(logs: _Logs, row: int) -> None:
    stack, weight = logs.stacks[_stack_of(logs, row)], _weight_of(logs, row)
    if logs.places[row]:
        entry = logs.places[row] - 1
        logs.weights[entry] = 0
        stack.live -= weight
        _add_to_block(logs, stack, (entry - stack.start) // _BLOCK, -weight)
    if stack.head == stack.size:
        used = stack.head
        stack.head = stack.live = 0
        for entry in range(stack.start, stack.start + used):
            if logs.weights[entry]:
                _append(logs, stack, logs.owners[entry], np.int64(logs.weights[entry]))
    _append(logs, stack, row, weight)


@inline
def _append(logs: _Logs, stack: Any, row: int, weight: int) -> None:
    entry = stack.start + stack.head
    logs.owners[entry], logs.weights[entry], logs.places[row] = row, weight, entry + 1
    stack.head += 1
    stack.live += weight
    if stack.head % _BLOCK == 0:
        # The block is full and joins the tree. Its node covers all that those below it do not.
        node = stack.head // _BLOCK
        covered, lower = stack.live, node & (node - 1)
        while lower:
            covered -= logs.tree[stack.start // _BLOCK + lower - 1]
            lower &= lower - 1
        logs.tree[stack.start // _BLOCK + node - 1] = covered


@inline
def _add_to_block(logs: _Logs, stack: Any, block: int, amount: int) -> None:
    node, full_blocks, base = block + 1, stack.head // _BLOCK, stack.start // _BLOCK - 1
    while node <= full_blocks:
        logs.tree[np.uint64(base + node)] += amount
        node += node & -node
