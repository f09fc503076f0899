"""Runs the kernels on rows that steps hold, in a caller's turn.

A signal handler may displace a step at any moment. Each function then changes nothing and says so,
and its caller fetches the rows again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ssdcache.arrays import Array, aligned_zeros
from ssdcache.clock import now_ms
from ssdcache.errors import StateError
from ssdcache.rows import pooling
from ssdcache.rows.bags import Bags
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.rows.updating import Contribution, UpdateRecord, apply_gradients, route_gradients
from ssdcache.runtime.directory import positions_among
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.ticket import Prefetched, Ticket


class Held(NamedTuple):
    """Some keys, as positions among the distinct rows of an entered step."""

    ticket: Ticket
    rows: Prefetched
    positions: Array


def pooled(engine: Engine, held: Held, bags: Bags) -> Array | None:
    out = aligned_zeros(bags.shape, np.float32)
    pooling.pool(engine.buffers.slots, held.rows.slots, held.positions, bags, _scratch(engine), out)
    return out if _used(held.ticket) else None


def weight_gradients(engine: Engine, held: Held, bags: Bags, grads: Array) -> Array | None:
    out, scratch = np.empty(len(held.positions), np.float32), _scratch(engine)
    memory = engine.buffers.slots
    pooling.weight_gradients(memory, held.rows.slots, held.positions, bags, grads, scratch, out)
    return out if _used(held.ticket) else None


def updated(engine: Engine, gradients: Sequence[tuple[Held, Bags, Array]], lr: float) -> bool:
    """Take one optimizer step, in which a row's gradients add up across all the lookups."""
    store = engine.store
    store.require_writable()
    steps = {held.ticket: held.rows for held, _, _ in gradients}
    keys, slots, places = _distinct_rows(steps)
    contributions = [
        Contribution(
            places[held.ticket][held.positions] if held.ticket in places else held.positions,
            bags,
            grads,
        )
        for held, bags, grads in gradients
    ]
    for held, _, _ in gradients:
        _note_updated(held)
    marks = [ticket.marks for ticket in steps]
    in_time = apply_gradients(
        engine.buffers.slots,
        slots,
        keys,
        route_gradients(len(slots), contributions),
        OPTIMIZERS[store.shape.optimizer].rule(lr, int(store.updates[0]) + 1),
        UpdateRecord(store.updates, np.array([each.ctypes.data for each in marks]), marks[0]),
        store.seed,
        _scratch(engine),
    )
    if in_time and engine.closed:
        raise StateError("a signal handler closed the cache; this update may not be saved")
    for ticket in steps:
        _used(ticket)
    return in_time


def _note_updated(held: Held) -> None:
    """A lookup may have only some of its step's rows, and the others must stay clean."""
    if held.ticket.updated is None:
        held.ticket.updated = np.zeros(len(held.rows.keys), bool)
    whole = held.positions is held.rows.lookups.inverse
    held.ticket.updated[slice(None) if whole else held.positions] = True


def _distinct_rows(steps: dict[Ticket, Prefetched]) -> tuple[Array, Array, dict[Ticket, Array]]:
    """Their keys and slots: the first step's, then the others'. Also where those others' are."""
    (_, first), *others = steps.items()
    keys, slots, places = first.keys, first.slots, {}
    for ticket, rows in others:
        place = positions_among(keys, rows.keys)
        new = place < 0
        place[new] = len(keys) + np.arange(np.count_nonzero(new))
        places[ticket] = place.astype(np.uint32)
        keys = np.concatenate([keys, rows.keys[new]])
        slots = np.concatenate([slots, rows.slots[new]])
    return keys, slots, places


def _used(ticket: Ticket) -> bool:
    """Note the time, and say whether the step has held its rows until now."""
    if ticket.over:
        return False
    ticket.measured["compute_duration_ms"] = now_ms() - ticket.entered_ms
    return True


def _scratch(engine: Engine) -> Array:
    return aligned_zeros((engine.store.shape.dim,), np.float32)
