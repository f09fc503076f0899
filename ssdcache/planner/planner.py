"""Owns the planner's arrays, and grows them for a cache that meets its steps one at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.jit.hashing import power_of_two
from ssdcache.jit.registers import borrow, give_back
from ssdcache.jit.scattered import set_bits
from ssdcache.planner.kernels import PlannerState, end_step, plan_extras, plan_step
from ssdcache.planner.l2 import L2, L2Plan, new_l2, new_l2_plan, plan_l2
from ssdcache.planner.ledger import DIRTY, L2_DIRTY, Ledger, new_ledger
from ssdcache.planner.plan import Plan, new_plan
from ssdcache.planner.policies import TTL, PolicySpec
from ssdcache.planner.policies.protocol import ENDLESS_STEPS, NextUses, Sizes
from ssdcache.planner.prefetchers import Prefetch, Seen, lookahead
from ssdcache.planner.view import View, with_room

_NO_VIEW = lookahead(1)


class Planner:
    """Turns steps into plans. Where there is an L2, `l2_plan` goes with each plan.

    Rows are positions in `keys`. With none given a directory lends the rows, and sets their keys.
    """

    def __init__(
        self,
        spec: PolicySpec,
        capacity: int,
        keys: Array | None = None,
        *,
        prefetch: Prefetch = _NO_VIEW,
        l2_rows: int = 0,
        l2_writes_clean: bool = False,
        admit_after: int = 1,
        next_uses: NextUses | None = None,
        steps: int = ENDLESS_STEPS,
    ) -> None:
        self.spec, self.prefetch = spec, prefetch
        self._predictor = prefetch.predictor()
        self._viewed = bool(prefetch.view or prefetch.guides)
        self.lends_rows = keys is None
        keys = np.zeros(0, np.int64) if keys is None else keys
        self.state = PlannerState(
            policy=spec.create(Sizes(capacity, len(keys), next_uses, steps, self._viewed)),
            ledger=new_ledger(capacity, keys, admit_after, self._viewed, spec == TTL),
            plan=new_plan(0),
            unpin_counts=np.zeros(1, np.int64),
        )
        self.l2 = new_l2(l2_rows, len(keys), l2_writes_clean)
        self.l2_plan = new_l2_plan(0)

    @property
    def keys(self) -> Array:
        return self.state.ledger.keys

    @property
    def states(self) -> Array:
        return self.state.ledger.states

    @property
    def capacity(self) -> int:
        return self.state.ledger.capacity

    @property
    def view(self) -> View:
        return self.state.ledger.coming

    @property
    def ghosts(self) -> int | None:
        return self.prefetch.ghosts(self.spec)

    def most_held(self, capacity: int) -> int:
        """By a tier of that capacity: a trace may have fewer rows."""
        return capacity if self.lends_rows else min(capacity, len(self.keys))

    def has_room(self, rows: int) -> bool:
        """Whether so many could all enter without an eviction, whichever they are."""
        spec = self.spec
        may_have_sets = spec.file or spec.set_rows > 1 or "bucket" in spec.parameters
        return not may_have_sets and self.tally("resident_rows") + rows <= self.capacity

    def tally(self, name: str) -> int:
        return int(self.state.ledger.tally[name][0])

    def plan(self, rows: Array, counts: Array, record: Any) -> Plan:
        self.reserve(len(rows), self.tally("planned") - self.tally("ended") + 1)
        _plan_step(self.state, rows, counts, record)
        return self._through_l2(record)

    def predict(self, rows: Array, rows_of: Callable[[Array], Array], record: Any) -> None:
        """Plan what the prefetcher adds to the step that was just planned, as far as L1 goes."""
        assert self._predictor
        seen = Seen(rows, self.state.plan.misses.listed(), self.keys, rows_of, self._keep)
        extras, limit = self._predictor.extras(seen)
        self.reserve(min(len(extras), limit), 1)
        plan_extras(self.state, extras, limit, record)

    def plan_extras(self, rows: Array, rows_of: Callable[[Array], Array], record: Any) -> Plan:
        self.predict(rows, rows_of, record)
        return self._through_l2(record)

    def announce(self, rows: Array) -> None:
        """A step comes into view. Call `advance` before it is planned."""
        self.reserve_view(len(rows))
        _announce(self.view, rows)

    def advance(self, rows: Array) -> None:
        _advance(self.view, rows)

    def drop_view(self) -> None:
        """The steps in view will not come."""
        ends = self.view.ends
        if ends["rows"][0]:
            ends["head"], ends["rows"] = ends["tail"], 0
            _forget_view(self.state.policy)

    def end(self, rows: Array, record: Any) -> Plan:
        _end_step(self.state.ledger, self.state.plan, self.state.unpin_counts, rows, record)
        return self._through_l2(record)

    def dirty_rows(self) -> Array:
        return np.flatnonzero(self.states & (DIRTY | L2_DIRTY))

    def mark_dirty(self, rows: Array) -> None:
        set_bits(self.states, rows, DIRTY)

    def mark_clean(self, rows: Array) -> None:
        self.states[rows] &= ~(DIRTY | L2_DIRTY)

    def reserve(self, step_rows: int, steps_in_flight: int) -> None:
        """Make room for steps of that size, and for that many at once."""
        if step_rows >= len(self.state.plan.hits.items):
            room = step_rows + step_rows // 4
            self.state = self.state._replace(plan=new_plan(room))
            self.l2_plan = new_l2_plan(room if self.l2.capacity else 0)
        old = self.state.unpin_counts
        if steps_in_flight > len(old):
            # Both sizes are powers of two, so repeating the ring keeps every step's entry in place.
            repeats = power_of_two(steps_in_flight) // len(old)
            self.state = self.state._replace(unpin_counts=np.tile(old, repeats))

    def reserve_view(self, positions: int) -> None:
        if (view := with_room(self.view, positions)) is not self.view:
            self.state = self.state._replace(ledger=self.state.ledger._replace(coming=view))

    def grow(self, rows: int) -> None:
        """Allow rows up to that number, which must never be below either tier's capacity."""
        policy, ledger, l2 = self._empty(rows)
        if len(self.keys):
            ledger = ledger._replace(coming=ledger.coming._replace(gaps=self.view.gaps))
            _copy_into((policy, ledger, l2), (self.state.policy, self.state.ledger, self.l2))
        self.state, self.l2 = self.state._replace(policy=policy, ledger=ledger), l2

    def clear(self) -> None:
        """Forget every row that was lent. No step may be in flight."""
        policy, ledger, self.l2 = self._empty(0)
        self.state = self.state._replace(policy=policy, ledger=ledger)
        self._predictor = self.prefetch.predictor()

    def _keep(self, rows: Array) -> None:
        self.drop_view()
        self.announce(rows)

    def _empty(self, rows: int) -> tuple[Any, Ledger, L2]:
        keys, admit_after = np.zeros(rows, np.int64), self.state.ledger.admit_after
        return (
            self.spec.create(Sizes(self.capacity, rows, None, viewed=self._viewed)),
            new_ledger(self.capacity, keys, admit_after, self._viewed, self.spec == TTL),
            new_l2(self.l2.capacity, rows, self.l2.writes_clean),
        )

    def _through_l2(self, record: Any) -> Plan:
        if self.l2.capacity:
            _plan_l2(self.l2, self.state.ledger, self.state.plan, self.l2_plan, record)
        return self.state.plan


@kernel
def _plan_step(state: PlannerState, rows: Array, counts: Array, record: Any) -> None:
    own = borrow(state)
    plan_step(own, rows, counts, False, record)
    give_back(own, state)


@kernel
def _end_step(ledger: Ledger, plan: Plan, unpin_counts: Array, rows: Array, record: Any) -> None:
    end_step(ledger, plan, unpin_counts, rows, record)


@kernel
def _plan_l2(l2: L2, ledger: Ledger, plan: Plan, moves: L2Plan, record: Any) -> None:
    plan_l2(l2, ledger, plan, moves, record)


@kernel
def _announce(view: View, rows: Array) -> None:
    view.announce(rows)


@kernel
def _advance(view: View, rows: Array) -> None:
    view.advance(rows)


@kernel
def _forget_view(policy: Any) -> None:
    policy.forget_view()


def _copy_into(larger: Any, smaller: Any) -> None:
    if isinstance(larger, tuple):
        for target, source in zip(larger, smaller, strict=True):
            _copy_into(target, source)
    elif isinstance(larger, np.ndarray):
        larger[: len(smaller)] = smaller
