"""L2's rows, and the copying that its plans call for."""

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.planner.l2 import L2Plan


def exchange(l2_rows: Array, moves: L2Plan, incoming: Array) -> Array:
    """Insert `incoming`, and return the contents of `moves.writes` as they were displaced."""
    displaced = np.empty((len(moves.writes.listed()), l2_rows.shape[1]), l2_rows.dtype)
    _exchange(
        l2_rows, moves.insert_slots.listed(), moves.written_before.listed(), incoming, displaced
    )
    return displaced


@kernel
def _exchange(
    l2_rows: Array, slots: Array, written_before: Array, incoming: Array, displaced: Array
) -> None:
    # One at a time: in a small L2, a row can come in and be displaced within one step.
    saved = 0
    for insert in range(len(slots)):
        slot = l2_rows[slots[insert]]
        if saved < len(displaced) and written_before[saved] == insert:
            for column in range(len(slot)):
                displaced[saved, column] = slot[column]
            saved += 1
        for column in range(len(slot)):
            slot[column] = incoming[insert, column]
