"""Sources of extra rows. `extras(step)` is called once for each step, in order."""

from copy import deepcopy
from typing import Any

import numpy as np

from sim.config.prefetch import Prefetch
from sim.traces.trace import Trace
from ssdcache.arrays import Array, as_integers
from ssdcache.errors import Error
from ssdcache.jit.decorators import kernel

# `history` remembers the last this many rows of past steps.
HISTORY_ROWS = 2**24


class History:
    """When a row comes back, expects what stood in its place in the step that followed it then."""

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


class Custom:
    """A user's prefetcher. Only keys that occur somewhere in the trace can be fetched."""

    def __init__(self, trace: Trace, prefetcher: Any) -> None:
        self.unknown_keys = 0
        self._trace = trace
        self._prefetcher = deepcopy(prefetcher)
        self._rows = np.argsort(trace.keys).astype(np.uint32)
        self._keys = np.append(trace.keys[self._rows], np.iinfo(np.int64).max)

    def extras(self, step: int) -> tuple[Array, int]:
        present = self._trace.keys[self._trace.rows[self._trace.span(step)]]
        try:
            keys = as_integers("its keys", self._prefetcher.predict(present))
        except Exception as error:
            raise Error(f"the prefetcher {self._prefetcher.name} failed: {error!r}") from error
        places = np.searchsorted(self._keys, keys)
        known = (self._keys[places] == keys) & (places < len(self._rows))
        self.unknown_keys += len(keys) - int(known.sum())
        return self._rows[places[known]], len(keys)


def new_predictor(trace: Trace, prefetch: Prefetch) -> History | Custom | None:
    if prefetch.custom:
        return Custom(trace, prefetch.custom)
    limit = min(prefetch.history_rows, trace.distinct_rows)
    return History(trace, limit) if prefetch.history_rows else None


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
