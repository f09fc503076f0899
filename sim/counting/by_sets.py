"""Counts one set-associative cache on several cores. No set of it depends on another."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sim.config.cache import WAYS
from sim.counting.driver import Counts, count
from sim.counting.task import Task
from sim.support.cores import in_parallel
from sim.support.scratch import pieces, scratch_zeros
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.decorators import kernel
from ssdcache.jit.intrinsics import AHEAD, prefetch
from ssdcache.planner.policies import POLICIES
from ssdcache.planner.policies.fbgemm import set_of

# Below these, a group costs more to split off than it saves.
_FEWEST_ENTRIES, _FEWEST_IN_A_STEP = 2**20, 256
_MOST_GROUPS = 12  # each passes over the whole trace, which takes a twelfth as long as counting it
_DEEPEST = 16  # the steps in flight are picked out again for every call


def groups_of_sets(trace: Trace, task: Task, jobs: int) -> int:
    """1 unless its sets share nothing: no L2, memtable, prediction or warm start."""
    shared = task.l2_rows or task.memtable_rows or task.warm_start
    if shared or not task.prefetch.only_looks_ahead or task.spec != POLICIES["fbgemm"]:
        return 1
    entries = len(trace.rows)
    most = min(entries // _FEWEST_ENTRIES, entries // trace.steps // _FEWEST_IN_A_STEP)
    most = most if task.prefetch.depth < _DEEPEST else 1
    return max(min(jobs, most, _MOST_GROUPS, task.cache_rows // WAYS), 1)


def count_by_sets(trace: Trace, task: Task, groups: int, check: Callable[[], None]) -> Counts:
    """Each group of sets is the same cache, asked only for its own rows. Their counters add up."""
    places, sizes = np.empty(len(trace.keys), np.int64), np.zeros(groups, np.int64)
    owners = np.empty(len(trace.keys), np.uint8)
    _number(trace.keys, task.cache_rows // WAYS, sizes, owners, places)

    def of_group(group: int) -> Counts:
        own = np.flatnonzero(owners == group)
        starts, entries = scratch_zeros(trace.steps + 1, np.int64), np.zeros((2, 0), np.uint32)

        def pick(first: int, stop: int) -> tuple[Array, Array, Array]:
            nonlocal entries
            if (most := int(trace.starts[stop] - trace.starts[first])) >= entries.shape[1]:
                entries = np.zeros((2, 2 * most + 1), np.uint32)
            steps, (rows, counts) = slice(first, stop + 1), entries
            whole = trace.rows, trace.counts, trace.starts[steps]
            _pick(*whole, places, group, rows, counts, starts[steps])
            return rows, counts, starts

        part = replace(trace, keys=trace.keys[own], row_tables=trace.row_tables[own])
        return count(part, task._replace(alone=False), check, pick)

    total, *others = in_parallel(of_group, range(groups), groups)
    for other in others:
        for part in pieces(0, len(total.records)):
            total.records[part].view(np.int64)[:] += other.records[part].view(np.int64)
        total = total._replace(
            table_misses=total.table_misses + other.table_misses,
            table_writes=total.table_writes + other.table_writes,
            dirty_at_end=total.dirty_at_end + other.dirty_at_end,
        )
    return total


@kernel
def _number(keys: Array, sets: int, sizes: Array, owners: Array, places: Array) -> None:
    """A row's place is its group and, in the lower half, its number there."""
    share = len(sizes) / sets
    for row, key in enumerate(keys):
        group = min(int(np.int64(set_of(key, sets)) * share), len(sizes) - 1)
        owners[row], places[row] = group, group << 32 | sizes[group]
        sizes[group] += 1


@kernel
def _pick(
    rows: Array,
    counts: Array,
    starts: Array,
    places: Array,
    group: int,
    own_rows: Array,
    own_counts: Array,
    own_starts: Array,
) -> None:
    kept, last = np.uint64(0), np.uint64(len(rows) - 1)
    own_starts[0] = 0
    for step in range(len(starts) - 1):
        for at in range(np.uint64(starts[step]), np.uint64(starts[step + 1])):
            prefetch(places, rows[min(at + np.uint64(4 * AHEAD), last)])
            place = places[rows[at]]
            mine = place >> 32 == group
            # Every entry is written, which spares a branch, and so must be a row of this group.
            own_rows[kept], own_counts[kept] = place * mine, counts[at]
            kept += np.uint64(mine)
        own_starts[step + 1] = kept
