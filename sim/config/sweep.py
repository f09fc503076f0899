"""From a command's options to its list of setups."""

import math
from collections.abc import Hashable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from sim.config.curves import Curves
from sim.config.device import DEFAULT_CLASS, find_device
from sim.config.estimable import beyond_forecasts, job_steps_of, smallest_sampled
from sim.config.layout import Layout
from sim.config.placement import Budget, Scores, place_tables
from sim.config.prefetchers import Prefetch, parse_prefetch
from sim.config.setup import Setup
from sim.config.sharding import SubTraces, shard_tables
from sim.config.sharing import WAYS
from sim.config.sizes import stored_rows, table_shapes, used_rows
from sim.config.stacks import find_stack
from sim.config.stacks.stack import Stack
from sim.config.tiers import Memory
from sim.options import DEFAULT_STEP_MS, MAX_RANKS, JobOptions, RowOptions, RunOptions
from sim.support.names import Names
from sim.support.units import Size, in_rows
from sim.traces.trace import Trace
from ssdcache.checks import whole_number
from ssdcache.errors import InputError
from ssdcache.planner.policies import FBGEMM_LFU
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
        self.traces = SubTraces(trace)
        self.run, self.job = run.only(RunOptions), job.only(JobOptions)
        self.stacks = list(dict.fromkeys(map(find_stack, run.stack)))
        self.devices = [find_device(name) for name in run.device or [DEFAULT_CLASS]]
        self.step_times = run.step_time or [trace.step_time_ms or DEFAULT_STEP_MS]
        lengths = [job_steps_of(job, step_ms) or trace.steps for step_ms in self.step_times]
        if run.warm_start >= (steps := min(trace.steps, *lengths)):
            raise InputError(
                f"--warm-start {run.warm_start} leaves none of the trace's {steps} steps"
            )
        self._forecasts = max(lengths) > trace.steps
        self.curves = Curves(self.traces, self.run)
        names = [table.name for table in trace.tables]
        frozen = set(Names(names, "table").match_all(job.frozen or []))
        self._trained = [run.mode == "train" and name not in frozen for name in names]
        declared_ranks = 1 + max(table.rank or 0 for table in trace.tables)
        self._ranks = job.ranks or whole_number("--ranks", declared_ranks, 1, MAX_RANKS)
        # Stacks are compared under one optimizer: the default that is not merely SGD.
        own = [stack.optimizer for stack in self.stacks if stack.optimizer != Stack.optimizer]
        self._optimizer = rows.optimizer or (own[0] if own else Stack.optimizer)
        self._shapes = table_shapes(trace, rows)
        self._shards = shard_tables(trace, self._shapes, self._ranks, job.sharding)
        self._layouts: dict[Hashable, Layout] = {}

    def setups(self) -> list[Setup]:
        """A stack is swept over only those lists that mean something in it."""
        setups: list[Setup] = []
        for stack in self.stacks:
            l2 = [in_rows(0)] if "l2" in stack.ignores else self.run.l2
            l2 = [size.resolved(self.trace.distinct_rows) for size in l2]
            caches = self.pairs(stack), self._l1_sizes(stack), l2
            machines = self.devices, self.run.drives if stack.has_drive else [0], self.step_times
            runs = math.prod(len(choices) for group in (caches, machines) for choices in group)
            if len(setups) + runs > MAX_RUNS:
                raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs")
            placed = [self.setup(stack, *pair, l1, l2) for pair, l1, l2 in product(*caches)]
            setups += [
                self._paced(replace(setup, device=device, drives=drives), step_ms)
                for setup, device, drives, step_ms in product(placed, *machines)
            ]
        return setups

    def pairs(self, stack: Stack) -> list[tuple[str, Prefetch]]:
        """Its policies, each with its prefetchers. `all` is those that can run."""
        run = self.run
        prefetches = list(map(parse_prefetch, run.prefetch or ["lookahead:1"]))
        custom = [prefetch for prefetch in prefetches if prefetch.custom]
        if len({prefetch.name for prefetch in custom}) < len({id(p.custom) for p in custom}):
            raise InputError("each of your prefetchers needs a name of its own")
        needed = [prefetch.kind.variant[0] for prefetch in prefetches if prefetch.kind.variant]
        every = run.policy == ["all"]
        policies = stack.policies if every else run.policy or needed[:1] or ["fbgemm"]
        unpipelined = {} if run.prefetch else {FBGEMM_LFU.name: parse_prefetch("none")}
        pairs = [(name, unpipelined.get(name, p)) for name, p in product(policies, prefetches)]
        possible = [
            (name, p)
            for name, p in pairs
            if not (p.refusal(name) or (name == FBGEMM_LFU.name and p.depth))
            and not (self._forecasts and beyond_forecasts(name, p, run.admit_after))
        ]
        return (possible if every else pairs) or pairs[:1]

    def setup(self, stack: Stack, policy: str, prefetch: Prefetch, l1: Size, l2: Size) -> Setup:
        basis = "recorded" if self.trace.step_time_ms else "assumed"
        setup = Setup(
            run=self.run,
            job=self.job,
            stack=stack,
            policy=policy,
            prefetch=prefetch,
            optimizer=self._optimizer,
            ranks=self._ranks,
            ranks_per_host=min(self.job.ranks_per_host or self._ranks, self._ranks),
            l1=l1,
            l2=l2,
            step_time_ms=self.step_times[0],
            step_time_basis="given" if self.run.step_time else basis,
            job_steps=job_steps_of(self.job, self.step_times[0]),
            device=self.devices[0],
            drives=max(self.run.drives) * stack.has_drive,
            place=self.job.place,
            tiers=(),
        )
        return self.placed(setup)

    def placed(self, setup: Setup) -> Setup:
        """The tables are placed in what the caches leave of the budgets."""
        tables = self.trace.tables
        widths = {
            shape: setup.stack.row_bytes(shape, setup.optimizer) for shape in set(self._shapes)
        }
        # Sizes matter only to rules, and a forecast of them takes a pass over the trace.
        steps = setup.job_steps if setup.place else None
        whole = self.traces.of(self.traces.whole, steps)
        used = used_rows(whole, self.curves.outlook(whole, steps))
        sizes = [
            stored_rows(table, rows) * setup.stack.resident_row_bytes(shape, setup.optimizer)
            for table, rows, shape in zip(tables, used, self._shapes, strict=True)
        ]
        names, budgets = (
            [table.name for table in tables],
            self._budgets(setup, max(widths.values())),
        )
        tiers = place_tables(self.scores(setup), names, sizes, self._trained, budgets)
        return self.changed(setup, tiers=tiers)

    def changed(self, setup: Setup, **changes: Any) -> Setup:
        """With its caches built anew, and its tables where they were."""
        setup = replace(setup, **changes)
        return self.layout(setup).sized(setup)

    def layout(self, setup: Setup) -> Layout:
        key = setup.stack, setup.tiers, setup.prefetch.depth, setup.job_steps
        if key not in self._layouts:
            self._layouts[key] = Layout(
                setup, self._shards, self._trained, self.traces, self.curves
            )
        return self._layouts[key]

    def scores(self, setup: Setup) -> Scores:
        return Scores(setup.place, *setup.stack.tiers[:1])

    def _paced(self, setup: Setup, step_ms: float) -> Setup:
        paced = replace(setup, step_time_ms=step_ms, job_steps=job_steps_of(self.job, step_ms))
        return paced if paced.job_steps == setup.job_steps else self.placed(paced)

    def _l1_sizes(self, stack: Stack) -> list[Size]:
        run, trace = self.run, self.trace
        if run.load_factor:
            if run.cache is not None:
                raise InputError("--cache and --load-factor both size L1; use one of them")
            if trace.declared_rows is None:
                raise InputError("--load-factor needs the tables' heights; give --table-rows")
            return [Size(factor, "factor") for factor in run.load_factor]
        if run.cache:
            return [size.resolved(trace.distinct_rows) for size in run.cache]
        if run.cache is None and stack.load_factor and trace.declared_rows is not None:
            return [Size(stack.load_factor, "factor")]
        # One size for all the prefetchers, so that they can be compared.
        deepest = max(self.pairs(stack), key=lambda pair: pair[1].depth)
        unsized = self.setup(stack, *deepest, in_rows(0), in_rows(0))
        pinned = unsized.rows_in_flight()
        if run.cache is None:
            return [in_rows(max(trace.distinct_rows // 10, 2 * pinned, 1))]
        distinct = unsized.most_on_a_rank(lambda cache: cache.used_rows)
        smallest = min(max(pinned, distinct // 1000), distinct // 16)
        smallest = max(smallest, smallest_sampled(trace.rate) + WAYS)
        return list(map(in_rows, ladder(smallest, max(distinct, smallest))))

    def _budgets(self, setup: Setup, row_bytes: int) -> dict[Memory, Budget]:
        l1_rows = setup.l1.rows(row_bytes, 0)
        if setup.l1.unit == "factor":
            l1_rows = int(setup.l1.amount * (self.trace.declared_rows or 0) / setup.ranks)
        l2_bytes = setup.l2.rows(row_bytes, 0) * (setup.stack.l2_row_bytes(row_bytes) or 0)
        # For each memory: its budget, the ranks that share it, and what each one's cache takes.
        memories: dict[Memory, tuple[int | None, int, int]] = {
            "hbm": (self.job.hbm_budget, 1, l1_rows * (row_bytes + TAG_BYTES)),
            "dram": (self.job.dram_budget, setup.ranks_per_host, l2_bytes),
        }
        budgets = {}
        for memory, (budget, sharing, reserved) in memories.items():
            # Without rules a table has no other tier, so it stays, and the run says what it needs.
            if budget is None or not setup.place:
                continue
            if self.job.sharding == "table":
                holders = [shard.rank // sharing for shard in self._shards]
                ranks = {holder: min(sharing, setup.ranks - holder * sharing) for holder in holders}
                budgets[memory] = Budget(
                    holders, {h: budget - reserved * n for h, n in ranks.items()}
                )
            else:  # every rank holds about an equal part of every table
                room = (budget - reserved * sharing) * setup.ranks / sharing
                budgets[memory] = Budget([0] * len(self._shapes), {0: room})
        return budgets
