"""What a setup must achieve, how far a run is from that, and which of two is the better buy."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from sim.commands.tune.prices import Prices, read_prices
from sim.config.setup import Setup
from sim.model.ranking import cost
from sim.model.scope import range_of
from sim.options import TargetOptions
from sim.results import Run
from sim.support.ratios import ratio
from sim.support.units import MS_PER_DAY
from sim.totals import show
from ssdcache.errors import InputError

SPOKEN = {
    "hit_rate": "a hit rate of",
    "offload_efficiency": "an efficiency of",
    "ssd_life_days": "a drive life of",
}


class Trial(NamedTuple):
    setup: Setup
    run: Run
    met: bool


def cautious(run: Run, name: str) -> float | None:
    """A target's figure, at the low end of its range if it has one."""
    value: float | None = (range_of(run.details, name) or [run.totals[name]])[0]
    return value


@dataclass(frozen=True)
class Targets:
    least: dict[str, float]  # by the name of the total
    minimize: str = "hbm"
    prices: Prices | None = None

    @property
    def only_hit_rate(self) -> bool:
        """If so, nothing behind L1 can help or hinder."""
        return self.least.keys() == {"hit_rate"}

    def short(self, run: Run) -> list[str]:
        """The targets that the run is known to miss."""
        return [name for name, margin in self.margins(run).items() if (margin or 0) < 0]

    def life_unknown(self, setup: Setup, run: Run) -> bool:
        return "ssd_life_days" in self.least and wear_unknown(setup, run)

    def obstacles(self, setup: Setup, run: Run) -> int:
        """How many things other than its targets stand in its way."""
        crowded = setup.drives_for_store(run.details.get("forecast")) > setup.drives_in_use
        return len(setup.over_budget(run.totals)) + self.life_unknown(setup, run) + crowded

    def judged(self, setup: Setup, run: Run) -> Trial:
        return Trial(setup, run, not (self.short(run) or self.obstacles(setup, run)))

    def strain(self, trial: Trial) -> float:
        """Roughly how many times too many misses the run has. Below 1 it has some to spare."""
        setup, run, strains = trial.setup, trial.run, [0.0]
        totals = run.totals
        if least := self.least.get("hit_rate"):
            strains.append((1 - (cautious(run, "hit_rate") or 0)) / max(1 - least, 1e-9))
        if least := self.least.get("offload_efficiency"):
            room_ms, busy_ms = setup.step_time_ms * (1 / least - 1), totals.stall_ms
            if setup.prefetch.depth:
                room_ms += setup.step_time_ms
                busy_ms = totals.prefetch_duration_ms + totals.write_duration_ms
            most = (range_of(run.details, "unique_misses") or [totals.unique_misses])[-1]
            caution = ratio(most, totals.unique_misses) or 1
            strains.append(caution * busy_ms / totals.steps / max(room_ms, 1e-9))
        if (least := self.least.get("ssd_life_days")) and (life := cautious(run, "ssd_life_days")):
            strains.append(least / life)
        return max(strains)

    def margins(self, run: Run) -> dict[str, Any]:
        values = {name: cautious(run, name) for name in self.least}
        return {n: None if value is None else value - self.least[n] for n, value in values.items()}

    def cost(self, trial: Trial) -> dict[str, Any] | None:
        if self.prices is None:
            return None
        return self.prices.cost(trial.setup, trial.run.totals, cautious(trial.run, "ssd_life_days"))

    def order(self, trial: Trial) -> tuple[float, ...]:
        """The least is the best buy or, of those that fail, the nearest miss."""
        setup, run = trial.setup, trial.run
        shortfall = sum(-m / self.least[n] for n, m in self.margins(run).items() if (m or 0) < 0)
        first: tuple[float, ...] = (setup.drives,) if self.minimize == "drives" else ()
        if self.minimize == "cost" and (price := self.cost(trial)):
            # Wear that the trace cannot show is not free.
            first = wear_unknown(setup, run), price["total"]
        return not trial.met, self.obstacles(setup, run), round(shortfall, 4), *first, *cost(run)

    def __str__(self) -> str:
        return " and ".join(
            f"{SPOKEN[name]} {show(name, least)}" for name, least in self.least.items()
        )


def wear_unknown(setup: Setup, run: Run) -> bool:
    """A drive that is never written never wears out."""
    writes = any(cache.writes_to_drive for cache in setup.caches)
    return writes and run.totals.ssd_life_days is None and run.totals.written_bytes_per_day != 0


def targets_of(options: TargetOptions, setup: Setup) -> Targets:
    asked = {
        "hit_rate": options.hit_rate,
        "offload_efficiency": options.efficiency,
        "ssd_life_days": options.ssd_life and options.ssd_life / MS_PER_DAY,
    }
    least = {name: value for name, value in asked.items() if value is not None}
    if not least:
        raise InputError("give a target: --hit-rate 0.9, --efficiency 0.95 or --ssd-life 5y")
    if options.minimize == "cost" and not options.prices:
        raise InputError("--minimize cost needs --prices FILE; `--prices example` has assumed ones")
    if setup.step_time_basis == "assumed" or not setup.step_time_ms:
        if least.keys() != {"hit_rate"}:
            raise InputError("--efficiency and --ssd-life need your model's --step-time, above 0")
        if options.prices:
            raise InputError("--prices needs your model's --step-time, above 0, to price the wear")
    return Targets(least, options.minimize, read_prices(options.prices) if options.prices else None)
