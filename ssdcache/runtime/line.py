"""The order of the steps in flight, and who must wait for whom.

A `Step` may use its rows only as the first in line. Those ahead of it either give way, and are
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

from ssdcache.errors import StateError
from ssdcache.runtime.ticket import Request, Ticket

_REMEDY = "or call release_steps() to give up the steps in flight"
# So many lookups' steps can be in flight. This bounds the pad, however many are left open.
OPEN_LOOKUPS = 4


@dataclass(eq=False)
class Claim:
    """A step's wish for its rows. It dies with the step, which is how a dropped one is noticed."""

    request: Request
    number: int
    gives_way: bool  # to any other, as the steps of a loop do
    of_lookup: bool = False
    ticket: Ticket | None = None
    entered_on: int | None = None  # the thread
    steps_before_entry: int = 0

    def gives_way_to(self, other: "Claim") -> bool:
        nested = self.entered_on == threading.get_ident() and (
            other.number >= self.steps_before_entry
        )
        return self.gives_way or nested or self.number >= other.number


class Line:
    """Used in a caller's turn. Each change is a single step, so an interrupt spoils nothing."""

    def __init__(self, release: Callable[[Ticket], None]) -> None:
        self.steps = 0
        self._release = release
        self._tickets: OrderedDict[Ticket, weakref.ref[Claim]] = OrderedDict()

    def new_claim(self, request: Request, in_loop: bool) -> Claim:
        self.steps += 1
        return Claim(request, self.steps - 1, in_loop)

    def new_lookup(self, request: Request) -> Claim:
        """First ends the steps that were dropped, and the oldest ones if too many pile up."""
        holders = {ticket: self._holder(ticket) for ticket in list(self._tickets)}
        piled = {ticket for ticket, holder in holders.items() if not holder or holder.of_lookup}
        for ticket, holder in holders.items():
            if holder and len(piled) < OPEN_LOOKUPS:
                break
            self._remove([ticket])
            piled.discard(ticket)
        self.steps += 1
        return Claim(request, self.steps - 1, gives_way=True, of_lookup=True)

    def entered(self) -> Claim | None:
        """The `Step` that is entered, unless it has given way."""
        holders = map(self._holder, list(self._tickets)[:1])
        return next((holder for holder in holders if holder and holder.entered_on), None)

    def join(self, ticket: Ticket, claim: Claim) -> None:
        self._tickets[ticket] = weakref.ref(claim)

    def make_first(self, claim: Claim) -> None:
        ahead = list(takewhile(lambda ticket: ticket is not claim.ticket, list(self._tickets)))
        for other in filter(None, map(self._holder, ahead)):
            if not other.gives_way_to(claim):
                raise StateError(
                    f"steps are entered in the order prefetched: end step {other.number} before "
                    f"you enter step {claim.number}, {_REMEDY}"
                )
        self._remove(ahead)

    def require_empty(self) -> None:
        for holder in filter(None, map(self._holder, list(self._tickets))):
            if not holder.of_lookup:
                raise StateError(f"step {holder.number} is in flight; end it first, {_REMEDY}")
        self.clear()

    def clear(self) -> None:
        self._remove(list(self._tickets))

    def _holder(self, ticket: Ticket) -> Claim | None:
        holder = self._tickets.get(ticket)
        return holder() if holder and not ticket.over else None

    def _remove(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self._release(ticket)
            self._tickets.pop(ticket, None)
