"""What the planner knows about each row, whatever the policy.

A row here is a small integer: its number in a prepared trace, or one that the directory lent it.
"""

from typing import Any, NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.scalars import scalars
from ssdcache.planner.view import View, new_view

# A row's state is these flags and, above them, the last step that used it. Steps count from 1.
RESIDENT = 1
IN_PAD = 2
DIRTY = 4
IN_L2 = 8
L2_DIRTY = 16
SPECULATIVE = 32  # fetched on a prediction, and not used yet
WRITTEN = 64  # it has been sent towards the store, so reading it costs IO even in a lazy one
FROZEN = 128  # its table is never updated
IN_DRAM = 256  # its table lives in host memory, not in the store
STEP_SHIFT = 10
FLAGS = (1 << STEP_SHIFT) - 1


@inline_methods
class Ledger(NamedTuple):
    """Steps end in the order planned, so those in flight are `ended + 1` to `planned`.

    A row is pinned while the last step that used it is in flight, and a pinned row is either
    resident in L1 or in the pad. Ending a step therefore unpins its rows without touching them.
    """

    states: Array
    keys: Array
    miss_counts: Array  # steps in which a row has missed; empty without an admission filter
    tally: Array
    coming: View  # numba reserves the name `view`
    capacity: int
    admit_after: int
    released: int  # the flags of the rows that leave when their last step in flight ends

    def last_step(self, row: Any) -> Any:
        return self.states[row] >> STEP_SHIFT

    def pinned(self, row: Any) -> Any:
        return self.last_step(row) > self.tally[0].ended

    def resident(self, row: Any) -> Any:
        return self.states[row] & RESIDENT != 0

    def admitted(self, row: Any) -> Any:
        """`resident`, for a row of the step being settled. With an empty pad it reads nothing."""
        return self.tally[0].pad_rows == 0 or self.resident(row)

    def count_writes(self, record: Any, rows: int) -> None:
        """Each tier that a plan passes corrects the count of the one above it."""
        record.rows_written += rows
        record.rows_written_at_end += rows * self.tally[0].ending


def new_ledger(capacity: int, keys: Array, admit_after: int, viewed: bool, expires: bool) -> Ledger:
    return Ledger(
        states=np.zeros(len(keys), np.int64),
        keys=keys,
        miss_counts=np.zeros(len(keys) if admit_after > 1 else 0, np.uint16),
        tally=scalars(
            "planned", "ended", "resident_rows", "pad_rows", "pinned_rows", "speculating", "ending"
        ),
        coming=new_view(len(keys) * viewed),
        capacity=capacity,
        admit_after=admit_after,
        released=IN_PAD | RESIDENT if expires else IN_PAD,
    )
