"""When a row comes back, expects what stood in its place in the step that followed it then."""

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.planner.prefetchers import Prefetch, Seen

# `history` remembers the last this many rows of past steps.
HISTORY_ROWS = 2**24


class History:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._past = np.zeros(HISTORY_ROWS, np.uint32)  # a ring by position
        self._followers = np.zeros((0, 2), np.int64)  # by row: a first position, and an end
        self._before = np.zeros(0, np.uint32)
        self._position = self._largest = 0

    def extras(self, step: Seen) -> tuple[Array, int]:
        rows = step.rows.copy()
        if (more := len(step.keys) - len(self._followers)) > 0:
            self._followers = np.pad(self._followers, ((0, more), (0, 0)))
        self._largest = max(self._largest, len(rows))
        room = min(2 * self._largest + self._limit, len(rows) * self._largest, HISTORY_ROWS)
        expected = np.empty(room, np.uint32)
        count = _expect(self._before, rows, self._position, self._past, self._followers, expected)
        self._before, self._position = rows, self._position + len(rows)
        return expected[:count], self._limit


def create(prefetch: Prefetch) -> History:
    return History(prefetch.amount)


@kernel
def _expect(
    before: Array, rows: Array, start: int, past: Array, followers: Array, expected: Array
) -> int:
    for place, row in enumerate(rows):
        past[(start + place) % len(past)] = row
    # Steps differ in size, so a place in one maps to a stretch of the next.
    for place, row in enumerate(before):
        for end in range(2):
            followers[row, end] = start - (-(place + end) * len(rows) // len(before))
    count, oldest = 0, start + len(rows) - len(past)
    for row in rows:
        for position in range(max(followers[row, 0], oldest), followers[row, 1]):
            if count < len(expected):
                expected[count] = past[position % len(past)]
                count += 1
    return count
