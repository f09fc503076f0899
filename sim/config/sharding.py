"""Divides a global trace among ranks, and takes out the tables that never enter the cache."""

import threading
from typing import NamedTuple

import numpy as np

from sim.config.setup import CacheSetup
from sim.traces.subset import row_ids, subset
from sim.traces.trace import Trace
from ssdcache.errors import InputError


class RankTrace(NamedTuple):
    whole: Trace  # all that the rank looks up
    cached: Trace  # less its tables in `hbm`


def assign_tables(trace: Trace, ranks: int) -> tuple[int, ...]:
    """A table goes where `--tables` says. The others, busiest first, go to the least busy rank.

    A table's load is its distinct rows a step, which is what its rank's cache must look up.
    """
    if ranks == 1:
        return (0,) * len(trace.tables)
    loads = np.bincount(trace.row_tables, trace.uses(), len(trace.tables))
    busy = np.zeros(ranks)
    assigned = [0] * len(trace.tables)
    for at in sorted(range(len(loads)), key=lambda at: (trace.tables[at].rank is None, -loads[at])):
        table = trace.tables[at]
        assigned[at] = int(busy.argmin()) if table.rank is None else table.rank
        if assigned[at] >= ranks:
            raise InputError(
                f"table {table.name!r} is on rank {table.rank}, but --ranks is {ranks}"
            )
        busy[assigned[at]] += loads[at]
    return tuple(assigned)


class RankTraces:
    """Makes each rank's trace once, whichever thread asks for it first."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._ranks: dict[object, Trace] = {}
        self._cached: dict[object, Trace] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Trace]]:
        return RankTraces, (self.trace,)

    def of_rank(self, ranks: int, table_ranks: tuple[int, ...] | None, rank: int) -> Trace:
        with self._lock:
            key = ranks, table_ranks, rank
            if key not in self._ranks:
                self._ranks[key] = self.trace if ranks == 1 else _rank_trace(self.trace, *key)
            return self._ranks[key]

    def get(self, setup: CacheSetup, rank: int) -> RankTrace:
        whole = self.of_rank(setup.ranks, setup.table_ranks, rank)
        cached = tuple(tier.cached for tier in setup.tiers)
        with self._lock:
            key = whole, cached
            if key not in self._cached:
                self._cached[key] = whole if all(cached) else _of_tables(whole, cached)
            return RankTrace(whole, self._cached[key])


def _of_tables(trace: Trace, kept: tuple[bool, ...]) -> Trace:
    heights = [table.height * keep for table, keep in zip(trace.tables, kept, strict=True)]
    return subset(trace, np.array(kept)[trace.row_tables], heights)


def _rank_trace(trace: Trace, ranks: int, table_ranks: tuple[int, ...] | None, rank: int) -> Trace:
    """Its keys are its own, as in FBGEMM: local row numbers, after its own tables' heights."""
    if table_ranks is not None:
        return _of_tables(trace, tuple(owner == rank for owner in table_ranks))
    # TorchRec's row-wise sharding: contiguous blocks of ceil(height / ranks) rows.
    heights = np.array([table.height for table in trace.tables])
    blocks = np.maximum(-(-heights // ranks), 1)
    row_ranks, local_ids = np.divmod(row_ids(trace), blocks[trace.row_tables])
    local_heights = np.clip(heights - rank * blocks, 0, blocks)
    return subset(trace, row_ranks == rank, local_heights.tolist(), local_ids)
