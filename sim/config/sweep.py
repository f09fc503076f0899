"""From a command's options to its list of setups."""

import math
from dataclasses import replace
from itertools import product

import numpy as np

from sim.config.device import DEFAULT_CLASS, find_device
from sim.config.placement import Budget, Scores, place_tables
from sim.config.prefetchers import Prefetch, parse_prefetch
from sim.config.setup import CacheSetup, Setup
from sim.config.sharding import RankTraces, assign_tables
from sim.config.sizes import L2_OVERHEAD_BYTES, table_rows, table_shapes
from sim.config.tiers import Memory
from sim.options import DEFAULT_STEP_MS, MAX_RANKS, JobOptions, RowOptions, RunOptions
from sim.support.names import Names
from sim.support.units import Size
from sim.traces.trace import Trace
from ssdcache.checks import whole_number
from ssdcache.errors import InputError
from ssdcache.planner.policies import POLICIES
from ssdcache.rows.shape import TAG_BYTES

MAX_RUNS = 10_000
_LADDER_SIZES = 8


def ladder(smallest: int, largest: int, sizes: int = _LADDER_SIZES) -> list[int]:
    steps = np.geomspace(max(smallest, 1), max(largest, 1), sizes)
    return sorted({round(size) for size in steps})


class Sweep:
    """Checks the options when it is made. What is wrong with one setup alone is left to its run."""

    def __init__(self, trace: Trace, rows: RowOptions, run: RunOptions, job: JobOptions) -> None:
        self.trace = trace
        self.rank_traces = RankTraces(trace)
        self.scores = Scores(job.place)
        self._shapes = table_shapes(trace, rows)
        self.pairs = _pairs(run)
        self.devices = [find_device(name) for name in run.device or [DEFAULT_CLASS]]
        self.step_times = run.step_time or [trace.step_time_ms or DEFAULT_STEP_MS]
        self.base = self._base(run.only(RunOptions), job.only(JobOptions))

    def setups(self) -> list[Setup]:
        run = self.base.run
        caches = self.pairs, self._cache_sizes(), list(map(self._rows, run.l2))
        machines = self.devices, run.drives, self.step_times
        if math.prod(len(choices) for group in (caches, machines) for choices in group) > MAX_RUNS:
            raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs")
        placed = [self.setup(*pair, l1, l2) for pair, l1, l2 in product(*caches)]
        return [
            replace(setup, device=device, drives=drives, step_time_ms=step_ms)
            for setup, device, drives, step_ms in product(placed, *machines)
        ]

    def setup(self, policy: str, prefetch: Prefetch, cache_rows: int, l2_rows: int) -> Setup:
        cache = replace(
            self.base.cache,
            policy=policy,
            prefetch=prefetch,
            cache_rows=cache_rows and POLICIES[policy].capacity(cache_rows),
            l2_rows=l2_rows,
        )
        return self.placed(replace(self.base, cache=cache, asked_rows=cache_rows), self.scores)

    def placed(self, setup: Setup, scores: Scores) -> Setup:
        """The tables are placed in what the caches leave of the budgets."""
        cache, names = setup.cache, [table.name for table in self.trace.tables]
        sizes = list(map(int.__mul__, table_rows(self.trace), setup.table_row_bytes))
        tiers = place_tables(scores, names, sizes, cache.trained, _budgets(setup))
        # Rows in the cache are as wide as the widest table that passes through it.
        cached = [shape for shape, tier in zip(self._shapes, tiers, strict=True) if tier.cached]
        widest = max(cached or self._shapes, key=lambda shape: shape.dim)
        return replace(setup, cache=replace(cache, tiers=tiers), shape=widest, place=scores.rules)

    def cached_traces(self, setup: Setup) -> list[Trace]:
        return [self.rank_traces.get(setup.cache, rank).cached for rank in range(setup.cache.ranks)]

    def _base(self, run: RunOptions, job: JobOptions) -> Setup:
        trace = self.trace
        names = [table.name for table in trace.tables]
        frozen = set(Names(names, "table").match_all(job.frozen or []))
        declared_ranks = 1 + max(table.rank or 0 for table in trace.tables)
        ranks = job.ranks or whole_number("--ranks", declared_ranks, 1, MAX_RANKS)
        if run.warm_start >= trace.steps:
            raise InputError(
                f"--warm-start {run.warm_start} leaves none of the trace's {trace.steps} steps"
            )
        cache = CacheSetup(
            policy=self.pairs[0][0],
            prefetch=self.pairs[0][1],
            cache_rows=0,
            l2_rows=0,
            l2_write_back=run.l2_write_back,
            admit_after=run.admit_after,
            warm_start=run.warm_start,
            tiers=(),
            trained=tuple(run.mode == "train" and name not in frozen for name in names),
            table_ranks=assign_tables(trace, ranks) if job.sharding == "table" else None,
            ranks=ranks,
            by_table=run.details,
        )
        basis = "recorded" if trace.step_time_ms else "assumed"
        setup = Setup(
            run=run,
            job=job,
            cache=cache,
            asked_rows=0,
            shape=max(self._shapes, key=lambda shape: shape.dim),
            table_row_bytes=tuple(shape.row_bytes for shape in self._shapes),
            step_time_ms=self.step_times[0],
            step_time_basis="given" if run.step_time else basis,
            device=self.devices[0],
            drives=run.drives[0],
            ranks_per_host=min(job.ranks_per_host or ranks, ranks),
            place=(),
        )
        return self.placed(setup, self.scores)

    def _cache_sizes(self) -> list[int]:
        run, cache = self.base.run, self.base.cache
        if run.load_factor:
            if run.cache is not None:
                raise InputError("--cache and --load-factor both size L1; use one of them")
            if self.trace.declared_rows is None:
                raise InputError("--load-factor needs the tables' heights; give --table-rows")
            tables = zip(table_rows(self.trace), cache.tiers, strict=True)
            heights = sum(rows for rows, tier in tables if tier.cached)
            return [max(int(factor * heights / cache.ranks), 1) for factor in run.load_factor]
        if run.cache:
            return list(map(self._rows, run.cache))
        # One size for all the prefetchers, so that they can be compared.
        depth = max(prefetch.depth for _, prefetch in self.pairs)
        traces = self.cached_traces(self.base)
        pinned = max(trace.most_pinned(depth) for trace in traces)
        if run.cache is None:
            return [max(self.trace.distinct_rows // 10, 2 * pinned, 1)]
        distinct = max(trace.distinct_rows for trace in traces)
        return ladder(min(max(pinned, distinct // 1000), distinct // 16), distinct)

    def _rows(self, size: Size) -> int:
        return size.rows(self.base.shape.row_bytes, self.trace.distinct_rows)


def _budgets(setup: Setup) -> dict[Memory, Budget]:
    cache, row_bytes = setup.cache, setup.shape.row_bytes
    # For each memory: its budget, the ranks that share it, and what each one's cache takes of it.
    memories: dict[Memory, tuple[int | None, int, int]] = {
        "hbm": (setup.job.hbm_budget, 1, cache.cache_rows * (row_bytes + TAG_BYTES)),
        "dram": (
            setup.job.dram_budget,
            setup.ranks_per_host,
            cache.l2_rows * (row_bytes + L2_OVERHEAD_BYTES),
        ),
    }
    budgets = {}
    for memory, (budget, sharing, reserved) in memories.items():
        if budget is None:
            continue
        if cache.table_ranks is None:  # every rank holds an equal part of every table
            room = (budget - reserved * sharing) * cache.ranks / sharing
            budgets[memory] = Budget([0] * len(cache.trained), {0: room})
        else:
            holders = [rank // sharing for rank in cache.table_ranks]
            ranks = {holder: min(sharing, cache.ranks - holder * sharing) for holder in holders}
            budgets[memory] = Budget(holders, {h: budget - reserved * n for h, n in ranks.items()})
    return budgets


def _pairs(run: RunOptions) -> list[tuple[str, Prefetch]]:
    prefetches = list(map(parse_prefetch, run.prefetch))
    custom = [prefetch for prefetch in prefetches if prefetch.custom]
    if len({prefetch.name for prefetch in custom}) < len({id(p.custom) for p in custom}):
        raise InputError("each of your prefetchers needs a name of its own")
    if run.policy == ["all"]:
        return [(name, p) for name, p in product(POLICIES, prefetches) if not p.refusal(name)]
    needed = [prefetch.kind.variant[0] for prefetch in prefetches if prefetch.kind.variant]
    return list(product(run.policy or needed[:1] or ["fbgemm"], prefetches))
