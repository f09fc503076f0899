"""What a policy is: a `NamedTuple` of arrays, with some of the verbs of `Defaults`.

For each step the planner calls `hit` for every resident row, then `place` for the misses, then
`settle`. A fully associative policy leaves `place` alone and writes two more verbs:

    evict(self, incoming, ledger) -> row    forget an unpinned row; there always is one
    insert(self, row)                       take in a row; there always is room

With a view of coming steps, `evict` may be called several times for one `insert`, or not at all.

No decision may depend on how large a row's number is; `ledger.keys[row]` is its key. A number
stands for one key for good, unless the policy declares its `ghosts`. Then the live cache lends the
number of a row that it no longer `remembers` to another, and `insert` must reset what it kept.
"""

from typing import Any, NamedTuple, TypeVar

from ssdcache.arrays import Array
from ssdcache.jit.methods import inline_methods
from ssdcache.planner.ledger import Ledger
from ssdcache.planner.plan import Plan

_Class = TypeVar("_Class", bound=type)

NO_ROW = 2**32 - 1
ENDLESS_STEPS = 2**52  # more than any live cache comes to


class NextUses(NamedTuple):
    """What is known of a whole trace. Its steps count from 0."""

    next_steps: Array  # for each row of each step in turn: the step that next uses it
    steps: int  # which also stands for never


class Sizes(NamedTuple):
    """What sizes a policy's arrays.

    `rows` can grow. The policy is then created anew and each old array is copied to the start of
    its successor, so only arrays indexed by row may depend on it.
    """

    capacity: int
    rows: int
    next_uses: NextUses | None
    steps: int = ENDLESS_STEPS  # that there can be at most
    viewed: bool = False  # `ledger.coming` will have coming steps

    @property
    def most_resident(self) -> int:
        return min(self.capacity, self.rows)


class Defaults:
    def expect(self, row: int) -> None:
        """A hint that the row is about to be hit or inserted, so its state is worth prefetching."""

    def expect_hit(self, row: int) -> None:
        """A later hint, for a hit whose state says where more of it lies."""

    def tally(self, rows: Array, counts: Array) -> None:
        """A step begins: these are its distinct rows, and their lookups."""

    def evicts_pinned(self) -> Any:
        """Whether `place` may evict the step's own hits, which then go to the pad."""
        return False

    def bypasses(self) -> Any:
        """Whether the misses that `place` leaves out were refused, and are not conflicts."""
        return False

    def hit(self, row: int, ledger: Ledger) -> None:
        """A resident row is in the step."""

    def place(self: Any, plan: Plan, room: int, ledger: Ledger) -> None:
        """Move candidates to `plan.admitted`, and their victims to `plan.dropped`.

        `room` is how many of L1's entries are free or unpinned.
        """
        free = ledger.capacity - ledger.tally[0].resident_rows
        for at, row in enumerate(plan.candidates.listed()[:room]):
            self.expect(plan.candidates.ahead(at))
            if free:
                free -= 1
            else:
                plan.dropped.add(self.evict(row, ledger))
            self.insert(row)
            plan.admitted.add(row)

    def settle(self, rows: Array, ledger: Ledger) -> None:
        """The step, whose rows these are in order, has been placed."""

    def remembers(self, row: int) -> Any:
        """Whether a row that is not resident is still on a ghost list."""
        return False

    def trusted(self) -> Any:
        """If not, its victims are checked: a wrong one would spoil rows that are in use."""
        return True

    def forget_view(self) -> None:
        """The steps that were in view will not come."""


def policy(cls: _Class) -> _Class:
    """Give a policy the verbs that it leaves out, and make them all callable from kernels."""
    if not (cls.__module__.startswith("ssdcache.") or hasattr(cls, "trusted")):
        cls.trusted = lambda self: False  # type: ignore[attr-defined]
    for name, verb in vars(Defaults).items():
        if not hasattr(cls, name) and callable(verb):
            setattr(cls, name, verb)
    return inline_methods(cls)
