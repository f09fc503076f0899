"""Carries plans out: moves rows between the store and their buffers."""

from collections import deque
from collections.abc import Callable

import numpy as np

from ssdcache.arrays import Array
from ssdcache.buffers import Buffers
from ssdcache.ledger import RESIDENT
from ssdcache.plan import Plan
from ssdcache.planner import Planner
from ssdcache.store.store import Store


class Mover:
    """Used from one thread at a time. A dirty row is always in a buffer, in hand or stored."""

    def __init__(
        self, planner: Planner, store: Store, buffers: Buffers, initial: Callable[[Array], Array]
    ) -> None:
        self.store = store
        self.buffers = buffers
        self._planner = planner
        self._initial = initial
        self._slot_of = np.zeros(0, np.uint32)
        self._in_hand: deque[tuple[Array, Array]] = deque()

    def slots(self, rows: Array) -> Array:
        return self._slot_of[rows]

    def vacate(self, plan: Plan) -> None:
        """Free the buffers of the dropped rows, and take the dirty ones in hand for `write`."""
        self._take_in_hand(plan.writes.listed())
        self.buffers.release(self._slot_of[plan.dropped.listed()])

    def read(self, plan: Plan) -> int:
        """Give the plan's reads their buffers and fill them. Returns how many the store had."""
        if len(self._slot_of) < len(self._planner.keys):
            self._slot_of = np.resize(self._slot_of, len(self._planner.keys))
        rows, keys = self._by_key(plan.reads.listed())
        slots = self._slot_of[rows] = self.buffers.allocate(len(rows))
        absent = np.ones(len(rows), bool)
        for found, values in self.store.read(keys):
            self.buffers.copy_in(slots[found], values)
            absent[found] = False
        if absent.any():
            self.buffers.copy_in(slots[absent], self._initial(keys[absent]))
        return len(rows) - int(absent.sum())

    def write(self) -> None:
        while self._in_hand:
            self.store.write(*self._in_hand[0])
            self._in_hand.popleft()

    def flush(self) -> int:
        """Make every dirty row durable. Returns how many were still in buffers."""
        self.write()
        dirty, _ = self._by_key(self._planner.dirty_rows())
        for part in self.store.pieces(len(dirty)):
            self._take_in_hand(dirty[part])
            self.write()
        self.store.sync()
        self._planner.mark_clean(dirty)
        return len(dirty)

    def fetch(self, keys: Array) -> Array:
        """What the store holds for sorted keys, without passing it through the cache."""
        rows = self._initial(keys)
        for found, values in self.store.read(keys):
            rows[found] = values
        return rows

    def refresh(self, rows: Array, values: Array) -> None:
        """Overwrite those of `rows` that are resident with what was just stored. -1 is no row."""
        resident = rows >= 0
        resident[resident] = self._planner.state.ledger.words[rows[resident]] & RESIDENT != 0
        self.buffers.copy_in(self._slot_of[rows[resident]], values[resident])
        self._planner.mark_clean(rows[resident])

    def _take_in_hand(self, rows: Array) -> None:
        if len(rows):
            rows, keys = self._by_key(rows)
            self._in_hand.append((keys, self.buffers.copy_out(self._slot_of[rows])))

    def _by_key(self, rows: Array) -> tuple[Array, Array]:
        keys = self._planner.keys[rows]
        order = np.argsort(keys)
        return rows[order], keys[order]
