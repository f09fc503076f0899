"""LRU stack depths: how many rows lie above a row, itself included, when its step starts.

Each use appends the row to a log and clears its old entry, so a row's depth is the count of live
entries from its own on. A bit marks each live entry, and levels of sums over groups of 16 words
give that count in O(log n). A full log is compacted, so memory follows the distinct rows.
"""

from typing import Any, NamedTuple

import numpy as np

from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.intrinsics import AHEAD, GROUP, count_bits, prefetch, sum_first, trailing_zeros

_MOST_LEVELS = 10
_WORD, _WORD_BITS = 64, 6
_ENTRIES_FOR_A_ROW = 3  # the more, the rarer compaction is
_STEPS_ROWS = 2**22
# One stack: where its words and its histogram lie in the shared arrays, and how full it is.
# `start` and `size` are in words, and `head` in entries.
_STACK = np.dtype([(name, np.int64) for name in ("start", "size", "head", "live", "first_bin")])


class _Logs(NamedTuple):
    stacks: Array
    row_stacks: Array  # by row; empty if there is one stack
    places: Array  # by row: its entry + 1, or 0
    entry_rows: Array  # by entry
    words: Array
    sums: Array  # for each stack: the live entries of each full word, then each level of sums
    histogram: Array
    bins: Array  # scratch, for one step


def stack_depths(
    trace: Trace, scored_from: int, groups: tuple[Array, int] | None = None
) -> list[Array]:
    """How many uses found their row at each depth, where 0 stands for a first use.

    There is one such histogram, or one for each group, given each row's and their number.
    """
    row_stacks, count = groups or (trace.row_tables[:0], 1)
    rows = np.bincount(row_stacks, minlength=count) if groups else np.array([trace.distinct_rows])
    stacks = np.zeros(len(rows), _STACK)
    stacks["size"] = (_ENTRIES_FOR_A_ROW * rows // _WORD // GROUP + 1) * GROUP
    # The levels above add a fifteenth, and each is rounded up to a whole group.
    room = stacks["size"] + (stacks["size"] // (GROUP * (GROUP - 1)) + _MOST_LEVELS) * GROUP
    stacks["start"] = np.cumsum(room) - room
    bins = rows + 1
    stacks["first_bin"] = np.cumsum(bins) - bins
    words = int(room.sum())
    logs = _Logs(
        stacks=stacks,
        row_stacks=row_stacks,
        places=np.zeros(trace.distinct_rows, np.uint32 if words * _WORD < 2**32 else np.int64),
        entry_rows=np.empty(words * _WORD, np.uint32),
        words=np.zeros(words, np.uint64),
        sums=np.zeros(words, np.uint32),
        histogram=np.zeros(int(bins.sum()), np.int64),
        bins=np.zeros(trace.most_pinned(0), np.uint64),
    )
    stride = max(_STEPS_ROWS // (trace.most_pinned(0) + 1), 1)
    for first in range(0, trace.steps, stride):
        _walk(logs, trace.rows, trace.starts[first : first + stride + 1], scored_from - first)
    return np.split(logs.histogram, stacks["first_bin"][1:])


@kernel
def _walk(logs: _Logs, rows: Array, starts: Array, scored_from: int) -> None:
    for step in range(len(starts) - 1):
        step_rows = rows[starts[step] : starts[step + 1]]
        # Hits come first, so every depth is taken before any row of the step moves.
        if step >= scored_from:
            for at in range(len(step_rows)):
                _look_ahead(logs, step_rows, at)
                logs.bins[at] = _bin_of(logs, step_rows[at])
            # Apart from the search, whose result would otherwise wait on a cache miss every time.
            for at in range(len(step_rows)):
                prefetch(logs.histogram, logs.bins[min(at + 2 * AHEAD, len(step_rows) - 1)])
                logs.histogram[logs.bins[at]] += 1
        for at in range(len(step_rows)):
            _look_ahead(logs, step_rows, at)
            _move_to_top(logs, step_rows[at])


@inline
def _look_ahead(logs: _Logs, rows: Array, at: int) -> None:
    row = rows[np.uint64(min(at + 2 * AHEAD, len(rows) - 1))]
    prefetch(logs.places, row)
    if len(logs.row_stacks):
        prefetch(logs.row_stacks, row)
    word = logs.places[rows[np.uint64(min(at + AHEAD, len(rows) - 1))]] >> _WORD_BITS
    prefetch(logs.words, word)
    prefetch(logs.sums, word)


@inline
def _stack_of(logs: _Logs, row: int) -> Any:
    return logs.stacks[np.uint64(logs.row_stacks[row] if len(logs.row_stacks) else 0)]


@inline
def _bit(entry: Any) -> np.uint64:
    return np.uint64(1) << np.uint64(entry & (_WORD - 1))


@inline
def _bin_of(logs: _Logs, row: int) -> Any:
    stack = _stack_of(logs, row)
    depth = 0
    if logs.places[row]:
        entry = np.int64(logs.places[row]) - 1
        below = count_bits(
            logs.words[np.uint64(entry >> _WORD_BITS)] & (_bit(entry) - np.uint64(1))
        )
        at, level, size = (entry >> _WORD_BITS) - stack.start, stack.start, stack.size
        while size:
            below += sum_first(logs.sums, level + (at & -GROUP), at & (GROUP - 1))
            at, level, size = at // GROUP, level + size, _size_above(size)
        depth = stack.live - below
    return stack.first_bin + depth


@inline
def _move_to_top(logs: _Logs, row: int) -> None:
    stack = _stack_of(logs, row)
    if logs.places[row]:
        entry = np.int64(logs.places[row]) - 1
        word = entry >> _WORD_BITS
        logs.words[np.uint64(word)] ^= _bit(entry)
        stack.live -= 1
        if word - stack.start < stack.head >> _WORD_BITS:
            _add(logs, stack, word - stack.start, -1)
    if stack.head == stack.size * _WORD:
        _compact(logs, stack)
    _append(logs, stack, row)


@inline
def _append(logs: _Logs, stack: Any, row: int) -> None:
    """No entry lies above the last word, so that is added to the sums only once it is full."""
    entry = stack.start * _WORD + stack.head
    word = np.uint64(entry >> _WORD_BITS)
    logs.entry_rows[np.uint64(entry)], logs.places[row] = row, entry + 1
    logs.words[word] |= _bit(entry)
    stack.live += 1
    stack.head += 1
    if stack.head & (_WORD - 1) == 0:
        _add(logs, stack, np.int64(word) - stack.start, count_bits(logs.words[word]))


@inline
def _add(logs: _Logs, stack: Any, at: int, change: int) -> None:
    level, size = stack.start, stack.size
    while size:
        logs.sums[np.uint64(level + at)] += change
        at, level, size = at // GROUP, level + size, _size_above(size)


@kernel
def _compact(logs: _Logs, stack: Any) -> None:
    level, size = stack.start, stack.size
    while size:
        for at in range(level, level + size):
            logs.sums[at] = 0
        level, size = level + size, _size_above(size)
    stack.head = stack.live = 0
    for word in range(stack.start, stack.start + stack.size):
        live, logs.words[word] = logs.words[word], 0
        while live:
            _append(logs, stack, logs.entry_rows[word * _WORD + np.int64(trailing_zeros(live))])
            live &= live - np.uint64(1)


@inline
def _size_above(size: int) -> int:
    """The next level's entries, in whole groups; 0 above the top."""
    return (size + GROUP * GROUP - 1) // (GROUP * GROUP) * GROUP if size > GROUP else 0
