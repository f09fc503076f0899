"""One fully resolved configuration."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sim.config.cache import Cache
from sim.config.device import Device
from sim.config.estimable import beyond_forecasts, too_small_to_sample
from sim.config.stacks.stack import Choices, Io, Peaks, Stack
from sim.config.tiers import Memory, Tier
from sim.config.warmup import first_scored
from sim.options import RunOptions
from sim.support.ratios import ratio
from sim.support.units import Size
from sim.traces.trace import Trace
from ssdcache.errors import InputError

MAX_CACHE_ROWS = 2**34


@dataclass(frozen=True, kw_only=True)
class Setup(Choices):
    """The choices of one run, and the caches that its stack builds from them."""

    stack: Stack
    l1: Size  # as asked for a rank, before sharing and rounding
    l2: Size
    step_time_ms: float
    step_time_basis: str  # assumed, given or recorded
    job_steps: int | None  # None if the job is the trace
    device: Device
    drives: int
    place: tuple[str, ...]
    tiers: tuple[Tier, ...]  # by table
    caches: tuple[Cache, ...] = ()
    resident: tuple[Cache, ...] = ()  # the tables in HBM, for each rank that has some

    @property
    def widest(self) -> Cache:
        return max(self.caches or self.resident, key=lambda cache: cache.row_bytes)

    @property
    def widths_differ(self) -> bool:
        """Then a count of rows does not say how large a cache is."""
        return len({cache.row_bytes for cache in self.caches}) > 1

    @property
    def cache_rows(self) -> int:
        return self.most_on_a_rank(lambda cache: cache.cache_rows)

    @property
    def l2_rows(self) -> int:
        return self.most_on_a_rank(lambda cache: cache.l2_rows)

    @property
    def forecasts(self) -> bool:
        outlook = self.widest.outlook
        return bool(outlook and outlook.forecasts)

    @property
    def needs_drives(self) -> bool:
        return self.stack.has_drive and any(tier.on_drive for tier in self.tiers)

    def most_on_a_rank(self, amount: Callable[[Cache], int]) -> int:
        by_rank: Counter[int] = Counter()
        for cache in self.caches:
            by_rank[cache.rank] += amount(cache)
        return max(by_rank.values(), default=0)

    def rows_in_flight(self) -> int:
        return self.most_on_a_rank(lambda cache: cache.trace.most_pinned(self.prefetch.depth))

    def io(self, cache: Cache) -> Io:
        return self.stack.io(cache, self, self.device)

    @property
    def io_depth(self) -> int | None:
        """What the stack's `depth_option` is set to, or else the reads that it keeps in flight."""
        given: int | None = getattr(self.run, self.stack.depth_option[0])
        return given or self.io(self.widest).reads_in_flight

    @property
    def drives_in_use(self) -> int:
        """On the host whose caches reach the fewest: a shard of FBGEMM's lies on one drive."""
        reached: Counter[int] = Counter()
        for cache in self.caches:
            reached[cache.rank // self.ranks_per_host] += self.io(cache).most_drives or self.drives
        return min([self.drives, *reached.values()])

    def space_on_drive(self, cache: Cache) -> int | None:
        """With room for compaction. Without heights, only the length of the job can tell."""
        known = self.job_steps or cache.trace.declared_rows is not None
        if not (known and self.stack.has_drive):
            return None
        grows, space = self.job_steps and self.run.init == "lazy", self.io(cache).space
        rows = sum(
            (part.used if grows else part.rows) * (space if part.tier.compacted else 1)
            for part in cache.parts
            if part.tier.on_drive
        )
        return round(rows * cache.row_bytes)

    def drives_for_store(self, forecast: Mapping[str, Any] | None = None) -> int:
        """On the fullest host, and at the top of the forecast's range; 0 if that is not known."""
        by_host: Counter[int] = Counter()
        for cache in self.caches:
            by_host[cache.rank // self.ranks_per_host] += self.space_on_drive(cache) or 0
        caution = forecast and ratio(forecast["store_bytes_high"], forecast["store_bytes"])
        fullest = max(by_host.values(), default=0) * (caution or 1)
        return math.ceil(ratio(fullest, self.device.capacity) or 0)

    def least_memory(self, kind: Memory) -> int:
        """Of the fullest rank's HBM or host's DRAM, without what only a simulation can tell."""
        sharing = 1 if kind == "hbm" else self.ranks_per_host
        used: Counter[int] = Counter()
        for cache in self.caches:
            used[cache.rank // sharing] += sum(
                self.stack.memory(cache, self, Peaks(0, 0))[kind].values()
            )
        for tables in self.resident if kind == "hbm" else ():
            used[tables.rank] += sum(self.stack.resident_memory(tables, self).values())
        return max(used.values(), default=0)

    def check(self) -> None:
        """What is wrong with this setup alone fails only its own run."""
        for cache in self.caches:
            if not 1 <= cache.cache_rows <= MAX_CACHE_ROWS or cache.l2_rows > MAX_CACHE_ROWS:
                raise InputError(
                    f"a cache must have from 1 to {MAX_CACHE_ROWS:,} rows, "
                    f"not {max(cache.cache_rows, cache.l2_rows * bool(cache.cache_rows)):,}"
                )
        self.check_choices()
        if problem := too_small_to_sample(self.caches):
            raise InputError(problem)

    def check_choices(self) -> None:
        """All but the sizes."""
        if self.prefetch.custom:
            self.widest.trace.require_whole(f"{self.prefetch.name}, which predicts rows,")
        if problem := self.prefetch.refusal(self.policy):
            raise InputError(problem)
        if problem := next(self._refusals(), ""):
            raise InputError(f"{self.stack.name} {problem}")
        if self.forecasts and (
            problem := beyond_forecasts(self.policy, self.prefetch, self.run.admit_after)
        ):
            raise InputError(problem)

    def fbgemm_gaps(self) -> list[str]:
        """What FBGEMM lacks today to run this."""
        return [
            *self.stack.gaps(self.caches, self),
            *{t.fbgemm_lacks: 0 for t in self.tiers if t.fbgemm_lacks},
        ]

    def over_budget(self, totals: Mapping[str, Any]) -> dict[str, int]:
        """The memories of which a run needs more than there is, and their budgets."""
        budgets = {"hbm": self.job.hbm_budget, "dram": self.job.dram_budget}
        return {
            name: most
            for name, most in budgets.items()
            if most is not None and totals[f"{name}_bytes"] > most
        }

    def scored_from(self, trace: Trace) -> int:
        """Among the recorded steps that the job has."""
        steps = min(trace.steps, self.job_steps or trace.steps)
        return first_scored(steps, self.run.warmup, self.run.warm_start)

    def to_dict(self, trace: Trace) -> dict[str, Any]:
        run, names, widest = self.run, [table.name for table in trace.tables], self.widest
        holders = [(c.rank, part) for c in (*self.caches, *self.resident) for part in c.parts]
        frozen = {
            part.span.table for _, part in holders if not part.trained and run.mode == "train"
        }
        table_ranks = {part.span.table: rank for rank, part in holders}
        plain = {
            name: value
            for name in RunOptions.declared
            if isinstance(value := getattr(run, name), str | int) and name != "details"
        }
        return {
            "stack": self.stack.name,
            "policy": self.policy,
            "cache_rows": self.cache_rows,
            "l1_bytes": self.most_on_a_rank(lambda cache: cache.cache_rows * cache.row_bytes),
            "l2_rows": self.l2_rows,
            "prefetch": self.prefetch.name,
            **plain,
            "l2_write_back": self.stack.l2_write_back(self),
            "backward_time_ms": run.backward_time,
            "dim": widest.shape.dim,
            "dtype": widest.shape.dtype,
            "optimizer": self.optimizer,
            "row_bytes": widest.row_bytes,
            "frozen": [names[table] for table in sorted(frozen)],
            "step_time_ms": self.step_time_ms,
            "step_time_basis": self.step_time_basis,
            "job_steps": self.job_steps,
            "device": self.device.name,
            "device_profile": None if self.device.is_class else self.device.profile(),
            "drives": self.drives,
            "place": list(self.place),
            "placement": {name: tier.name for name, tier in zip(names, self.tiers, strict=True)},
            "hbm_budget_bytes": self.job.hbm_budget,
            "dram_budget_bytes": self.job.dram_budget,
            "ranks": self.ranks,
            "ranks_per_host": self.ranks_per_host,
            "sharding": self.job.sharding,
            "table_ranks": {name: table_ranks[at] for at, name in enumerate(names)}
            if self.job.sharding == "table"
            else None,
            **trace.reading.options,
        }

    def _refusals(self) -> Iterator[str]:
        for tier in dict.fromkeys(self.tiers):
            if self.stack.tiers and tier.name not in self.stack.tiers:
                yield f"has no tier {tier.name}; it has {' and '.join(self.stack.tiers)}"
        if self.stack.waits_in_backward and (self.run.backward_time or 0) > self.step_time_ms:
            yield "needs a --backward-time that is part of the --step-time, and no longer"
        parts = [part for cache in (*self.caches, *self.resident) for part in cache.parts]
        yield from self.stack.refusals(parts, self)
