"""What `tune` returns."""

from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from sim.commands.tune.settings import Settings, offload_stats
from sim.commands.tune.torchrec_module import torchrec_module
from sim.layout.layout import Layout
from sim.model.course import Pace, SlowStart
from sim.results.documents import as_json, document
from sim.results.runs import Result, Run
from sim.search.prices import Cost, Prices
from sim.search.tuner import HitRates
from sim.traces.trace import Trace
from ssdcache.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class TunedSetup:
    """A setup that was simulated, in a line."""

    change: str | None  # the flags that lead to it
    stack: str
    policy: str
    prefetch: str
    cache_rows: int
    l1_bytes: int
    l2_rows: int
    l2_bytes: int
    device: str
    drives: int
    shards: int
    queue_depth: int | None
    optimizer: str
    place: list[str]
    hbm_bytes: int
    dram_bytes: int
    hit_rate: float | None
    offload_efficiency: float | None
    ssd_life_days: float | None
    offload_efficiency_low: float | None  # the cautious ends, which the targets go by
    ssd_life_days_low: float | None
    cost: float | None
    meets: bool
    fits: bool  # the budgets or, without them, a usual GPU and host
    chosen: bool
    saves_hbm_bytes: int | None
    fbgemm_lacks: list[str]


@dataclass(frozen=True, kw_only=True)
class Offloading:
    """One of TorchRec's places for the tables, with its best setup or why it has none."""

    name: str
    setup: TunedSetup | None
    cost: Cost | None
    refusal: str | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Tuning:
    trace: Trace
    targets: dict[str, float]
    minimize: str
    verdict: str
    recommendation: Run | None
    closest: Run | None
    """The nearest miss, where there is no recommendation."""
    runs: list[Run]
    """The best for each combination of the settings that were listed, on any of the devices."""
    margins: dict[str, float | None]
    """At the cautious end of any range."""
    cost: Cost | None
    prices: Prices | None
    slow_start: SlowStart | None
    """At the cautious end too. None if the targets hold from the first steps."""
    side_by_side: list[Offloading]
    """With a stack of TorchRec's: all in HBM, UVM and SSD."""
    settings: Settings | None
    replay_command: str | None
    """For a shell: it measures the recommendation on a drive. None if no replay can run that."""
    frontier: list[TunedSetup]
    """The smallest L1 for each L2."""
    trade_off: list[TunedSetup]
    """The least HBM that meets the targets, for each device, number of drives and DRAM."""
    alternatives: list[TunedSetup]
    remedies: list[TunedSetup]
    """Where there is no recommendation: changes that would each bring one."""
    warnings: list[str]
    ssd_needed: bool
    simulations: int
    """How many it took to find the recommendation, without the alternatives."""
    placement_map: list[dict[str, Any]]
    scope: str = field(repr=False)
    """The sentences at the start of the verdict that only say what it is about."""
    hit_rates: HitRates = field(repr=False)
    """At the sizes that were tried, for the chart."""
    course: list[Pace] = field(repr=False)
    cautious_course: list[Pace] = field(repr=False)
    _layout: Layout = field(repr=False)

    @property
    def best(self) -> Run:
        """The recommendation, or else the nearest miss."""
        run = self.recommendation or self.closest
        assert run
        return run

    def offload_stats(self) -> dict[str, dict[str, Any]]:
        """For each table, the arguments of TorchRec's `EmbeddingOffloadStats`."""
        return offload_stats(self.trace)

    def torchrec_module(self) -> str:
        """Python source with the `sharding_plan`, `sharders` and `constraints` recommended."""
        if self.settings is None:
            raise InputError("nothing met the targets, so there are no settings to export")
        return torchrec_module(self._layout, self.best.config, self.settings)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each of `runs`."""
        return Result(trace=self.trace, runs=self.runs).to_frame()

    def to_dict(self) -> dict[str, Any]:
        parts: dict[str, Any] = {"runs": [run.to_dict() for run in self.runs]}
        for name in (each.name for each in fields(self) if each.repr):
            if name not in ("trace", "runs"):
                value = getattr(self, name)
                parts[name] = value.to_dict() if isinstance(value, Run) else as_json(value)
        return document(self.trace, **parts)
