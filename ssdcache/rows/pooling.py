"""Lookups, as kernels that read rows where they lie. Lookup i is of `slots[positions[i]]`."""

from typing import Any

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.intrinsics import AHEAD
from ssdcache.jit.vectors import add_scaled, dot, set_scaled
from ssdcache.rows.bags import Bags
from ssdcache.rows.buffers import Slots


@kernel
def pool(
    memory: Slots, slots: Array, positions: Array, bags: Bags, wide: Array, out: Array
) -> None:
    """`out` must be zeros, which an empty bag stays. `wide` is scratch for one row."""
    for feature in range(len(bags.means)):
        for sample in range(bags.samples):
            bag = feature * bags.samples + sample
            target = out[sample][bags.columns[feature] : bags.columns[feature + 1]]
            first, stop = bags.offsets[bag], bags.offsets[bag + 1]
            for lookup in range(first, stop):
                row = memory.floats(_slot(memory, slots, positions, lookup, len(target)), wide)
                if lookup == first:
                    set_scaled(target, bags.weight(lookup), row)
                else:
                    add_scaled(target, bags.weight(lookup), row)
            if bags.means[feature] and first < stop:
                for column in range(len(target)):
                    target[column] /= np.float32(stop - first)


@kernel
def weight_gradients(
    memory: Slots, slots: Array, positions: Array, bags: Bags, grads: Array, wide: Array, out: Array
) -> None:
    """Each lookup's row, times its bag's gradient."""
    for feature in range(len(bags.means)):
        for sample in range(bags.samples):
            bag = feature * bags.samples + sample
            gradient = grads[sample][bags.columns[feature] : bags.columns[feature + 1]]
            for lookup in range(bags.offsets[bag], bags.offsets[bag + 1]):
                row = memory.floats(_slot(memory, slots, positions, lookup, len(gradient)), wide)
                out[lookup] = dot(gradient, row)


@inline
def _slot(memory: Slots, slots: Array, positions: Array, lookup: int, dim: int) -> Any:
    """It also asks for the row of a later lookup. Unsigned, an index needs no test of its sign."""
    memory.expect(slots[positions[np.uint64(min(lookup + AHEAD, len(positions) - 1))]], dim)
    return slots[positions[np.uint64(lookup)]]
