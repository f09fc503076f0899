"""Compiles the kernels for rows into the disk cache, while `demo` compiles the planner's.

It is a process of its own, since numba compiles only one function at a time in each. It calls
them one by one, since a whole cache would first spend seconds on a planner of its own.
"""

import gc

import numpy as np
from numba.core.event import install_recorder

from sim.model.timeline import new_queue_times, stalls
from ssdcache.jit.scattered import set_bits, take
from ssdcache.rows.bags import checked_bags
from ssdcache.rows.buffers import Buffers
from ssdcache.rows.codec import initial_rows
from ssdcache.rows.optimizers.sgd import Sgd
from ssdcache.rows.pooling import pool
from ssdcache.rows.shape import RowShape
from ssdcache.rows.updating import (
    Contribution,
    Update,
    UpdateRecord,
    apply_gradients,
    new_marks,
    route_gradients,
)


def rows_are_compiled() -> bool:
    """To judge by the smallest of their kernels, which this loads or else compiles."""
    with install_recorder("numba:compile") as compilations:
        set_bits(np.zeros(1, np.int64), np.zeros(1, np.uint32), 0)
    return not compilations.buffer


def train_one_row() -> None:
    shape, keys, first = RowShape(1), np.zeros(1, np.int64), np.zeros(1, np.uint32)
    buffers, values, marks = Buffers(shape, 1), np.zeros((1, 1), np.float32), new_marks()
    bags, slots = checked_bags(1, None, None, [1], ["sum"]), take(buffers.allocate(1), first)
    buffers.copy_in(slots, initial_rows(shape, 0, take(keys, first)))
    pool(buffers.slots, slots, first, bags, values[0], values)
    gradients = route_gradients(1, [Contribution(first, bags, values)])
    record = UpdateRecord(marks, keys[:0], marks)
    apply_gradients(
        buffers.slots, slots, keys, gradients, Update(Sgd(0.0, 1)), record, 0, values[0]
    )
    buffers.copy_out(slots)


if __name__ == "__main__":
    gc.disable()
    stalls(new_queue_times(1, 1), 1, 1)
    train_one_row()
