"""What `tune` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sim.commands.tune.curves import HitRates
from sim.commands.tune.settings import offload_stats
from sim.commands.tune.torchrec_module import torchrec_module
from sim.config.setup import Setup
from sim.results import Result, Run, document
from sim.traces.trace import Trace
from ssdcache.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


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
    """The best for each stack, policy and prefetcher that was listed."""
    margins: dict[str, float | None]
    """At the cautious end of any range."""
    cost: dict[str, Any] | None
    settings: dict[str, Any] | None
    frontier: list[dict[str, Any]]
    """The smallest L1 for each L2."""
    trade_off: list[dict[str, Any]]
    """The least HBM that meets the targets, for each device, number of drives and DRAM."""
    alternatives: list[dict[str, Any]]
    remedies: list[dict[str, Any]]
    """Where there is no recommendation: changes that would each bring one."""
    warnings: list[str]
    ssd_needed: bool
    simulations: int
    """How many it took to find the recommendation, without the alternatives."""
    placement_map: list[dict[str, Any]]
    _scope: str = field(repr=False)
    _setup: Setup = field(repr=False)
    _tried: HitRates = field(repr=False)
    _curves: Callable[[], HitRates] = field(repr=False)

    def miss_curves(self) -> HitRates:
        """Simulates the listed policies, and `belady`, at sizes around the one that was found."""
        return self._curves()

    def offload_stats(self) -> dict[str, dict[str, Any]]:
        """For each table, the arguments of TorchRec's `EmbeddingOffloadStats`."""
        return offload_stats(self.trace)

    def torchrec_module(self) -> str:
        """Python source that defines the `constraints` and `sharders` of the recommendation."""
        if self.settings is None:
            raise InputError("nothing met the targets, so there are no settings to export")
        return torchrec_module(self.trace, self._setup, self.settings)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each of `runs`."""
        return Result(trace=self.trace, runs=self.runs).to_frame()

    def to_dict(self) -> dict[str, Any]:
        plain = {
            name: value for name, value in vars(self).items() if name != "trace" and name[0] != "_"
        }
        plain["runs"] = [run.to_dict() for run in self.runs]
        for name in ("recommendation", "closest"):
            plain[name] = plain[name] and plain[name].to_dict()
        return document(self.trace, **plain)
