"""What a setup must achieve, and how far a run is from that."""

from dataclasses import dataclass
from typing import Any

from sim.config.setup import Setup
from sim.options import TargetOptions
from sim.results import Run
from sim.support.units import MS_PER_DAY
from sim.totals import show
from ssdcache.errors import InputError

_SPOKEN = {
    "hit_rate": "a hit rate of",
    "offload_efficiency": "an efficiency of",
    "ssd_life_days": "a drive life of",
}


@dataclass(frozen=True)
class Targets:
    least: dict[str, float]  # by the name of the total

    def short(self, run: Run) -> list[str]:
        """The targets that the run is known to miss."""
        values = {name: run.totals[name] for name in self.least}
        return [
            name for name, value in values.items() if value is not None and value < self.least[name]
        ]

    def life_unknown(self, setup: Setup, run: Run) -> bool:
        """A drive that is never written never wears out."""
        writes = any(cache.writes_to_drive for cache in setup.caches)
        unknown = run.totals.ssd_life_days is None and run.totals.written_bytes_per_day != 0
        return "ssd_life_days" in self.least and writes and unknown

    def met(self, setup: Setup, run: Run) -> bool:
        return not (
            self.short(run) or self.life_unknown(setup, run) or setup.over_budget(run.totals)
        )

    def strain(self, setup: Setup, run: Run) -> float:
        """Roughly how many times too many misses the run has. Below 1 it has some to spare."""
        totals, strains = run.totals, [0.0]
        if "hit_rate" in self.least:
            strains.append((1 - (totals.hit_rate or 0)) / max(1 - self.least["hit_rate"], 1e-9))
        if "offload_efficiency" in self.least:
            period_ms = setup.step_time_ms / self.least["offload_efficiency"]
            if setup.prefetch.depth:
                strains.append(
                    (totals.prefetch_duration_ms + totals.write_duration_ms)
                    / totals.steps
                    / period_ms
                )
            else:
                strains.append(
                    totals.stall_ms / totals.steps / max(period_ms - setup.step_time_ms, 1e-9)
                )
        if "ssd_life_days" in self.least and totals.ssd_life_days:
            strains.append(self.least["ssd_life_days"] / totals.ssd_life_days)
        return max(strains)

    def margins(self, run: Run) -> dict[str, Any]:
        return {
            name: None if run.totals[name] is None else run.totals[name] - least
            for name, least in self.least.items()
        }

    def __str__(self) -> str:
        return " and ".join(
            f"{_SPOKEN[name]} {show(name, least)}" for name, least in self.least.items()
        )


def targets_of(options: TargetOptions, setup: Setup) -> Targets:
    asked = {
        "hit_rate": options.hit_rate,
        "offload_efficiency": options.efficiency,
        "ssd_life_days": options.ssd_life and options.ssd_life / MS_PER_DAY,
    }
    least = {name: value for name, value in asked.items() if value is not None}
    if not least:
        raise InputError("give a target: --hit-rate 0.9, --efficiency 0.95 or --ssd-life 5y")
    if least.keys() != {"hit_rate"} and (
        setup.step_time_basis == "assumed" or not setup.step_time_ms
    ):
        raise InputError("--efficiency and --ssd-life need your model's --step-time, above 0")
    return Targets(least)
