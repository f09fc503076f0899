"""One fully resolved configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sim.config.device import CLASSES, Device
from sim.config.prefetchers import Prefetch
from sim.config.tiers import Tier
from sim.config.warmup import first_scored
from sim.options import JobOptions, RunOptions
from sim.traces.trace import Trace
from ssdcache.errors import InputError
from ssdcache.planner.policies import PolicySpec
from ssdcache.rows.shape import RowShape

MAX_CACHE_ROWS = 2**34


@dataclass(frozen=True, kw_only=True)
class CacheSetup:
    """All that the counters depend on. Setups that differ in nothing else are counted once."""

    policy: str
    cache_rows: int
    l2_rows: int
    l2_write_back: str
    prefetch: Prefetch
    admit_after: int
    warm_start: int
    tiers: tuple[Tier, ...]  # by table
    trained: tuple[bool, ...]  # by table
    table_ranks: tuple[int, ...] | None  # by table; None if rows are sharded
    ranks: int
    by_table: bool

    @property
    def spec(self) -> PolicySpec:
        return self.prefetch.policy_spec(self.policy)

    @property
    def writes_to_drive(self) -> bool:
        return any(
            t.on_drive and trained for t, trained in zip(self.tiers, self.trained, strict=True)
        )

    def check(self) -> None:
        if not 1 <= self.cache_rows <= MAX_CACHE_ROWS or self.l2_rows > MAX_CACHE_ROWS:
            raise InputError(
                f"a cache must have from 1 to {MAX_CACHE_ROWS:,} rows, "
                f"not {max(self.cache_rows, self.l2_rows * bool(self.cache_rows)):,}"
            )
        if problem := self.prefetch.refusal(self.policy):
            raise InputError(problem)

    def fbgemm_gaps(self) -> list[str]:
        """What FBGEMM lacks today to run this."""
        behind_l1 = {tier.memory for tier in self.tiers if tier.cached}
        gaps = {
            f"the {self.policy} policy": self.policy != "fbgemm",
            self.prefetch.name: self.prefetch.depth > 1 or not self.prefetch.only_looks_ahead,
            "an admission filter": self.admit_after > 1,
            "a warm start": self.warm_start,
            **{tier.fbgemm_lacks: tier.fbgemm_lacks for tier in self.tiers},
            "one L1 for tables in DRAM and on the drive": len(behind_l1) > 1,
        }
        return [gap for gap, applies in gaps.items() if applies]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One choice from each list of a sweep. The options that are no list are in `run` and `job`."""

    run: RunOptions
    job: JobOptions
    cache: CacheSetup
    asked_rows: int  # before rounding to whole sets
    shape: RowShape
    table_row_bytes: tuple[int, ...]
    step_time_ms: float
    step_time_basis: str  # assumed, given or recorded
    device: Device
    drives: int
    ranks_per_host: int
    place: tuple[str, ...]

    def over_budget(self, totals: Mapping[str, Any]) -> dict[str, int]:
        """The memories of which a run needs more than there is, and their budgets."""
        budgets = {"hbm": self.job.hbm_budget, "dram": self.job.dram_budget}
        return {
            name: most
            for name, most in budgets.items()
            if most is not None and totals[f"{name}_bytes"] > most
        }

    def scored_from(self, trace: Trace) -> int:
        return first_scored(trace.steps, self.run.warmup, self.run.warm_start)

    def to_dict(self, trace: Trace) -> dict[str, Any]:
        cache, names = self.cache, [table.name for table in trace.tables]
        frozen = [name for name, trained in zip(names, cache.trained, strict=True) if not trained]
        plain = {
            name: value
            for name in RunOptions.declared
            if isinstance(value := getattr(self.run, name), str | int) and name != "details"
        }
        return {
            "policy": cache.policy,
            "cache_rows": cache.cache_rows,
            "l2_rows": cache.l2_rows,
            "prefetch": cache.prefetch.name,
            **plain,
            "dim": self.shape.dim,
            "dtype": self.shape.dtype,
            "optimizer": self.shape.optimizer,
            "row_bytes": self.shape.row_bytes,
            "frozen": frozen if self.run.mode == "train" else [],
            "step_time_ms": self.step_time_ms,
            "step_time_basis": self.step_time_basis,
            "device": self.device.name,
            "device_profile": None if self.device.name in CLASSES else self.device.profile(),
            "drives": self.drives,
            "place": list(self.place),
            "placement": {name: tier.name for name, tier in zip(names, cache.tiers, strict=True)},
            "hbm_budget_bytes": self.job.hbm_budget,
            "dram_budget_bytes": self.job.dram_budget,
            "ranks": cache.ranks,
            "ranks_per_host": self.ranks_per_host,
            "sharding": self.job.sharding,
            "table_ranks": cache.table_ranks and dict(zip(names, cache.table_ranks, strict=True)),
            **trace.reading.options,
        }
