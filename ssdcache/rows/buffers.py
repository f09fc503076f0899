"""The memory that holds rows. A row in use has one slot, whether it counts as L1 or as the pad."""

import threading
from typing import Any, NamedTuple

import numpy as np
import psutil

from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.decorators import inline, inline_methods, kernel
from ssdcache.rows.shape import RowShape


def check_fits_in_memory(rows: int, row_bytes: int) -> None:
    """Memory is handed out as it is touched, so without this the process would be killed later."""
    needed, available = rows * row_bytes, psutil.virtual_memory().available
    if needed > available:
        raise InputError(
            f"a cache of {rows:,} rows needs {needed / 2**30:,.1f} GiB, "
            f"and this machine has {available / 2**30:,.1f} GiB available"
        )


@inline_methods
class Slots(NamedTuple):
    """Two arrays, so that the pad can grow without a copy of L1."""

    fixed: Array
    spare: Array

    def slot(self, number: int) -> Array:
        fixed = len(self.fixed)
        return self.fixed[number] if number < fixed else self.spare[number - fixed]  # type: ignore[no-any-return]


class Buffers:
    """The background thread allocates and fills slots while the caller uses other ones.

    The caller holds `lock` while it does, since growing replaces `slots`.
    """

    def __init__(self, shape: RowShape, rows: int) -> None:
        self.shape = shape
        self.slots = Slots(self.new_rows(rows), self.new_rows(0))
        self.lock = threading.Lock()
        self._ever_used = 0
        self._free = np.empty(rows, np.uint32)
        self._free_count = 0

    def allocate(self, count: int) -> Array:
        reused = min(count, self._free_count)
        self._free_count -= reused
        fresh = np.arange(self._ever_used, self._ever_used + count - reused, dtype=np.uint32)
        self._ever_used += len(fresh)
        if self._ever_used > len(self._free):
            self._grow()
        return np.concatenate([self._free[self._free_count : self._free_count + reused], fresh])

    def release(self, slots: Array) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)

    def copy_out(self, slots: Array) -> Array:
        rows = self.new_rows(len(slots))
        _copy_out(self.slots, slots, rows)
        return rows

    def copy_in(self, slots: Array, rows: Array) -> None:
        # One array type, so one compilation: rows from the store are read-only.
        view = rows.view()
        view.flags.writeable = False
        _copy_in(self.slots, slots, view)

    def new_rows(self, count: int) -> Array:
        return np.empty((count, self.shape.width), self.shape.element)

    def _grow(self) -> None:
        fixed, spare = self.slots
        larger = self.new_rows((self._ever_used - len(fixed)) * 3 // 2)
        with self.lock:
            larger[: len(spare)] = spare
            self.slots = Slots(fixed, larger)
        self._free = np.resize(self._free, len(fixed) + len(larger))


@kernel
def _copy_out(memory: Slots, slots: Array, rows: Array) -> None:
    for at in range(len(slots)):
        _copy(memory.slot(slots[at]), rows[at])


@kernel
def _copy_in(memory: Slots, slots: Array, rows: Array) -> None:
    for at in range(len(slots)):
        _copy(rows[at], memory.slot(slots[at]))


@inline
def _copy(source: Any, target: Any) -> None:
    for column in range(len(target)):
        target[column] = source[column]
