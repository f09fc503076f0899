"""Shows the planner a loop's coming steps. The planner has one view, and loops take turns at it."""

from collections import deque
from collections.abc import Callable

from ssdcache.planner.planner import Planner
from ssdcache.runtime.directory import StepLookups

Resolve = Callable[[], StepLookups]


class Loop:
    """Its caller only appends to `coming`, and the background thread does the rest."""

    def __init__(self, view: int) -> None:
        self.view = view
        self.coming: deque[Resolve] = deque()
        self.begun = False


class ComingSteps:
    """Used on the background thread."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._owner: Loop | None = None
        self._latest: Loop | None = None
        self._shown: deque[tuple[Resolve, StepLookups]] = deque()

    def resolve(self, loop: Loop, resolve: Resolve) -> StepLookups:
        """A step that is fetched again has left the view, and leaves it as it is."""
        if resolve is not self._next_of(loop):
            return resolve()
        # Two loops that alternate would each show all their steps anew at every turn.
        if self._owner is not loop and (not (self._owner and loop.begun) or self._latest is loop):
            self.drop(self._owner)
            self._owner = loop
        loop.begun, self._latest = True, loop
        if self._owner is not loop:
            return loop.coming.popleft()()
        while loop.coming and len(self._shown) <= loop.view:
            own = loop.coming.popleft()
            lookups = own()
            if not self._shown and self._planner.has_room(len(lookups.rows)):
                return lookups  # it evicts nothing, so a view would only cost time
            self._shown.append((own, lookups))
            self._planner.announce(lookups.rows)
        _, lookups = self._shown.popleft()
        self._planner.advance(lookups.rows)
        return lookups

    def drop(self, loop: Loop | None) -> None:
        """Take its steps out of view, if they are in it."""
        if loop and loop is self._owner:
            loop.coming.extendleft(resolve for resolve, _ in reversed(self._shown))
            self._shown.clear()
            self._owner = None
            self._planner.drop_view()

    def clear(self) -> None:
        self.drop(self._owner)

    def _next_of(self, loop: Loop) -> Resolve | None:
        if loop is self._owner and self._shown:
            return self._shown[0][0]
        return loop.coming[0] if loop.coming else None
