"""All that one cache's counters depend on. Setups that differ in nothing else are counted once."""

from typing import NamedTuple

from sim.config.cache import Span
from sim.layout.layout import Layout
from ssdcache.planner.policies import PolicySpec
from ssdcache.planner.prefetchers import Prefetch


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
    alone: bool  # no other records will be laid beside its own, step by step
    on_sample: bool  # it is only to guide a search


def tasks_of(layout: Layout, by_table: bool, on_sample: bool = False) -> tuple[Task, ...]:
    """One for each cache."""
    scheme, alone = layout.stack.scheme, len(layout.holders) == 1 and not layout.forecasts
    return tuple(
        Task(
            spans=cache.spans,
            steps=layout.steps,
            frozen=tuple(part.span.table for part in cache.parts if not part.trained),
            in_dram=tuple(part.span.table for part in cache.parts if part.tier.memory == "dram"),
            spec=scheme.spec,
            prefetch=scheme.prefetch,
            cache_rows=cache.cache_rows,
            l2_rows=cache.l2_rows,
            l2_writes_clean=layout.stack.l2_write_back() == "all",
            memtable_rows=io.memtable_rows,
            admit_after=scheme.admit_after,
            warm_start=scheme.warm_start,
            scored_from=layout.scored_from,
            by_table=by_table,
            alone=alone,
            on_sample=on_sample,
        )
        for cache, io in zip(layout.caches, layout.ios, strict=True)
    )
