"""The settings of one run, as plain values."""

from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

from sim.config.device import Device
from sim.config.placement import Rule
from sim.config.tiers import Memory, Tier
from sim.support.units import Size
from ssdcache.planner.policies import FBGEMM_LFU, PolicySpec, find_policy
from ssdcache.planner.prefetchers import Prefetch


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What the user's job does, beyond what its trace says."""

    dim: int | None  # None leaves it to the tables
    dtype: str | None  # likewise
    optimizer: str
    optimizer_assumed: bool  # it was neither given nor recorded
    mode: str
    frozen: frozenset[str]  # tables
    step_time_ms: float
    step_time_basis: str  # assumed, given or recorded
    backward_time_ms: float | None
    job_steps: int | None  # None if the job is the trace
    warmup: int

    def trains(self, table: str) -> bool:
        return self.mode == "train" and table not in self.frozen


@dataclass(frozen=True, kw_only=True)
class Hardware:
    device: Device
    drives: int  # on each host
    ranks: int
    ranks_per_host: int
    hbm_budget: int | None
    dram_budget: int | None
    link: int | None = None  # between a GPU and its host, in bytes a second, if it was given

    @property
    def hosts(self) -> int:
        return -(-self.ranks // self.ranks_per_host)

    def host_of(self, rank: int) -> int:
        return rank // self.ranks_per_host

    def over_budget(self, hbm_bytes: int, dram_bytes: int) -> dict[Memory, int]:
        """The memories of which that is more than there is, and their budgets."""
        needs: dict[Memory, tuple[int, int | None]] = {
            "hbm": (hbm_bytes, self.hbm_budget),
            "dram": (dram_bytes, self.dram_budget),
        }
        return {m: most for m, (used, most) in needs.items() if most is not None and used > most}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """What decides which rows L1 has."""

    policy: str
    prefetch: Prefetch
    admit_after: int
    warm_start: int

    @property
    def spec(self) -> PolicySpec:
        return find_policy(self.policy)

    @property
    def knows_future(self) -> bool:
        """It goes by steps that are yet to be scored, however far ahead, so no job can run it."""
        return self.spec.knows_future(self.warm_start)

    @property
    def steps_ahead(self) -> int | None:
        """The batches after the one that computes, whose IDs it must see; None for all."""
        return None if self.knows_future else self.prefetch.steps_ahead

    @property
    def software(self) -> list[str]:
        """What can run it today."""
        spec = self.spec
        if self.admit_after > 1 or (self.warm_start and not spec.profile(self.warm_start)):
            return []
        ours = not (self.knows_future or self.warm_start or spec == FBGEMM_LFU)
        return [name for name in (self.prefetch.software(spec), ours and "ssdcache") if name]

    @property
    def depth(self) -> int:
        return self.prefetch.depth


@dataclass(frozen=True, kw_only=True)
class Storage:
    """How what lies behind L1 is set up. None leaves a setting to the stack."""

    init: str
    shards: int
    io_uring: bool | None
    queue_depth: int | None
    l2_write_back: str | None
    # A replay's own store has these in place of the stack's.
    write_buffer_bytes: int | None = None
    read_threads: int | None = None


class Change(TypedDict, total=False):
    """New values for settings. Those that a user can give have the names of their options."""

    stack: str
    policy: str
    prefetch: Prefetch
    admit_after: int
    warm_start: int
    device: Device
    drives: int
    ranks: int
    ranks_per_host: int
    hbm_budget: int | None
    dram_budget: int | None
    init: str
    shards: int
    io_uring: bool | None
    queue_depth: int | None
    l2_write_back: str | None
    sharding: str
    place: tuple[Rule, ...]
    l1: Size
    l2: Size


_GROUPS = ("workload", "hardware", "scheme", "storage")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One choice of every setting. No two settings have the same name, in whichever group."""

    stack: str
    workload: Workload
    hardware: Hardware
    scheme: Scheme
    storage: Storage
    l1: Size  # as asked for a rank, before sharing and rounding
    l2: Size
    sharding: str
    place: tuple[Rule, ...]
    tiers: tuple[Tier, ...] = ()  # by table, once they have been placed
    # Where given, these leave nothing to `place`, to balancing or to sharing out.
    table_tiers: tuple[Tier, ...] = ()
    table_ranks: tuple[int, ...] = ()
    cache_sizes: tuple[Size, ...] = ()  # by unit: caches that share one setting
    l2_sizes: tuple[Size, ...] = ()  # likewise
    # A user's sizes are obeyed as they are. Those that a search chooses have these.
    fitted: bool = False  # no cache is larger than its tables can use
    l1_by_rank: tuple[Size, ...] = ()  # in place of `l1`

    def settings(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in _GROUPS}
        return own | {k: v for group in _GROUPS for k, v in vars(getattr(self, group)).items()}

    def changed(self, **change: Unpack[Change]) -> "Setup":
        """Its tables stay where they were placed."""
        values: dict[str, Any] = {**change, "l1_by_rank": ()} if "l1" in change else dict(change)
        for name in _GROUPS:
            group = getattr(self, name)
            if own := {key: values.pop(key) for key in change if key in vars(group)}:
                values[name] = replace(group, **own)
        return replace(self, **values)
