"""One fully resolved configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sim.config.device import CLASSES, Device
from sim.config.prefetch import Prefetch
from sim.traces.trace import Trace
from ssdcache.errors import InputError
from ssdcache.planner.policies import POLICIES, WINDOW, PolicySpec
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
    warmup: int
    tiers: tuple[str, ...]  # by table
    trained: tuple[bool, ...]  # by table
    table_ranks: tuple[int, ...] | None  # by table; None if rows are sharded
    ranks: int
    by_table: bool

    @property
    def spec(self) -> PolicySpec:
        return WINDOW if self.prefetch.window else POLICIES[self.policy]

    def check(self) -> None:
        if not 1 <= self.cache_rows <= MAX_CACHE_ROWS or self.l2_rows > MAX_CACHE_ROWS:
            raise InputError(
                f"a cache must have from 1 to {MAX_CACHE_ROWS:,} rows, "
                f"not {max(self.cache_rows, self.l2_rows * bool(self.cache_rows)):,}"
            )
        if problem := unsupported(self.policy, self.prefetch):
            raise InputError(problem)

    def fbgemm_gaps(self) -> list[str]:
        """What FBGEMM lacks today to run this."""
        gaps = {
            f"the {self.policy} policy": self.policy != "fbgemm",
            self.prefetch.name: self.prefetch.depth > 1
            or self.prefetch.window
            or self.prefetch.predicts,
            "an admission filter": self.admit_after > 1,
            "a warm start": self.warm_start,
            "a read-only store": "readonly" in self.tiers,
            "one L1 for tables in DRAM and on the drive": {"dram", "ssd"} <= set(self.tiers),
        }
        return [gap for gap, applies in gaps.items() if applies]


def unsupported(policy: str, prefetch: Prefetch) -> str | None:
    if prefetch.window and policy != "lru":
        return f"{prefetch.name} is a variant of lru, and cannot run with {policy}"
    if prefetch.predicts and POLICIES[policy].needs_future:
        return f"{policy} knows the future, so it cannot run with {prefetch.name}, which guesses it"
    return None


@dataclass(frozen=True, kw_only=True)
class Setup:
    cache: CacheSetup
    asked_rows: int  # before rounding to whole sets
    shape: RowShape
    table_row_bytes: tuple[int, ...]
    mode: str
    init: str
    step_time_ms: float
    step_time_basis: str  # assumed, given or recorded
    device: Device
    drives: int
    ranks_per_host: int
    hbm_budget: int | None
    dram_budget: int | None
    place: tuple[str, ...]

    def over_budget(self, totals: Mapping[str, Any]) -> dict[str, int]:
        """The memories of which a run needs more than there is, and their budgets."""
        budgets = {"hbm": self.hbm_budget, "dram": self.dram_budget}
        return {
            name: most
            for name, most in budgets.items()
            if most is not None and totals[f"{name}_bytes"] > most
        }

    def scored_from(self, trace: Trace) -> int:
        """The first step that counts. A run too short to trim is left whole."""
        start = self.cache.warm_start
        return start + self.cache.warmup if start + self.cache.warmup < trace.steps else start

    def to_dict(self, trace: Trace) -> dict[str, Any]:
        cache, names = self.cache, [table.name for table in trace.tables]
        frozen = [name for name, trained in zip(names, cache.trained, strict=True) if not trained]
        return {
            "policy": cache.policy,
            "cache_rows": cache.cache_rows,
            "l2_rows": cache.l2_rows,
            "prefetch": cache.prefetch.name,
            "l2_write_back": cache.l2_write_back,
            "admit_after": cache.admit_after,
            "warm_start": cache.warm_start,
            "warmup": cache.warmup,
            "dim": self.shape.dim,
            "dtype": self.shape.dtype,
            "optimizer": self.shape.optimizer,
            "row_bytes": self.shape.row_bytes,
            "mode": self.mode,
            "frozen": frozen if self.mode == "train" else [],
            "init": self.init,
            "step_time_ms": self.step_time_ms,
            "step_time_basis": self.step_time_basis,
            "device": self.device.name,
            "device_profile": None if self.device.name in CLASSES else self.device.profile(),
            "drives": self.drives,
            "place": list(self.place),
            "placement": dict(zip(names, cache.tiers, strict=True)),
            "hbm_budget_bytes": self.hbm_budget,
            "dram_budget_bytes": self.dram_budget,
            "ranks": cache.ranks,
            "ranks_per_host": self.ranks_per_host,
            "sharding": "row" if cache.table_ranks is None else "table",
            "table_ranks": cache.table_ranks and dict(zip(names, cache.table_ranks, strict=True)),
            **trace.reading.options,
        }
