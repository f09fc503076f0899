"""The order of the steps in flight, and who must wait for whom.

A `Step` may use its rows only at the head of the queue. Those ahead of it are either preempted, and
fetched again if they are used again, or make it an error to enter that step.

The step of a `Lookup` uses its rows wherever it stands, which is safe because a row in use has one
buffer. But steps end in order, so it keeps its rows until all those ahead have given up theirs.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import StateError
from ssdcache.runtime.directory import StepLookups
from ssdcache.runtime.fetch import Fetch

_REMEDY = "or call release_steps() to give up the steps in flight"
# So many lookups' steps can be in flight. This bounds the pad, however many are left open.
OPEN_LOOKUPS = 4


@dataclass(eq=False)
class PinRequest:
    """Keeps a step's rows pinned. Only the step holds it, which is how a dropped one is noticed."""

    # Both are called on the background thread. The second finds the rows of predicted keys.
    resolve: Callable[[], StepLookups]
    rows_of: Callable[[Array], Array] | None = None  # None if nothing is predicted
    keys: Array | None = None  # as they were asked for; a replay has only rows
    cache: object = None  # which must not count as dropped while its step lives
    number: int = 0
    preemptible: bool = False  # by any other, as the steps of a loop are
    of_lookup: bool = False
    fetch: Fetch | None = None
    entered_on: int | None = None  # the thread
    steps_before_entry: int = 0

    def has_keys(self, keys: Array | None) -> bool:
        return keys is not None and self.keys is not None and np.array_equal(keys, self.keys)

    def preemptible_by(self, other: "PinRequest") -> bool:
        nested = self.entered_on == threading.get_ident() and (
            other.number >= self.steps_before_entry
        )
        return self.preemptible or nested or self.number >= other.number


class StepQueue:
    """Used under the engine's lock. Each change is one operation, so an interrupt spoils none."""

    def __init__(self, release: Callable[[Fetch], None]) -> None:
        self.steps = 0
        self._release = release
        self._fetches: OrderedDict[Fetch, weakref.ref[PinRequest]] = OrderedDict()

    def admit(self, request: PinRequest) -> None:
        """Give it the next number."""
        if request.of_lookup:
            self._limit_open_lookups()
        self.steps += 1
        request.number = self.steps - 1

    def entered(self) -> PinRequest | None:
        """The `Step` that is entered, unless it was preempted."""
        requests = map(self._request, list(self._fetches)[:1])
        return next((request for request in requests if request and request.entered_on), None)

    def append(self, fetch: Fetch, request: PinRequest) -> None:
        self._fetches[fetch] = weakref.ref(request)

    def make_first(self, request: PinRequest) -> None:
        ahead = list(takewhile(lambda fetch: fetch is not request.fetch, list(self._fetches)))
        for other in filter(None, map(self._request, ahead)):
            if not other.preemptible_by(request):
                raise StateError(
                    f"steps are entered in the order prefetched: end step {other.number} before "
                    f"you enter step {request.number}, {_REMEDY}"
                )
        self._remove(ahead)

    def require_empty(self) -> None:
        for request in filter(None, map(self._request, list(self._fetches))):
            if not request.of_lookup:
                raise StateError(f"step {request.number} is in flight; end it first, {_REMEDY}")
        self.clear()

    def clear(self) -> None:
        self._remove(list(self._fetches))

    def _limit_open_lookups(self) -> None:
        """Ends the steps that were dropped, and the oldest ones if too many pile up."""
        requests = {fetch: self._request(fetch) for fetch in list(self._fetches)}
        piled = {fetch for fetch, request in requests.items() if not request or request.of_lookup}
        for fetch, request in requests.items():
            if request and len(piled) < OPEN_LOOKUPS:
                break
            self._remove([fetch])
            piled.discard(fetch)

    def _request(self, fetch: Fetch) -> PinRequest | None:
        request = self._fetches.get(fetch)
        return request() if request and not fetch.over else None

    def _remove(self, fetches: list[Fetch]) -> None:
        for fetch in fetches:
            self._release(fetch)
            self._fetches.pop(fetch, None)
