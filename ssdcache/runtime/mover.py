"""Carries plans out: moves rows between the store, L2 and their buffers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.clock import now_ms
from ssdcache.jit.scattered import take
from ssdcache.planner.ledger import DIRTY, IN_L2, IN_PAD, RESIDENT
from ssdcache.planner.plan import Plan
from ssdcache.planner.planner import Planner
from ssdcache.rows.buffers import Buffers
from ssdcache.runtime.l2_rows import exchange
from ssdcache.store.store import Piece, Store


class Moved(NamedTuple):
    rows_found: int
    read_duration_ms: float
    l2_duration_ms: float


class Mover:
    """Used from one thread at a time. A dirty row is always cached, pending or stored."""

    def __init__(
        self, planner: Planner, store: Store, buffers: Buffers, initial: Callable[[Array], Array]
    ) -> None:
        self.store = store
        self.buffers = buffers
        self._planner = planner
        self._initial = initial
        self._l2_rows = buffers.new_rows(planner.most_held(planner.l2.capacity))
        self._slot_of = np.zeros(0, np.uint32)
        self._pending_writes: deque[Piece] = deque()

    def slots(self, rows: Array) -> Array:
        return take(self._slot_of, rows)

    def carry_out(self, plan: Plan) -> Moved:
        """Free the dropped rows' buffers and fill the new ones. Writes are left pending."""
        if len(self._slot_of) < len(self._planner.keys):
            self._slot_of = np.resize(self._slot_of, len(self._planner.keys))
        if self._planner.l2.capacity:
            return self._carry_out_with_l2(plan)
        self._queue_write(plan.writes.listed())
        self.buffers.release(self._slot_of[plan.dropped.listed()])
        return Moved(*self._read(plan.reads.listed()), 0.0)

    def write(self) -> None:
        """Send the pending writes. A batch that fails stays pending."""
        while self._pending_writes:
            self.store.write(*self._pending_writes[0])
            self._pending_writes.popleft()

    def flush(self) -> int:
        """Make every dirty row durable. Returns how many were still in memory."""
        self.write()
        for piece in self.unsaved():
            self.store.write(*piece)
        self.store.sync()
        dirty = self._planner.dirty_rows()
        self._planner.mark_clean(dirty)
        return len(dirty)

    def unsaved(self) -> Iterator[Piece]:
        """The rows that are newer than the store's. Of two copies, the later is the newer."""
        yield from self._pending_writes
        dirty, keys = self._by_key(self._planner.dirty_rows())
        for part in self.store.pieces(len(dirty)):
            rows = dirty[part]
            in_l1 = self._planner.states[rows] & DIRTY != 0
            values = self.buffers.copy_out(self._slot_of[rows[in_l1]])
            if self._planner.l2.capacity:
                # L1's copy is the newer. L2's must follow it, since a flush leaves both clean.
                self._overwrite_l2(rows[in_l1], values)
                newer, values = values, self._l2_rows[self._planner.l2.slots[rows]]
                values[in_l1] = newer
            yield keys[part], values

    def clear(self) -> None:
        """Drop every row, saved or not. The memory is kept for the next ones."""
        self._planner.clear()
        self._pending_writes.clear()
        self.buffers.release_all()
        self._take_the_stores_shape()

    def reload(self) -> None:
        """Read every cached row again, from a store that was flushed and then rewritten."""
        self._take_the_stores_shape()
        rows, keys = self._by_key(
            np.flatnonzero(self._planner.states & (RESIDENT | IN_PAD | IN_L2))
        )
        for part in self.store.pieces(len(rows)):
            self._overwrite(rows[part], self.fetch(keys[part]))

    def fetch(self, keys: Array) -> Array:
        """What the store holds for sorted keys, without passing it through the cache."""
        rows = self._initial(keys)
        for found, values in self.store.read(keys):
            rows[found] = values
        return rows

    def peek(self, keys: Array, rows: Array) -> Array:
        """The same, with what is newer in memory. `rows` are the keys' numbers, or -1."""
        states, values = np.zeros(len(keys), np.int64), self.buffers.new_rows(len(keys))
        states[rows >= 0] = self._planner.states[rows[rows >= 0]]
        held = states & (RESIDENT | IN_PAD) != 0
        values[held] = self.buffers.copy_out(self._slot_of[rows[held]])
        if (behind := ~held & (states & IN_L2 != 0)).any():
            values[behind] = self._l2_rows[self._planner.l2.slots[rows[behind]]]
        if (stored := ~(held | behind)).any():
            values[stored] = self.fetch(keys[stored])
        return values

    def load(
        self, pieces: Iterable[Piece], find: Callable[[Array], Array], check: Callable[[], None]
    ) -> None:
        """Import rows into the store, and over their copies in memory. `find` is a directory's."""
        cached: list[tuple[Array, Array]] = []

        def noted() -> Iterator[Piece]:
            for keys, values in pieces:
                rows = find(keys)
                cached.append((rows[rows >= 0], values[rows >= 0]))
                yield keys, values
                check()

        def refresh() -> None:
            for rows, values in cached:
                self._overwrite(rows, values)
                self._planner.mark_clean(rows)

        self.store.load(noted(), refresh)

    def _carry_out_with_l2(self, plan: Plan) -> Moved:
        started = now_ms()
        moves, reads = self._planner.l2_plan, plan.reads.listed()
        leaving = self._slot_of[plan.dropped.listed()]
        left = self.buffers.copy_out(leaving)
        self.buffers.release(leaving)
        hits = moves.hits.listed()
        slots = self._slot_of[hits] = self.buffers.allocate(len(hits))
        self.buffers.copy_in(slots, self._l2_rows[moves.hit_slots.listed()])
        try:
            found, read_ms = self._read(reads)
        finally:
            # Even if the read failed: the plan has already moved the dirty rows to L2.
            incoming = np.concatenate([self.buffers.copy_out(self._slot_of[reads]), left])
            displaced = exchange(self._l2_rows, moves, incoming)
            # A row can be displaced twice in a step, and then the later copy is the newer.
            keys, last = np.unique(
                self._planner.keys[moves.writes.listed()[::-1]], return_index=True
            )
            self._pending_writes.append((keys, displaced[::-1][last]))
        return Moved(found, read_ms, now_ms() - started - read_ms)

    def _read(self, wanted: Array) -> tuple[int, float]:
        if not len(wanted):
            return 0, 0.0
        started = now_ms()
        rows, keys = self._by_key(wanted)
        slots = self._slot_of[rows] = self.buffers.allocate(len(rows))
        absent = np.ones(len(rows), bool)
        for found, values in self.store.read(keys):
            self.buffers.copy_in(slots[found], values)
            absent[found] = False
        if absent.any():
            self.buffers.copy_in(slots[absent], self._initial(keys[absent]))
        return len(rows) - int(absent.sum()), now_ms() - started

    def _take_the_stores_shape(self) -> None:
        if self.buffers.shape != self.store.shape:
            self.buffers.reshape(self.store.shape)
            self._l2_rows = self.buffers.new_rows(len(self._l2_rows))

    def _overwrite(self, rows: Array, values: Array) -> None:
        held = self._planner.states[rows] & (RESIDENT | IN_PAD) != 0
        self.buffers.copy_in(self._slot_of[rows[held]], values[held])
        self._overwrite_l2(rows, values)

    def _overwrite_l2(self, rows: Array, values: Array) -> None:
        held = self._planner.states[rows] & IN_L2 != 0
        self._l2_rows[self._planner.l2.slots[rows[held]]] = values[held]

    def _queue_write(self, rows: Array) -> None:
        if len(rows):
            rows, keys = self._by_key(rows)
            self._pending_writes.append((keys, self.buffers.copy_out(self._slot_of[rows])))

    def _by_key(self, rows: Array) -> tuple[Array, Array]:
        keys = self._planner.keys[rows]
        order = np.argsort(keys)
        return rows[order], keys[order]
