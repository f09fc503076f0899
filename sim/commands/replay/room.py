"""Refuses a replay that this machine has too little memory or disk for."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from sim.commands.replay.scratch_store import StorePlan, file_system
from sim.counting.driver import Counts
from sim.counting.running import memory_needed
from sim.counting.task import tasks_of
from sim.layout.layout import Layout
from sim.layout.parts import TraceParts
from sim.support.units import counted, show_bytes
from ssdcache.errors import InputError
from ssdcache.rows.buffers import available_memory

# Universal compaction lets old versions reach four times the data, and needs room for its output.
_MOST_COPIES = 6
_SPARE_BYTES = 2**24
_KEY_BYTES = 32  # with a row's share of the index, or its node in a memtable
_MEMTABLES = 4
_PROCESS_BYTES = 2**28  # Python, its libraries, the kernels, and a piece of a store being loaded
_CUTTING_BYTES = 64  # for each of the trace's rows, while a process cuts its own part out


def check_room(
    parts: TraceParts,
    layout: Layout,
    stores: Sequence[StorePlan],
    counts: Sequence[Counts],
    folder: Path,
) -> None:
    """`layout` has only the caches that are to run, each with its store and its simulation."""
    memory = space = 0
    tasks, whole = tasks_of(layout, False), parts.trace
    for cache, task, store, each in zip(layout.caches, tasks, stores, counts, strict=True):
        trace, records = parts.of(task.spans, task.steps), each.records
        written = int(records["rows_written"].sum()) + each.dirty_at_end
        rows = min(2 * (store.rows + written), _MOST_COPIES * store.rows) if written else store.rows
        space += rows * (cache.row_bytes + _KEY_BYTES) + _SPARE_BYTES
        held = sum(min(size, len(trace.keys)) for size in (cache.cache_rows, cache.l2_rows))
        # A step's lookups and gradients are float32, whatever the rows are.
        memory += 4 * int(records["requested_indices"].max()) * 4 * store.shape.width
        memory += (held + int(records["pad_rows"].max())) * cache.row_bytes
        memory += memory_needed(task, trace)
        memory += min(store.settings.block_cache_bytes, rows * cache.row_bytes)
        memory += min(
            written * (cache.row_bytes + _KEY_BYTES), _MEMTABLES * store.settings.write_buffer_bytes
        )
    if (ranks := len({cache.rank for cache in layout.caches})) > 1:
        memory += ranks * (_PROCESS_BYTES + _CUTTING_BYTES * len(whole.keys))
        space += sum(array.nbytes for array in (whole.rows, whole.counts, whole.keys))
    what, less = "the cache", "give a smaller --store-size, --dim or --max-steps"
    if len(stores) > 1:
        what = f"the {counted(len(stores), 'cache')} of a host"
        less = "replay one with --busiest-cache, or fewer steps with --max-steps"
    if space > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{what} may need {show_bytes(space)} of disk, and {folder.parent} has "
            f"{show_bytes(free)} free; choose another --store-dir, or {less}"
        )
    if not file_system(folder)[1]:
        memory, less = memory + space, f"choose a --store-dir that is not in memory, or {less}"
    if memory > (available := available_memory()):
        raise InputError(
            f"{what} may need {show_bytes(memory)} of memory, and this machine has "
            f"{show_bytes(available)} available; {less}"
        )
