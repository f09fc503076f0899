"""Places a setup's tables and lays its caches out, sharing the work among the setups of a trace."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial

from sim.config.cache import WAYS
from sim.config.estimable import smallest_sampled
from sim.config.placement import Rule, Scores
from sim.config.setup import Setup
from sim.config.sizes import table_shapes
from sim.config.stacks import find_stack
from sim.config.stacks.stack import Stack
from sim.config.sweep import ladder
from sim.config.tiers import Memory
from sim.config.warmup import first_scored
from sim.layout.arrangement import Arrangement
from sim.layout.checks import MAX_CACHE_ROWS
from sim.layout.layout import Layout
from sim.layout.parts import TraceParts
from sim.layout.placement import Budget, place_tables
from sim.layout.sharding import shard_tables
from sim.support.cores import cores
from sim.support.units import Size, in_rows
from sim.traces.trace import Trace
from ssdcache.rows.shape import TAG_BYTES


def stack_of(setup: Setup) -> Stack:
    return find_stack(setup.stack)(setup.workload, setup.scheme, setup.storage)


def scores_of(stack: str, rules: tuple[Rule, ...]) -> Scores:
    return Scores(rules, *find_stack(stack).tiers[:1])


class Layouts:
    def __init__(self, trace: Trace, jobs: int | None = None) -> None:
        self.trace = trace
        self.parts = TraceParts(trace, jobs or cores())
        self._shapes = shapes = cache(partial(table_shapes, trace))
        self._shards = cache(lambda dim, dtype, *how: shard_tables(trace, shapes(dim, dtype), *how))
        self._arrangements: dict[Hashable, Arrangement] = {}

    def placed(self, setup: Setup) -> Setup:
        """With its tables in what the caches leave of the budgets."""
        if setup.table_tiers:
            return replace(setup, tiers=setup.table_tiers)
        stack, workload, tables = stack_of(setup), setup.workload, self.trace.tables
        shapes = self._shapes(workload.dim, workload.dtype)
        widest = max(map(stack.row_bytes, set(shapes)))
        # Sizes matter only to rules, and a forecast of them takes a pass over the trace.
        sizes = self.table_bytes(setup) if setup.place else [0] * len(tables)
        # Without rules a table has no other tier, so it stays, and the run says what it needs.
        budgets = self._budgets(setup, stack, widest) if setup.place else {}
        names = [table.name for table in tables]
        trained = list(map(workload.trains, names))
        tiers = place_tables(scores_of(setup.stack, setup.place), names, sizes, trained, budgets)
        return replace(setup, tiers=tiers)

    def table_bytes(self, setup: Setup) -> list[int]:
        """The sizes that rules of placement go by."""
        stack, workload, tables = stack_of(setup), setup.workload, self.trace.tables
        shapes = self._shapes(workload.dim, workload.dtype)
        job_steps = None if self.trace.declared_rows else workload.job_steps  # spares a forecast
        used = self.parts.used_rows(self.parts.whole, job_steps)
        return [
            (table.height if table.height_declared else rows) * stack.resident_row_bytes(shape)
            for table, rows, shape in zip(tables, used, shapes, strict=True)
        ]

    def of(self, setup: Setup) -> Layout:
        """Of a setup that has been `placed`."""
        stack, workload, ranks = stack_of(setup), setup.workload, setup.hardware.ranks
        steps = min(self.trace.steps, workload.job_steps or self.trace.steps)
        scored_from = first_scored(steps, workload.warmup, setup.scheme.warm_start)
        how = ranks, setup.sharding, setup.table_ranks
        tables = replace(workload, step_time_ms=0), setup.tiers, how
        key = setup.stack, tables, setup.scheme.depth, setup.fitted, scored_from
        if key not in self._arrangements:
            shards = self._shards(workload.dim, workload.dtype, *how)
            self._arrangements[key] = Arrangement(self.parts, stack, shards, setup, scored_from)
        arrangement = self._arrangements[key]
        return Layout(
            stack=stack,
            hardware=setup.hardware,
            caches=arrangement.sized(stack, setup),
            resident=arrangement.resident,
            units=arrangement.units,
            steps=steps,
            scored_from=scored_from,
        )

    def rows_in_flight(self, layout: Layout, depth: int) -> int:
        """On the rank that has the most."""
        return layout.most_on_a_rank(partial(self.parts.rows_in_flight, depth=depth))

    def choose_sizes(self, unsized: Setup, whole_range: bool) -> list[Size]:
        """L1's default size, or the sizes of `--cache auto`."""
        layout = self.of(self.placed(unsized))
        pinned = self.rows_in_flight(layout, unsized.scheme.depth)
        if not whole_range:
            return [in_rows(max(self.trace.distinct_rows // 10, 2 * pinned, 1))]
        distinct = min(layout.most_on_a_rank(lambda cache: cache.used_rows), MAX_CACHE_ROWS)
        smallest = min(max(pinned, distinct // 1000), distinct // 16)
        smallest = max(smallest, smallest_sampled(self.trace.rate) + WAYS)
        return list(map(in_rows, ladder(smallest, max(distinct, smallest))))

    def _budgets(self, setup: Setup, stack: Stack, row_bytes: int) -> dict[Memory, Budget]:
        hardware, workload, ranks = setup.hardware, setup.workload, setup.hardware.ranks
        l1_rows = setup.l1.rows(row_bytes, 0)
        if setup.l1.unit == "factor":
            l1_rows = int(setup.l1.amount * (self.trace.declared_rows or 0) / ranks)
        l2_bytes = setup.l2.rows(row_bytes, 0) * (stack.l2_row_bytes(row_bytes) or 0)
        # For each memory: its budget, the ranks that share it, and what each one's cache takes.
        memories: dict[Memory, tuple[int | None, int, int]] = {
            "hbm": (hardware.hbm_budget, 1, l1_rows * (row_bytes + TAG_BYTES)),
            "dram": (hardware.dram_budget, hardware.ranks_per_host, l2_bytes),
        }
        budgets = {}
        for memory, (budget, sharing, reserved) in memories.items():
            if budget is None:
                continue
            if setup.sharding == "table":
                shards = self._shards(
                    workload.dim, workload.dtype, ranks, "table", setup.table_ranks
                )
                holders = [shard.rank // sharing for shard in shards]
                rooms = {h: budget - reserved * min(sharing, ranks - h * sharing) for h in holders}
                budgets[memory] = Budget(holders, rooms)
            else:  # every rank holds about an equal part of every table
                room = (budget - reserved * sharing) * ranks / sharing
                budgets[memory] = Budget([0] * len(self.trace.tables), {0: room})
        return budgets
