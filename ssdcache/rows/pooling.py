"""Lookups, as kernels. `slots` has one entry for each lookup."""

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.rows.buffers import Slots
from ssdcache.rows.half import widen


@kernel
def gather(memory: Slots, slots: Array, out: Array) -> None:
    for lookup in range(len(slots)):
        row, target = memory.slot(slots[lookup]), out[lookup]
        for column in range(len(target)):
            target[column] = widen(row[column])


@kernel
def pool(memory: Slots, slots: Array, offsets: Array, mean: bool, out: Array) -> None:
    """Add each bag's rows into `out`, which starts as zeros. An empty bag stays zero."""
    for bag in range(len(out)):
        target = out[bag]
        for lookup in range(offsets[bag], offsets[bag + 1]):
            row = memory.slot(slots[lookup])
            for column in range(len(target)):
                target[column] += widen(row[column])
        if mean:
            size = np.float32(max(offsets[bag + 1] - offsets[bag], 1))
            for column in range(len(target)):
                target[column] /= size
