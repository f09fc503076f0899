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


class Contribution(NamedTuple):
    """The gradient of one lookup's result."""

    positions: Array  # for each of its keys, which of the update's rows that is
    bags: Bags
    grads: Array


class Gradients(NamedTuple):
    """Row r's gradient sums, for i from `starts[r]` on, `scales[i]` times `values[sources[i]:]`."""

    values: Array
    starts: Array
    dims: Array  # by row; 0 if it has no gradient
    sources: Array
    scales: Array


def route_gradients(rows: int, contributions: Sequence[Contribution]) -> Gradients:
    flat = [each.grads.reshape(-1) for each in contributions]
    lookups = sum(len(each.positions) for each in contributions)
    # One ahead of where it will be: grouping moves each row's start on to the next row's.
    starts = np.zeros(rows + 2, np.uint32)
    for each in contributions:
        _count(each.positions, starts[2:])
    _accumulate(starts)
    gradients = Gradients(
        flat[0] if len(flat) == 1 else np.concatenate(flat),
        starts,
        np.zeros(rows, np.uint32),
        np.empty(lookups, np.uint64),
        np.empty(lookups, np.float32),
    )
    base = 0
    for each in contributions:
        _group_by_row(each.positions, each.bags, base, gradients)
        base += each.grads.size
    return gradients


@kernel
def _count(positions: Array, counts: Array) -> None:
    for lookup in range(len(positions)):
        counts[positions[lookup]] += 1


@kernel
def _accumulate(counts: Array) -> None:
    total = 0
    for at in range(len(counts)):
        total += counts[at]
        counts[at] = total


@kernel
def _group_by_row(positions: Array, bags: Bags, base: int, out: Gradients) -> None:
    ends = out.starts[1:]
    for feature in range(len(bags.means)):
        dim = bags.columns[feature + 1] - bags.columns[feature]
        for sample in range(bags.samples):
            bag = feature * bags.samples + sample
            source = base + sample * bags.columns[-1] + bags.columns[feature]
            scale = bags.scale(feature, bag)
            for lookup in range(bags.offsets[bag], bags.offsets[bag + 1]):
                row = positions[lookup]
                at = ends[row]
                ends[row] += 1
                out.dims[row] = dim
                out.sources[at] = source
                out.scales[at] = scale * bags.weight(lookup)


@kernel
def apply_gradients(
    memory: Slots,
    slots: Array,
    keys: Array,
    gradients: Gradients,
    rule: Any,
    record: UpdateRecord,
    seed: int,
    scratch: Array,
) -> bool:
    """Returns whether it was in time. `rule` is an optimizer's, and `scratch` as long as a row."""
    for address in record.of_steps:
        if view_at(address, record.any_marks)[RELEASED]:
            return False
    for address in record.of_steps:
        view_at(address, record.any_marks)[UPDATES] += 1
    record.of_store[0] += 1
    seed ^= record.of_store[0] << 24
    for at in range(len(slots)):
        memory.expect(slots[min(at + AHEAD, len(slots) - 1)], len(memory.any_row))
        if not gradients.dims[at]:
            continue
        row, total = memory.slot(slots[at]), scratch[: gradients.dims[at]]
        _sum_gradient(gradients, at, total)
        rate = rule.advance(row[len(scratch) :], total)
        _descend(row, rate, total, seed, keys[at])
    return True


@inline
def _sum_gradient(gradients: Gradients, row: int, total: Array) -> None:
    values, sources, first = gradients.values, gradients.sources, gradients.starts[row]
    set_scaled(total, gradients.scales[first], values[sources[first] :])
    for at in range(first + 1, gradients.starts[row + 1]):
        add_scaled(total, gradients.scales[at], values[sources[at] :])


@inline
def _descend(row: Array, rate: Any, gradient: Array, seed: int, key: int) -> None:
    if isinstance(row[0], np.float32):
        add_scaled(row, -rate, gradient)
    else:
        # Noise comes from the key, never the slot, so results do not depend on the cache's size.
        stream = np.uint32(mix_pair(seed, key))
        for column in range(len(gradient)):
            value = widen(row[column]) - rate * gradient[column]
            row[column] = narrow(value, _noise(stream, column), row[column])


@inline
def _noise(stream: Any, column: int) -> Any:
    """32 random bits, from 32-bit arithmetic so that the loop over columns vectorises."""
    word = np.uint32(stream + column * 0x9E3779B9)
    word = np.uint32(np.uint32(word ^ word >> 16) * 0x7FEB352D)
    return np.uint32(np.uint32(word ^ word >> 15) * 0x846CA68B)
