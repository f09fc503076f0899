"""A planner for a prepared trace, as both `simulate` and `replay` start with it."""

import numpy as np

from sim.config.setup import CacheSetup
from sim.support.scratch import Spool
from sim.traces.trace import Trace
from ssdcache.arrays import Array
from ssdcache.jit.hashing import mix
from ssdcache.planner.ledger import FROZEN, IN_DRAM, STEP_SHIFT
from ssdcache.planner.planner import Planner
from ssdcache.planner.policies.protocol import NextUses

_PIECE = 2**22


class WarmStart:
    """With a warm start, run `warm_rows` as a step that updates nothing, then call `warmed`."""

    def __init__(self, trace: Trace, setup: CacheSetup) -> None:
        self._uses = trace.uses(0, setup.warm_start) if setup.warm_start else np.zeros(0, np.int64)
        self.warm_rows = _hottest(trace, self._uses, setup)
        self.planner = Planner(
            setup.spec,
            setup.cache_rows,
            trace.keys,
            l2_rows=setup.l2_rows,
            l2_writes_clean=setup.l2_write_back == "all",
            admit_after=setup.admit_after,
            next_uses=_next_uses(trace, setup, self.warm_rows) if setup.spec.needs_future else None,
        )
        in_dram = np.array([tier.memory == "dram" for tier in setup.tiers])
        flags = FROZEN * ~np.array(setup.trained) | IN_DRAM * in_dram
        if flags.any():
            self.planner.states[:] = flags[trace.row_tables]
        if setup.admit_after > 1 and setup.warm_start:
            miss_counts = self.planner.state.ledger.miss_counts
            miss_counts[:] = np.minimum(self._uses, setup.admit_after)
            miss_counts[self.warm_rows] = setup.admit_after

    def warmed(self) -> None:
        """Rows that the skipped steps touched are not cold, whether or not they fitted."""
        self.planner.states[self._uses > 0] |= 1 << STEP_SHIFT


def _hottest(trace: Trace, uses: Array, setup: CacheSetup) -> Array:
    """The most used rows that fit, set by set, with the hottest last so that it is the newest."""
    rows = np.flatnonzero(uses)
    rows = rows[np.lexsort((trace.keys[rows], -uses[rows]))]
    ways = setup.spec.set_rows if setup.spec.set_rows > 1 else setup.cache_rows
    sets = mix(trace.keys[rows].astype(np.uint64)) % np.uint64(setup.cache_rows // ways)
    by_set = np.argsort(sets, kind="stable")
    place_in_set = np.arange(len(rows)) - np.searchsorted(sets[by_set], sets[by_set])
    fitting: Array = rows[np.sort(by_set[place_in_set < ways])]
    return fitting[::-1].astype(np.uint32)


def _next_uses(trace: Trace, setup: CacheSetup, warm_rows: Array) -> NextUses:
    if not setup.warm_start:
        return NextUses(trace.next_steps, trace.steps, setup.prefetch.amount)
    # The warm step takes the place of the last skipped one, and becomes step 0.
    skipped, first = setup.warm_start - 1, int(trace.starts[setup.warm_start])
    upcoming = np.zeros(trace.distinct_rows, np.uint32)
    np.maximum.at(upcoming, trace.rows[:first], trace.next_steps[:first])
    next_steps = Spool(np.uint32)
    next_steps.append(upcoming[warm_rows] - skipped)
    for start in range(first, len(trace.rows), _PIECE):
        next_steps.append(trace.next_steps[start : start + _PIECE] - skipped)
    return NextUses(next_steps.finish(), trace.steps - skipped, setup.prefetch.amount)
