"""What passes between a caller and the background thread for one step."""

from typing import Any

from ssdcache.arrays import Array
from ssdcache.rows.updating import RELEASED, new_marks
from ssdcache.runtime.directory import StepLookups
from ssdcache.threads import Outcome, Threads

Values = dict[str, Any]


class Fetch:
    """One prefetch of a step's rows, until they are unpinned. Each field has one writer."""

    # The background thread sets these before `ready`:
    lookups: StepLookups
    keys: Array  # of `lookups.rows`
    slots: Array  # likewise
    counters: Any

    def __init__(self, thread: Threads) -> None:
        # The background thread's:
        self.ready: Outcome[Values] = Outcome(thread)  # the metrics that are final by then
        self.ended: Outcome[Values] = Outcome(thread)  # all of them
        self.worker_metrics: Values = {}
        self.updates_marked = 0
        self.ending = False
        # The caller's:
        self.marks = new_marks()  # an array, so that the update kernel can use them
        self.updated: Array | None = None  # for each row; set before `marks` counts the update
        self.caller_metrics: Values = {}
        self.entered_ms = 0.0
        self.end_queued = False

    @property
    def over(self) -> bool:
        """Its rows may not be used: it was released, or it met a failure."""
        return bool(self.marks[RELEASED]) or self.ready.error is not None
