"""A replay's store: sized, checked against the drive's free space, and filled."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from sim.config.setup import Storage
from sim.layout.layout import Layout
from sim.options import StoreOptions
from sim.support.progress import Progress
from sim.support.units import show_bytes
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.rows.shape import RowShape
from ssdcache.store.settings import StoreSettings
from ssdcache.store.store import Store

_MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs"}
# Universal compaction lets old versions reach four times the data, and needs room for its output.
_MOST_COPIES = 6
_SPARE_BYTES = 2**24


class StorePlan(NamedTuple):
    settings: StoreSettings
    shape: RowShape
    filler_rows: int
    size_bytes: int  # of all its rows, once they are stored


def replayed_storage(layout: Layout, options: StoreOptions) -> Storage:
    """A replay stores the trace's rows and any padding, not the declared tables."""
    cache, storage = layout.widest, layout.stack.storage
    rows = max((options.store_size or 0) // cache.row_bytes, cache.used_rows)
    return replace(
        storage,
        store_bytes=rows * cache.row_bytes,
        write_buffer_bytes=options.write_buffer,
        read_threads=options.read_threads or storage.queue_depth,
    )


def plan_store(layout: Layout, options: StoreOptions) -> StorePlan:
    stack, cache, size_bytes = layout.stack, layout.widest, layout.stack.storage.store_bytes or 0
    settings = stack.store_settings(size_bytes)
    if settings is None:
        raise InputError(f"{stack.name} has no store to replay; use simulate")
    if len(layout.caches) > 1:
        raise InputError(
            f"{stack.name} makes {len(layout.caches)} caches of these tables, and replay runs "
            "one; give only one cache's tables, in both --columns and --tables, or simulate"
        )
    # Where the optimizer's state is not in the rows, SGD stands in for it.
    shape = RowShape(cache.shape.dim, cache.shape.dtype, stack.workload.optimizer)
    return StorePlan(
        replace(settings, direct_io=not options.page_cache, block_cache_bytes=options.block_cache),
        shape if shape.row_bytes == cache.row_bytes else replace(shape, optimizer="sgd"),
        size_bytes // cache.row_bytes - cache.used_rows,
        size_bytes,
    )


def check_free_space(folder: Path, plan: StorePlan, row_bytes: int, rows_written: int) -> None:
    written = rows_written * row_bytes
    rows_bytes = (
        min(2 * (plan.size_bytes + written), _MOST_COPIES * plan.size_bytes)
        if written
        else plan.size_bytes
    )
    # Each row also has a key, and its share of the index.
    needed = rows_bytes * (row_bytes + 24) // row_bytes + _SPARE_BYTES
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"the store may need {show_bytes(needed)}, and {folder.parent} has {show_bytes(free)} "
            "free; choose another --store-dir, or a smaller --dim or --max-steps"
        )


def fill_store(
    store: Store,
    keys: Array,
    filler_rows: int,
    initial: Callable[[Array], Array],
    progress: Progress,
) -> None:
    """Load `keys`, then filler rows above them all."""
    keys = np.sort(keys)
    total = len(keys) + filler_rows
    for piece in store.pieces(total):
        numbers = np.arange(piece.start, min(piece.stop, total))
        part = np.concatenate([keys[piece], 2**63 - 1 - total + numbers[numbers >= len(keys)]])
        store.load([(part, initial(part))])
        progress("Loading the store", int(numbers[-1]) + 1, total)


def file_system(folder: Path) -> tuple[str, bool]:
    """Its type, and whether a drive is behind it."""
    mounts = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if folder.is_relative_to(mount.mountpoint)
    ]
    # Of several mounts on one point, the last is on top.
    kind = (
        max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
        if mounts
        else "unknown"
    )
    return kind, kind not in _MEMORY_FILE_SYSTEMS
