"""Updates, as kernels. A row's gradients are summed first, so it is updated and rounded once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import mix_pair
from ssdcache.jit.intrinsics import AHEAD, view_at
from ssdcache.jit.vectors import add_scaled, set_scaled
from ssdcache.rows.bags import Bags
from ssdcache.rows.buffers import Slots
from ssdcache.rows.half import narrow, widen

# A step's marks: whether it has lost its slots, and how many updates it has had.
RELEASED, UPDATES = 0, 1


def new_marks() -> Array:
    return np.zeros(2, np.int64)


class UpdateRecord(NamedTuple):
    """The kernel itself checks and counts, so that no signal can come between those and it."""

    of_store: Array  # over its whole life, which makes each update's rounding noise new
    of_steps: Array  # the addresses of the marks of the steps that hold the rows
    any_marks: Array


class Update(NamedTuple):
    """How the rows that have a gradient change."""

    rule: Any  # an optimizer's
    l2: float = 0.0  # this share of the weights is added to the gradient
    kept: float = 1.0  # and this share of them is left, before they move


class Contribution(NamedTuple):
    """The gradient of one lookup's result."""

    positions: Array  # for each of its keys, which of the update's rows that is
    bags: Bags
    grads: Array


class Gradients(NamedTuple):
    """Each row's gradient, as a linked list of terms: `scale` times `values[source:]`."""

    values: Array
    rows: Array  # of `_ROW`
    terms: Array  # of `_TERM`; number 0 is unused, and ends a list


_ROW = np.dtype([("first", np.uint32), ("dim", np.uint32)], align=True)
_TERM = np.dtype([("source", np.uint64), ("scale", np.float32), ("next", np.uint32)], align=True)


def route_gradients(rows: int, contributions: Sequence[Contribution]) -> Gradients:
    flat = [each.grads.reshape(-1) for each in contributions]
    values = flat[0] if len(flat) == 1 else np.concatenate(flat)
    term, source = 1 + sum(len(each.positions) for each in contributions), len(values)
    gradients = Gradients(values, np.zeros(rows, _ROW), np.empty(term, _TERM))
    # Backwards, so that each list runs in the order of the lookups.
    for each in reversed(contributions):
        term, source = term - len(each.positions), source - each.grads.size
        _link(each.positions, each.bags, term, source, gradients)
    return gradients


@kernel
def _link(positions: Array, bags: Bags, first_term: int, first_source: int, out: Gradients) -> None:
    for feature in range(len(bags.means) - 1, -1, -1):
        dim = bags.columns[feature + 1] - bags.columns[feature]
        for sample in range(bags.samples - 1, -1, -1):
            bag = feature * bags.samples + sample
            source = first_source + sample * bags.columns[-1] + bags.columns[feature]
            first, stop = bags.offsets[bag], bags.offsets[bag + 1]
            scale = np.float32(1 / (stop - first) if bags.means[feature] else 1)
            for lookup in range(stop - 1, first - 1, -1):
                row = out.rows[positions[np.uint64(lookup)]]
                term = out.terms[np.uint64(first_term + lookup)]
                term.source, term.scale, term.next = source, scale * bags.weight(lookup), row.first
                row.first, row.dim = first_term + lookup, dim


@kernel
def apply_gradients(
    memory: Slots,
    slots: Array,
    keys: Array,
    gradients: Gradients,
    update: Update,
    record: UpdateRecord,
    seed: int,
    scratch: Array,
) -> bool:
    """Returns whether it was in time. `scratch` is as long as a row."""
    for address in record.of_steps:
        if view_at(address, record.any_marks)[RELEASED]:
            return False
    for address in record.of_steps:
        view_at(address, record.any_marks)[UPDATES] += 1
    record.of_store[0] += 1
    seed ^= record.of_store[0] << 24
    for at in range(len(slots)):
        memory.expect(slots[min(at + AHEAD, len(slots) - 1)], len(memory.any_row))
        if not gradients.rows[at].first:
            continue
        row, total = memory.slot(slots[at]), scratch[: gradients.rows[at].dim]
        _sum_gradient(gradients, at, total)
        if update.l2:
            for column in range(len(total)):
                total[column] += np.float32(update.l2) * widen(row[column])
        rate = update.rule.advance(row[len(scratch) :], total)
        _descend(row, np.float32(update.kept), rate, total, seed, keys[at])
    return True


@kernel
def sum_gradients(gradients: Gradients, out: Array) -> None:
    """Every row must have one."""
    for at in range(len(out)):
        _sum_gradient(gradients, at, out[at])


@inline
def _sum_gradient(gradients: Gradients, row: int, total: Array) -> None:
    term = gradients.terms[gradients.rows[row].first]
    set_scaled(total, term.scale, gradients.values[term.source :])
    while term.next:
        term = gradients.terms[term.next]
        add_scaled(total, term.scale, gradients.values[term.source :])


@inline
def _descend(row: Array, kept: Any, rate: Any, gradient: Array, seed: int, key: int) -> None:
    """To keep nothing of a weight is to replace it, even if it is not finite."""
    if isinstance(row[0], np.float32):
        if kept != 1:
            for column in range(len(gradient)):
                row[column] = kept * row[column] if kept else 0
        add_scaled(row, -rate, gradient)
    else:
        # Noise comes from the key, never the slot, so results do not depend on the cache's size.
        stream = np.uint32(mix_pair(seed, key))
        for column in range(len(gradient)):
            left = kept * widen(row[column]) if kept else np.float32(0)
            value = left - rate * gradient[column]
            row[column] = narrow(value, _noise(stream, column), row[column])


@inline
def _noise(stream: Any, column: int) -> Any:
    """32 random bits, from 32-bit arithmetic so that the loop over columns vectorises."""
    word = np.uint32(stream + column * 0x9E3779B9)
    word = np.uint32(np.uint32(word ^ word >> 16) * 0x7FEB352D)
    return np.uint32(np.uint32(word ^ word >> 15) * 0x846CA68B)
