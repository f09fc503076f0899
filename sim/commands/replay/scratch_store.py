"""A replay's store: its settings, its rows and its file system."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from sim.config.cache import Cache
from sim.config.stacks.stack import Stack
from sim.options import StoreOptions
from sim.support.progress import Progress
from ssdcache.arrays import Array
from ssdcache.rows.shape import RowShape
from ssdcache.store.settings import StoreSettings
from ssdcache.store.store import Store

_MEMORY_FILE_SYSTEMS = {"tmpfs", "ramfs", "devtmpfs"}


class StorePlan(NamedTuple):
    settings: StoreSettings
    shape: RowShape
    rows: int  # the trace's, and any padding


def plan_store(stack: Stack, cache: Cache, options: StoreOptions) -> StorePlan:
    settings = stack.store_settings(stack.store_bytes(cache))
    assert settings and cache.replayed_rows
    # Where the optimizer's state is not in the rows, SGD stands in for it.
    shape = RowShape(cache.shape.dim, cache.shape.dtype, stack.workload.optimizer)
    return StorePlan(
        replace(settings, direct_io=not options.page_cache, block_cache_bytes=options.block_cache),
        shape if shape.row_bytes == cache.row_bytes else replace(shape, optimizer="sgd"),
        cache.replayed_rows,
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
