"""Owns the planner's arrays, and grows them for a cache that meets its steps one at a time."""

from typing import Any

import numpy as np

from ssdcache.arrays import Array
from ssdcache.hashing import power_of_two
from ssdcache.ledger import DIRTY, new_ledger
from ssdcache.plan import Plan, new_plan
from ssdcache.planning import PlannerState, end_step, plan_step
from ssdcache.policies import PolicySpec
from ssdcache.policies.protocol import Layout

MAX_ADMIT_AFTER = 2**16 - 1


class Planner:
    """Turns steps into plans.

    Rows are positions in `keys`. With none given a directory lends the rows, and sets their keys.
    """

    def __init__(
        self,
        spec: PolicySpec,
        capacity: int,
        keys: Array | None = None,
        *,
        admit_after: int = 1,
        next_steps: Array | None = None,
    ) -> None:
        self.spec = spec
        self.lends_rows = keys is None
        keys = np.zeros(0, np.int64) if keys is None else keys
        self.state = PlannerState(
            policy=spec.create(Layout(capacity, len(keys), next_steps)),
            ledger=new_ledger(capacity, keys, admit_after),
            plan=new_plan(0),
            last_holds=np.zeros(1, np.int64),
        )

    @property
    def keys(self) -> Array:
        return self.state.ledger.keys

    @property
    def capacity(self) -> int:
        return self.state.ledger.capacity

    def tally(self, name: str) -> int:
        return int(self.state.ledger.tally[name][0])

    def plan(self, rows: Array, counts: Array, record: Any) -> Plan:
        self.reserve(len(rows), self.tally("planned") - self.tally("ended") + 1)
        plan_step(self.state, rows, counts, False, record)
        return self.state.plan

    def end(self, rows: Array, record: Any) -> Plan:
        end_step(self.state.ledger, self.state.plan, self.state.last_holds, rows, record)
        return self.state.plan

    def dirty_rows(self) -> Array:
        return np.flatnonzero(self.state.ledger.words & DIRTY)

    def mark_dirty(self, rows: Array) -> None:
        self.state.ledger.words[rows] |= DIRTY

    def mark_clean(self, rows: Array) -> None:
        self.state.ledger.words[rows] &= ~DIRTY

    def reserve(self, step_rows: int, steps_in_flight: int) -> None:
        """Make room for steps of that size, and for that many at once."""
        if step_rows >= len(self.state.plan.hits.items):
            self.state = self.state._replace(plan=new_plan(step_rows + step_rows // 4))
        old = self.state.last_holds
        if steps_in_flight > len(old):
            # Both sizes are powers of two, so repeating the ring keeps every step's entry in place.
            repeats = power_of_two(steps_in_flight) // len(old)
            self.state = self.state._replace(last_holds=np.tile(old, repeats))

    def grow(self, rows: int) -> None:
        """Allow rows up to that number. There must already be at least `capacity` of them."""
        policy = self.spec.create(Layout(self.capacity, rows, None))
        ledger = new_ledger(self.capacity, np.zeros(rows, np.int64), self.state.ledger.admit_after)
        if self.tally("planned"):
            _copy_into((policy, ledger), (self.state.policy, self.state.ledger))
        self.state = self.state._replace(policy=policy, ledger=ledger)


def _copy_into(larger: Any, smaller: Any) -> None:
    if isinstance(larger, tuple):
        for target, source in zip(larger, smaller, strict=True):
            _copy_into(target, source)
    elif isinstance(larger, np.ndarray):
        larger[: len(smaller)] = smaller
