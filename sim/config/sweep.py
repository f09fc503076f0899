"""From a command's options to its list of setups."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import product

import numpy as np

from sim.config.device import DEFAULT_CLASS, find_device
from sim.config.placement import OPERATIONS, Scores, place_tables
from sim.config.prefetch import Prefetch, parse_prefetch
from sim.config.setup import CacheSetup, Setup, unsupported
from sim.config.sharding import MAX_RANKS, RankTraces, assign_tables
from sim.model import memory
from sim.options import JobOptions, RowOptions, RunOptions
from sim.support.lists import as_list, whole_numbers
from sim.support.names import match_all
from sim.support.units import parse_bytes, parse_duration_ms, parse_size
from sim.traces.trace import Trace
from ssdcache.checks import one_of, whole_number
from ssdcache.errors import InputError
from ssdcache.planner.policies import POLICIES
from ssdcache.rows.shape import TAG_BYTES, RowShape

DEFAULT_DIM = 128
DEFAULT_STEP_MS = 20.0
MAX_RUNS = 10_000
_MAX_ADMIT_AFTER = 2**16 - 1
_LADDER_SIZES = 8


def table_shapes(trace: Trace, rows: RowOptions) -> list[RowShape]:
    """`--dim` is for the tables that have none of their own or, if all have one, for all."""
    dims = [table.dim for table in trace.tables]
    if rows.dim is not None and all(dims):
        dims = [None] * len(dims)
    default = DEFAULT_DIM if rows.dim is None else rows.dim
    return [RowShape(dim or default, rows.dtype, rows.optimizer) for dim in dims]


def ladder(smallest: int, largest: int, sizes: int = _LADDER_SIZES) -> list[int]:
    steps = np.geomspace(max(smallest, 1), max(largest, 1), sizes)
    return sorted({round(size) for size in steps})


class Sweep:
    """Checks the options when it is made. What is wrong with one setup alone is left to its run."""

    def __init__(self, trace: Trace, rows: RowOptions, run: RunOptions, job: JobOptions) -> None:
        self.trace = trace
        self.rank_traces = RankTraces(trace)
        self.scores = Scores([job.place] if isinstance(job.place, str) else job.place)
        self._run = run
        self._shapes = table_shapes(trace, rows)
        self.pairs = _pairs(run)
        self.devices = [
            find_device(name) for name in as_list("--device", run.device or DEFAULT_CLASS)
        ]
        self.drives = whole_numbers("--drives", run.drives, 1)
        self.step_times = [trace.step_time_ms or DEFAULT_STEP_MS]
        basis = "recorded" if trace.step_time_ms else "assumed"
        if run.step_time is not None:
            times = as_list("--step-time", run.step_time)
            self.step_times, basis = [parse_duration_ms("--step-time", t) for t in times], "given"
        self.base = self._base(job, basis)

    def setups(self) -> list[Setup]:
        run, setups = self._run, []
        l2_sizes = [self._rows("--l2", size) for size in as_list("--l2", run.l2)]
        choices = (
            self.pairs,
            self._cache_sizes(),
            l2_sizes,
            self.devices,
            self.drives,
            self.step_times,
        )
        if np.prod([len(choice) for choice in choices], dtype=float) > MAX_RUNS:
            raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs")
        for (policy, prefetch), cache_rows, l2_rows, device, drives, step_ms in product(*choices):
            setup = self.setup(policy, prefetch, cache_rows, l2_rows)
            setups.append(replace(setup, device=device, drives=drives, step_time_ms=step_ms))
        return setups

    def setup(self, policy: str, prefetch: Prefetch, cache_rows: int, l2_rows: int) -> Setup:
        """The tables are placed in what the caches leave of the budgets."""
        cache = replace(
            self.base.cache,
            policy=policy,
            prefetch=prefetch,
            cache_rows=cache_rows and POLICIES[policy].capacity(cache_rows),
            l2_rows=l2_rows,
        )
        return self.placed(replace(self.base, cache=cache, asked_rows=cache_rows), self.scores)

    def placed(self, setup: Setup, scores: Scores) -> Setup:
        cache = setup.cache
        sizes = np.array([memory.table_rows(self.trace), setup.table_row_bytes], object).prod(0)

        def overflowing(tiers: Sequence[str]) -> list[int]:
            for tier, budget, group, reserved in (
                (
                    "hbm",
                    setup.hbm_budget,
                    1,
                    cache.cache_rows * (setup.shape.row_bytes + TAG_BYTES),
                ),
                (
                    "dram",
                    setup.dram_budget,
                    setup.ranks_per_host,
                    memory.dram(self.trace, setup)["l2_bytes"],
                ),
            ):
                for first in range(0, cache.ranks * (budget is not None), group):
                    ranks = range(first, min(first + group, cache.ranks))
                    shares = self._shares(cache, ranks) * (np.array(tiers) == tier)
                    if shares.any() and shares @ sizes + reserved * len(ranks) > (budget or 0):
                        return [int(table) for table in np.flatnonzero(shares)]
            return []

        names = [table.name for table in self.trace.tables]
        tiers = place_tables(scores, names, list(sizes), cache.trained, overflowing)
        # Rows in the cache are as wide as the widest table that passes through it.
        cached = [shape for shape, tier in zip(self._shapes, tiers, strict=True) if tier != "hbm"]
        widest = max(cached or self._shapes, key=lambda shape: shape.dim)
        return replace(setup, cache=replace(cache, tiers=tiers), shape=widest, place=scores.rules)

    def cached_traces(self, setup: Setup) -> list[Trace]:
        return [self.rank_traces.get(setup.cache, rank).cached for rank in range(setup.cache.ranks)]

    def resident_bytes(self, setup: Setup) -> int:
        """The most that the tables in `hbm` take on any rank."""
        rank_traces = (self.rank_traces.get(setup.cache, rank) for rank in range(setup.cache.ranks))
        return max(memory.table_bytes(rank_trace.whole, setup, "hbm") for rank_trace in rank_traces)

    def _shares(self, cache: CacheSetup, ranks: range) -> np.ndarray:
        """How much of each table those ranks hold."""
        if cache.table_ranks is None:
            return np.full(len(cache.tiers), len(ranks) / cache.ranks)
        return np.array([float(rank in ranks) for rank in cache.table_ranks])

    def _base(self, job: JobOptions, step_time_basis: str) -> Setup:
        trace, run = self.trace, self._run
        mode = one_of("--mode", run.mode, OPERATIONS)
        names = [table.name for table in trace.tables]
        frozen = (
            match_all(names, as_list("--frozen", job.frozen), "table")
            if job.frozen is not None
            else []
        )
        declared_ranks = 1 + max(table.rank or 0 for table in trace.tables)
        ranks = whole_number(
            "--ranks", declared_ranks if job.ranks is None else job.ranks, 1, MAX_RANKS
        )
        by_table = one_of("--sharding", job.sharding, ("table", "row")) == "table"
        per_host = ranks if job.ranks_per_host is None else job.ranks_per_host
        if whole_number("--warm-start", run.warm_start, 0) >= trace.steps:
            raise InputError(
                f"--warm-start {run.warm_start} leaves none of the trace's {trace.steps} steps"
            )
        cache = CacheSetup(
            policy=self.pairs[0][0],
            prefetch=self.pairs[0][1],
            cache_rows=0,
            l2_rows=0,
            l2_write_back=one_of("--l2-write-back", run.l2_write_back, ("dirty", "all")),
            admit_after=whole_number("--admit-after", run.admit_after, 1, _MAX_ADMIT_AFTER),
            warm_start=int(run.warm_start),
            warmup=whole_number("--warmup", run.warmup, 0),
            tiers=("ssd",) * len(names),
            trained=tuple(mode == "train" and name not in frozen for name in names),
            table_ranks=assign_tables(trace, ranks) if by_table else None,
            ranks=ranks,
            by_table=bool(run.details),
        )
        setup = Setup(
            cache=cache,
            asked_rows=0,
            shape=max(self._shapes, key=lambda shape: shape.dim),
            table_row_bytes=tuple(shape.row_bytes for shape in self._shapes),
            mode=mode,
            init=one_of("--init", run.init, ("preload", "lazy")),
            step_time_ms=self.step_times[0],
            step_time_basis=step_time_basis,
            device=self.devices[0],
            drives=self.drives[0],
            ranks_per_host=min(whole_number("--ranks-per-host", per_host, 1), ranks),
            hbm_budget=None
            if job.hbm_budget is None
            else parse_bytes("--hbm-budget", job.hbm_budget),
            dram_budget=None
            if job.dram_budget is None
            else parse_bytes("--dram-budget", job.dram_budget),
            place=(),
        )
        return self.placed(setup, self.scores)

    def _cache_sizes(self) -> list[int]:
        run, ranks = self._run, self.base.cache.ranks
        if run.load_factor is not None:
            if run.cache is not None:
                raise InputError("--cache and --load-factor both size L1; use one of them")
            if self.trace.declared_rows is None:
                raise InputError("--load-factor needs the tables' heights; give --table-rows")
            heights = memory.stored_rows(self.trace, self.base, "dram", "ssd", "readonly")
            factors = as_list("--load-factor", run.load_factor)
            return [max(int(_load_factor(factor) * heights / ranks), 1) for factor in factors]
        if run.cache is not None and str(run.cache).lower() != "auto":
            return [self._rows("--cache", size) for size in as_list("--cache", run.cache)]
        # One size for all the prefetchers, so that they can be compared.
        depth = max(prefetch.depth for _, prefetch in self.pairs)
        traces = self.cached_traces(self.base)
        pinned = max(trace.most_pinned(depth) for trace in traces)
        distinct = max(trace.distinct_rows for trace in traces)
        if run.cache is None:
            return [max(distinct // 10, 2 * pinned, 1)]
        return ladder(min(max(pinned, distinct // 1000), distinct // 16), distinct)

    def _rows(self, flag: str, size: object) -> int:
        if flag == "--l2" and str(size).lower() == "none":
            return 0
        return parse_size(flag, size).rows(self.base.shape.row_bytes, self.trace.distinct_rows)


def _pairs(run: RunOptions) -> list[tuple[str, Prefetch]]:
    prefetches = [parse_prefetch(value) for value in as_list("--prefetch", run.prefetch)]
    if len({p.name for p in prefetches if p.custom}) < len(
        {id(p.custom) for p in prefetches if p.custom}
    ):
        raise InputError("each of your prefetchers needs a name of its own")
    if str(run.policy).lower() == "all":
        return [pair for pair in product(POLICIES, prefetches) if not unsupported(*pair)]
    default = "lru" if any(prefetch.window for prefetch in prefetches) else "fbgemm"
    names = as_list("--policy", default if run.policy is None else run.policy)
    return list(product([one_of("policy", name, POLICIES) for name in names], prefetches))


def _load_factor(value: object) -> Decimal:
    try:
        factor = Decimal(str(value))
        if 0 < factor <= 1:
            return factor
    except ArithmeticError:
        pass
    raise InputError(f"--load-factor must be above 0 and at most 1, not {value!r}")
