"""Runs the kernels on rows that steps hold, under the engine's lock.

A lookup's keys are given as positions among the distinct rows of an entered fetch.

A signal handler may preempt a step at any moment. Each function then changes nothing and says so,
and its caller fetches the rows again.
"""

from collections.abc import Sequence

import numpy as np

from ssdcache.arrays import Array, aligned_zeros
from ssdcache.clock import now_ms
from ssdcache.rows import pooling
from ssdcache.rows.bags import Bags
from ssdcache.rows.regions import scales_of
from ssdcache.rows.updating import (
    Contribution,
    Update,
    UpdateRecord,
    apply_gradients,
    route_gradients,
)
from ssdcache.runtime.directory import positions_among
from ssdcache.runtime.engine import Engine
from ssdcache.runtime.fetch import Fetch


def pooled(engine: Engine, fetch: Fetch, positions: Array, bags: Bags) -> Array | None:
    out = aligned_zeros(bags.shape, np.float32)
    if (scales := scales_of(engine.store.regions, fetch.keys)) is not None:
        bags = bags._replace(weights=scales[positions] * (bags.weights if len(bags.weights) else 1))
    pooling.pool(engine.buffers.slots, fetch.slots, positions, bags, _scratch(engine), out)
    return out if _used(fetch) else None


def weight_gradients(engine: Engine, fetch: Fetch, gradient: Contribution) -> Array | None:
    out, scratch = np.empty(len(gradient.positions), np.float32), _scratch(engine)
    pooling.weight_gradients(engine.buffers.slots, fetch.slots, *gradient, scratch, out)
    if (scales := scales_of(engine.store.regions, fetch.keys)) is not None:
        out *= scales[gradient.positions]
    return out if _used(fetch) else None


def updated(
    engine: Engine, gradients: Sequence[tuple[Fetch, Contribution]], update: Update
) -> bool:
    """Take one optimizer step, in which a row's gradients add up across all the lookups."""
    store = engine.store
    store.require_writable()
    fetches = list(dict.fromkeys(fetch for fetch, _ in gradients))
    keys, slots, places = _distinct_rows(fetches)
    contributions = []
    for fetch, each in gradients:
        _note_updated(fetch, each.positions)
        moved = fetch in places
        contributions.append(
            each._replace(positions=places[fetch][each.positions]) if moved else each
        )
    marks = [fetch.marks for fetch in fetches]
    in_time = apply_gradients(
        engine.buffers.slots,
        slots,
        keys,
        route_gradients(len(slots), contributions),
        update,
        UpdateRecord(store.updates, np.array([each.ctypes.data for each in marks]), marks[0]),
        store.seed,
        _scratch(engine),
    )
    for fetch in fetches:
        _used(fetch)
    return in_time


def _note_updated(fetch: Fetch, positions: Array) -> None:
    """A lookup may have only some of its step's rows, and the others must stay clean."""
    if fetch.updated is None:
        fetch.updated = np.zeros(len(fetch.keys), bool)
    fetch.updated[slice(None) if positions is fetch.lookups.inverse else positions] = True


def _distinct_rows(fetches: list[Fetch]) -> tuple[Array, Array, dict[Fetch, Array]]:
    """Their keys and slots: the first step's, then the others'. Also where those others' are."""
    keys, slots, places = fetches[0].keys, fetches[0].slots, {}
    for fetch in fetches[1:]:
        place = positions_among(keys, fetch.keys)
        new = place < 0
        place[new] = len(keys) + np.arange(np.count_nonzero(new))
        places[fetch] = place.astype(np.uint32)
        keys = np.concatenate([keys, fetch.keys[new]])
        slots = np.concatenate([slots, fetch.slots[new]])
    return keys, slots, places


def _used(fetch: Fetch) -> bool:
    """Note the time, and say whether the step has held its rows until now."""
    if fetch.over:
        return False
    fetch.caller_metrics["compute_duration_ms"] = now_ms() - fetch.entered_ms
    return True


def _scratch(engine: Engine) -> Array:
    return aligned_zeros((engine.store.shape.dim,), np.float32)
