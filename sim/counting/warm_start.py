"""A planner for a prepared trace, as both `simulate` and `replay` start with it."""

from functools import cached_property

import numpy as np

from sim.counting.task import Task
from sim.support.scratch import Spool
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.hashing import mix
from ssdcache.planner.ledger import FROZEN, IN_DRAM, STEP_SHIFT
from ssdcache.planner.planner import Planner
from ssdcache.planner.policies.lookups import take_profile
from ssdcache.planner.policies.protocol import ENDLESS_STEPS, NextUses

_PIECE = 2**22
# For predicted keys that the trace lacks. A planner with fewer rows than its tiers cannot grow.
_SPARE_ROWS = 2**22


class WarmStart:
    """If it `warms`, run `warm_rows` as a step that updates nothing, then call `warmed`."""

    def __init__(self, trace: Trace, task: Task) -> None:
        self._uses = trace.uses(0, task.warm_start) if task.warm_start else np.zeros(0, np.int64)
        counted = task.spec.profile(task.warm_start)
        stop = task.warm_start if counted == "skipped" else None
        self._profile = trace.uses(0, stop, lookups=True) if counted else None
        self.warms = bool(task.warm_start or counted)
        self.warm_rows = _hottest(
            trace, self._uses if self._profile is None else self._profile, task
        )
        self._trace = trace
        self._added: dict[int, int] = {}  # the rows of predicted keys that the trace lacks
        keys, steps = trace.keys, trace.steps + 1
        if task.prefetch.custom:
            spare = min(max(task.cache_rows - len(keys), task.l2_rows - len(keys), 0), _SPARE_ROWS)
            keys, steps = np.pad(keys, (0, spare)), ENDLESS_STEPS
        self.row_tables = trace.row_tables
        self.planner = Planner(
            task.spec,
            task.cache_rows,
            keys,
            prefetch=task.prefetch,
            l2_rows=task.l2_rows,
            l2_writes_clean=task.l2_writes_clean,
            admit_after=task.admit_after,
            steps=steps,
            next_uses=_next_uses(trace, task, self.warm_rows) if task.spec.needs_future else None,
        )
        self._flags = flags = np.zeros(len(trace.tables), np.int64)
        flags[list(task.frozen)] |= FROZEN
        flags[list(task.in_dram)] |= IN_DRAM
        if flags.any():
            self.planner.states[: len(trace.keys)] = flags[trace.row_tables]
        if task.admit_after > 1 and task.warm_start:
            miss_counts = self.planner.state.ledger.miss_counts
            miss_counts[: len(trace.keys)] = np.minimum(self._uses, task.admit_after)
            miss_counts[self.warm_rows] = task.admit_after

    def warmed(self) -> None:
        """Rows that the skipped steps touched are not cold, whether or not they fitted."""
        self.planner.states[np.flatnonzero(self._uses)] |= 1 << STEP_SHIFT
        if self._profile is not None:
            profile = np.pad(self._profile, (0, len(self.planner.keys) - len(self._profile)))
            take_profile(self.planner.state.policy.scores, profile, self.planner.states)

    def rows_of(self, keys: Array) -> Array:
        """A key that the trace lacks gets a new row, in the table of the nearest key below it."""
        if not len(known := self._trace.keys):  # a rank that no step asks for anything
            return np.zeros(0, np.uint32)
        keys = keys[np.sort(np.unique(keys, return_index=True)[1])]
        places = np.searchsorted(known, keys, "right", self._by_key)
        rows: Array = self._by_key[np.maximum(places - 1, 0)]
        if (lacking := known[rows] != keys).any():
            rows[lacking] = self._add(keys[lacking], self._trace.row_tables[rows[lacking]])
        return rows.astype(np.uint32)

    def _add(self, keys: Array, tables: Array) -> Array:
        first, added, planner = len(self._trace.keys), self._added, self.planner
        rows = np.array([added.setdefault(key, first + len(added)) for key in keys.tolist()])
        if first + len(added) > len(planner.keys):
            if len(planner.keys) < max(planner.capacity, planner.l2.capacity):
                raise InputError(
                    f"{planner.prefetch.name} predicted over {_SPARE_ROWS:,} keys that the trace "
                    "lacks, in a cache that is larger than the trace; give it a smaller one"
                )
            planner.grow(first + 2 * len(added) + first // 8)
        if more := len(planner.keys) - len(self.row_tables):
            self.row_tables = np.pad(self.row_tables, (0, more))
        planner.keys[rows], self.row_tables[rows] = keys, tables
        planner.states[rows] |= self._flags[tables]
        return rows

    @cached_property
    def _by_key(self) -> Array:
        return np.argsort(self._trace.keys)


def _hottest(trace: Trace, uses: Array, task: Task) -> Array:
    """The most used rows that fit, set by set, with the hottest last so that it is the newest."""
    rows = np.flatnonzero(uses)
    rows = rows[np.lexsort((trace.keys[rows], -uses[rows]))]
    ways = task.spec.set_rows if task.spec.set_rows > 1 else task.cache_rows
    sets = mix(trace.keys[rows].astype(np.uint64)) % np.uint64(task.cache_rows // ways)
    by_set = np.argsort(sets, kind="stable")
    place_in_set = np.arange(len(rows)) - np.searchsorted(sets[by_set], sets[by_set])
    fitting: Array = rows[np.sort(by_set[place_in_set < ways])]
    if task.spec.name == "colossal":
        fitting = fitting[: -(-task.cache_rows * 7 // 10)]  # its default `warmup_ratio`
    return fitting[::-1].astype(np.uint32)


def _next_uses(trace: Trace, task: Task, warm_rows: Array) -> NextUses:
    if not task.warm_start:
        return NextUses(trace.next_steps, trace.steps)
    # The warm step takes the place of the last skipped one, and becomes step 0.
    skipped, first = task.warm_start - 1, int(trace.starts[task.warm_start])
    upcoming = np.zeros(trace.distinct_rows, np.uint32)
    np.maximum.at(upcoming, trace.rows[:first], trace.next_steps[:first])
    next_steps = Spool(np.uint32)
    next_steps.append(upcoming[warm_rows] - skipped)
    for start in range(first, len(trace.rows), _PIECE):
        next_steps.append(trace.next_steps[start : start + _PIECE] - skipped)
    return NextUses(next_steps.finish(), trace.steps - skipped)
