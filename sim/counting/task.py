"""All that one cache's counters depend on. Setups that differ in nothing else are counted once."""

from typing import NamedTuple

from sim.config.cache import Cache
from sim.config.prefetchers import Prefetch
from sim.config.setup import Setup
from sim.config.sharding import Span
from ssdcache.planner.policies import PolicySpec


class Task(NamedTuple):
    spans: tuple[Span, ...]
    steps: int
    frozen: tuple[int, ...]  # tables
    in_dram: tuple[int, ...]
    spec: PolicySpec
    prefetch: Prefetch
    cache_rows: int
    l2_rows: int
    l2_writes_clean: bool
    memtable_rows: int
    admit_after: int
    warm_start: int
    scored_from: int
    by_table: bool
    folds: bool = False  # its records, by kind


def task_of(setup: Setup, cache: Cache) -> Task:
    return Task(
        spans=cache.spans,
        steps=cache.trace.steps,
        frozen=tuple(part.span.table for part in cache.parts if not part.trained),
        in_dram=tuple(part.span.table for part in cache.parts if part.tier.memory == "dram"),
        spec=setup.spec,
        prefetch=setup.prefetch,
        cache_rows=cache.cache_rows,
        l2_rows=cache.l2_rows,
        l2_writes_clean=setup.stack.l2_write_back(setup) == "all",
        memtable_rows=setup.io(cache).memtable_rows,
        admit_after=setup.run.admit_after,
        warm_start=setup.run.warm_start,
        scored_from=setup.scored_from(cache.trace),
        by_table=setup.run.details,
    )
