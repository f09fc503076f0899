"""When a row comes back, expects what stood in its place in the step that followed it then."""

import numpy as np

from sim.config.prefetchers import Prefetch
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel

# `history` remembers the last this many rows of past steps.
HISTORY_ROWS = 2**24


class History:
    unknown_keys = 0

    def __init__(self, trace: Trace, limit: int) -> None:
        self._trace = trace
        self._limit = limit
        self._last_seen = np.full(trace.distinct_rows, -1)  # as a position in the trace
        self._expected = np.empty(2 * trace.most_pinned(0) + limit, np.uint32)

    def extras(self, step: int) -> tuple[Array, int]:
        # Slicing off the future makes it plain that none of it is used.
        starts = self._trace.starts[: step + 2]
        count = _expect(self._trace.rows[: starts[-1]], starts, self._last_seen, self._expected)
        return self._expected[:count], self._limit


def create(trace: Trace, prefetch: Prefetch) -> History:
    return History(trace, min(prefetch.amount, trace.distinct_rows))


@kernel
def _expect(rows: Array, starts: Array, last_seen: Array, expected: Array) -> int:
    count = 0
    for position in range(starts[-2], starts[-1]):
        then = last_seen[rows[position]]
        last_seen[rows[position]] = position
        if then < max(position - HISTORY_ROWS, 0):
            continue
        low, high = 0, len(starts) - 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if starts[middle] <= then else (low, middle)
        # Steps differ in size, so a place in one maps to a stretch of the next.
        size, next_size = starts[low + 1] - starts[low], starts[low + 2] - starts[low + 1]
        place = then - starts[low]
        for follower in range(-(-place * next_size // size), -(-(place + 1) * next_size // size)):
            if count < len(expected):
                expected[count] = rows[starts[low + 1] + follower]
                count += 1
    return count
