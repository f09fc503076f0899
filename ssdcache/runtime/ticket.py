"""What passes between a caller and the background thread for one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ssdcache.arrays import Array
from ssdcache.rows.updating import RELEASED, new_marks
from ssdcache.runtime.directory import Lookups
from ssdcache.threads import Outcome, Threads

Values = dict[str, Any]


class Request(NamedTuple):
    """What to prefetch. Its functions are called on the background thread."""

    resolve: Callable[[], Lookups]
    predict: Callable[[], tuple[Array, int]] | None = None  # extra rows, and the most to take
    keys: Array | None = None  # as they were asked for; a replay has only rows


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
        self.marks = new_marks()  # an array, so that the update kernel can use them
        self.updated: Array | None = None  # for each of its rows; set before the update counts
        self.measured: Values = {}
        self.entered_ms = 0.0
        self.end_queued = False
        # The background thread's:
        self.ready: Outcome[Prefetched] = Outcome(thread)
        self.ended: Outcome[Values] = Outcome(thread)

    @property
    def over(self) -> bool:
        """Its rows may not be used: it was released, or its prefetch met a failure."""
        return bool(self.marks[RELEASED]) or self.ready.error is not None
