"""Updates, as kernels. A row's gradients are summed first, so it is updated and rounded once."""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import mix_pair
from ssdcache.jit.intrinsics import prefetch
from ssdcache.rows.buffers import Slots
from ssdcache.rows.half import narrow, widen


class UpdateRecord(NamedTuple):
    """The kernel itself checks and counts, so that no signal can come between those and it."""

    released: Array  # whether the step has lost its slots
    of_store: Array  # over its whole life, which makes each update's rounding noise new
    of_step: Array


class Gradients(NamedTuple):
    """Row r's gradient is the sum of `values[sources[i]] * scales[i]` from `starts[r]` on."""

    values: Array
    starts: Array
    sources: Array
    scales: Array


def route_gradients(
    values: Array, counts: Array, inverse: Array, offsets: Array | None, mean: bool
) -> Gradients:
    """`values` has a row for each lookup or, with `offsets`, for each bag."""
    bags = np.arange(len(inverse) + 1) if offsets is None else offsets
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    gradients = Gradients(
        values, starts, np.empty(len(inverse), np.uint32), np.empty(len(inverse), np.float32)
    )
    _group_by_row(inverse, bags, mean, starts.copy(), gradients)
    return gradients


@kernel
def _group_by_row(inverse: Array, bags: Array, mean: bool, ends: Array, out: Gradients) -> None:
    for bag in range(len(bags) - 1):
        scale = 1 / (bags[bag + 1] - bags[bag]) if mean else 1.0
        for lookup in range(bags[bag], bags[bag + 1]):
            at = ends[inverse[lookup]]
            ends[inverse[lookup]] += 1
            out.sources[at] = bag
            out.scales[at] = scale


@kernel
def apply_gradients(
    memory: Slots,
    slots: Array,
    keys: Array,
    gradients: Gradients,
    rule: Any,
    record: UpdateRecord,
    seed: int,
    total: Array,
) -> bool:
    """Returns whether it was in time. `rule` is an optimizer's, and `total` is scratch."""
    if record.released[0]:
        return False
    record.of_store[0] += 1
    record.of_step[0] += 1
    seed ^= record.of_store[0] << 24
    dim = len(total)
    for at in range(len(slots)):
        row = memory.slot(slots[at])
        _sum_gradient(gradients, at, total)
        rate = rule.advance(row[dim:], total)
        # Noise comes from the key, never the slot, so results do not depend on the cache's size.
        stream = np.uint32(mix_pair(seed, keys[at]))
        for column in range(dim):
            value = widen(row[column]) - rate * total[column]
            row[column] = narrow(value, _noise(stream, column), row[column])
    return True


@inline
def _sum_gradient(gradients: Gradients, row: int, total: Array) -> None:
    values, sources = gradients.values, gradients.sources
    total[:] = 0
    for at in range(gradients.starts[row], gradients.starts[row + 1]):
        prefetch(values, sources[min(at + 4, len(sources) - 1)] * len(total))
        source, scale = values[sources[at]], gradients.scales[at]
        for column in range(len(total)):
            total[column] += scale * source[column]


@inline
def _noise(stream: Any, column: int) -> Any:
    """32 random bits, from 32-bit arithmetic so that the loop over columns vectorises."""
    word = np.uint32(stream + column * 0x9E3779B9)
    word = np.uint32(np.uint32(word ^ word >> 16) * 0x7FEB352D)
    return np.uint32(np.uint32(word ^ word >> 15) * 0x846CA68B)
