"""What passes between a caller and the background thread for one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.runtime.directory import Lookups
from ssdcache.threads import Outcome, Threads

Values = dict[str, Any]


class Request(NamedTuple):
    """What to prefetch. Its functions are called on the background thread."""

    resolve: Callable[[], Lookups]
    predict: Callable[[], tuple[Array, int]] | None = None  # extra rows, and the most to take


class Prefetched(NamedTuple):
    """What the caller needs once a step's rows are ready."""

    lookups: Lookups
    keys: Array  # of `lookups.rows`
    slots: Array  # likewise
    values: Values  # the metrics that are final by now


class Ticket:
    """One stay of a step's rows in the cache. Each field has one writer."""

    def __init__(self, thread: Threads) -> None:
        # The caller's:
        self.updates = np.zeros(1, np.int64)
        self.measured: Values = {}
        self.released = np.zeros(1, bool)  # an array, so that the update kernel can look at it
        self.end_queued = False
        # The background thread's:
        self.ready: Outcome[Prefetched] = Outcome(thread)
        self.ended: Outcome[Values] = Outcome(thread)

    @property
    def over(self) -> bool:
        """Its rows may not be used: it was released, or its prefetch met a failure."""
        return bool(self.released[0]) or self.ready.error is not None
