"""The memory that holds rows. A row in use has one slot, whether it counts as L1 or as the pad."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import psutil

from ssdcache.arrays import Array, aligned_zeros
from ssdcache.errors import InputError
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.intrinsics import AHEAD, view_at
from ssdcache.jit.methods import inline_methods
from ssdcache.jit.vectors import prefetch_first
from ssdcache.rows.half import widen
from ssdcache.rows.shape import RowShape

_BLOCK_BYTES = 2**22


def available_memory() -> int:
    # glibc keeps what the threads of earlier caches have freed, and a new thread cannot reuse it.
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(psutil.virtual_memory().available)


def check_fits_in_memory(rows: int, row_bytes: int, what: str = "a cache") -> None:
    """Memory is handed out as it is touched, so without this the process would be killed later."""
    needed, available = rows * row_bytes, available_memory()
    if needed > available:
        raise InputError(
            f"{what} of {rows:,} rows needs {needed / 2**30:,.1f} GiB, "
            f"and this machine has {available / 2**30:,.1f} GiB available"
        )


@inline_methods
class Slots(NamedTuple):
    """Blocks of 2^`shift` rows. More can be added without moving a row that is in use."""

    blocks: Array  # their addresses
    shift: int
    any_row: Array

    def slot(self, number: int) -> Array:
        within = (np.int64(number) & ((1 << self.shift) - 1)) * self.any_row.nbytes
        return view_at(self.blocks[number >> self.shift] + within, self.any_row)  # type: ignore[no-any-return]

    def floats(self, number: int, wide: Array) -> Array:
        """The slot itself or, if it has 16 bits, its weights in `wide`."""
        row = self.slot(number)
        if isinstance(row[0], np.float32):
            return row
        for column in range(len(wide)):
            wide[column] = widen(row[column])
        return wide

    def expect(self, number: int, elements: int) -> None:
        """Start loading that many elements of a slot."""
        prefetch_first(self.slot(number), elements)


class Buffers:
    """The background thread allocates and fills slots while the caller uses other ones."""

    def __init__(self, shape: RowShape, rows: int) -> None:
        self._ever_used = 0
        self._free = np.empty(rows, np.uint32)
        self._free_count = 0
        self.reshape(shape)

    def reshape(self, shape: RowShape) -> None:
        """New memory, for rows of that shape. The slots stay allocated, but lose their contents."""
        self.shape = shape
        shift = max(_BLOCK_BYTES // shape.row_bytes, 1).bit_length() - 1
        self.slots = Slots(np.zeros(0, np.int64), shift, self.new_rows(1)[0])
        self._memory: list[Array] = []  # what `slots` points into
        free, self._free = self._free, np.empty(0, np.uint32)
        self._grow(len(free))
        self._free[: self._free_count] = free[: self._free_count]

    def allocate(self, count: int) -> Array:
        reused = min(count, self._free_count)
        self._free_count -= reused
        fresh = np.arange(self._ever_used, self._ever_used + count - reused, dtype=np.uint32)
        self._ever_used += len(fresh)
        if self._ever_used > len(self._free):
            self._grow(self._ever_used - len(self._free))
        return np.concatenate([self._free[self._free_count : self._free_count + reused], fresh])

    def release(self, slots: Array) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)

    def release_all(self) -> None:
        self._ever_used = self._free_count = 0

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

    def _grow(self, rows: int) -> None:
        """Memory costs nothing until it is touched, so it is added generously."""
        shift = self.slots.shift
        blocks = (max(rows, len(self._free) // 8) >> shift) + 1
        block_bytes = self.shape.row_bytes << shift
        memory = aligned_zeros((blocks, block_bytes), np.uint8)
        self._memory.append(memory)
        added = memory.ctypes.data + np.arange(blocks) * block_bytes
        self.slots = self.slots._replace(blocks=np.concatenate([self.slots.blocks, added]))
        free = np.empty(len(self._free) + (blocks << shift), np.uint32)
        free[: len(self._free)] = self._free
        self._free = free


@kernel
def _copy_out(memory: Slots, slots: Array, rows: Array) -> None:
    for at in range(len(slots)):
        memory.expect(slots[min(at + AHEAD, len(slots) - 1)], rows.shape[1])
        _copy(memory.slot(slots[at]), rows[at])


@kernel
def _copy_in(memory: Slots, slots: Array, rows: Array) -> None:
    for at in range(len(slots)):
        _copy(rows[at], memory.slot(slots[at]))


@inline
def _copy(source: Any, target: Any) -> None:
    for column in range(len(target)):
        target[column] = source[column]
