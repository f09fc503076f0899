"""What a setup must achieve, how far a trial is from that, and which of two is the better buy."""

from dataclasses import dataclass

from sim.config.setup import Workload
from sim.config.tiers import Memory
from sim.model.ranking import outlay
from sim.options import TargetOptions
from sim.results.summary import Summary
from sim.search.prices import Cost, Prices, read_prices
from sim.support.ratios import ratio
from sim.support.units import MS_PER_DAY
from sim.trials.simulator import Trial
from ssdcache.errors import InputError


@dataclass(frozen=True)
class Targets:
    least: dict[str, float]  # by the name of the total
    minimize: str
    prices: Prices | None

    @property
    def only_hit_rate(self) -> bool:
        """If so, nothing behind L1 can help or hinder."""
        return self.least.keys() == {"hit_rate"}

    def margins(self, summary: Summary) -> dict[str, float | None]:
        values = {name: summary.cautious(name) for name in self.least}
        return {n: None if value is None else value - self.least[n] for n, value in values.items()}

    def short(self, summary: Summary) -> dict[str, float]:
        """The targets that it is known to miss, and by what share of each."""
        margins = self.margins(summary).items()
        return {name: -m / self.least[name] for name, m in margins if m is not None and m < 0}

    def life_unknown(self, trial: Trial) -> bool:
        return "ssd_life_days" in self.least and wear_unknown(trial)

    def obstacles(self, trial: Trial) -> int:
        """How many things other than its targets stand in its way."""
        crowded = drives_filled(trial) > trial.layout.drives_in_use
        return len(over_budget(trial)) + self.life_unknown(trial) + crowded

    def met(self, trial: Trial) -> bool:
        return not (self.short(trial.summary) or self.obstacles(trial))

    def miss_excess(self, trial: Trial) -> float:
        """Roughly how many times too many misses it has. Below 1 it has some to spare."""
        summary, totals, excesses = trial.summary, trial.summary.totals, [0.0]
        if least := self.least.get("hit_rate"):
            excesses.append((1 - (summary.cautious("hit_rate") or 0)) / max(1 - least, 1e-9))
        if least := self.least.get("offload_efficiency"):
            step_ms = trial.setup.workload.step_time_ms
            # No cache spares the optimizer's state its way across the link.
            room_ms = step_ms * (1 / least - 1) - totals.state_transfer_ms / totals.steps
            loads = [(totals.stall_ms - totals.state_transfer_ms, room_ms)]
            if trial.setup.scheme.depth:
                hidden_ms = trial.layout.stack.hiding_ms(cautious=True) * trial.setup.scheme.depth
                loads = [
                    (totals.prefetch_duration_ms, room_ms + hidden_ms),
                    (totals.prefetch_duration_ms + totals.write_duration_ms, room_ms + step_ms),
                ]
            most = (summary.range_of("unique_misses") or [totals.unique_misses])[-1]
            caution = ratio(most, totals.unique_misses) or 1
            excesses += [caution * busy / totals.steps / max(room, 1e-9) for busy, room in loads]
        if (least := self.least.get("ssd_life_days")) and (
            life := summary.cautious("ssd_life_days")
        ):
            excesses.append(least / life)
        return max(excesses)

    def cost(self, trial: Trial) -> Cost | None:
        return self.prices.cost(trial.layout, trial.summary) if self.prices else None

    def minimized_cost(self, trial: Trial) -> Cost | None:
        return self.cost(trial) if self.minimize == "cost" else None

    def order(self, trial: Trial) -> tuple[float, ...]:
        """The least is the best buy or, of those that fail, the nearest miss."""
        short, obstacles = self.short(trial.summary), self.obstacles(trial)
        hbm, dram, drives = outlay(trial.summary, trial.setup.hardware.drives)
        first: tuple[float, ...] = (drives,) if self.minimize == "drives" else ()
        if price := self.minimized_cost(trial):
            # Wear that the trace cannot show is not free.
            first = wear_unknown(trial), price.total
        failure = bool(short or obstacles), obstacles, round(sum(short.values()), 4)
        return *failure, *first, hbm, dram, drives


def over_budget(trial: Trial) -> dict[Memory, int]:
    totals = trial.summary.totals
    return trial.setup.hardware.over_budget(totals.hbm_bytes, totals.dram_bytes)


def drives_filled(trial: Trial) -> int:
    """By the stores, at the top of the forecast's range."""
    size = trial.summary.forecast.store_bytes if trial.summary.forecast else None
    return trial.layout.drives_for_store((size and ratio(size.high, size.best)) or 1)


def wear_unknown(trial: Trial) -> bool:
    """A drive that is never written never wears out."""
    totals, writes = trial.summary.totals, any(c.writes_to_drive for c in trial.layout.caches)
    return writes and totals.ssd_life_days is None and totals.written_bytes_per_day != 0


def targets_of(options: TargetOptions, workload: Workload) -> Targets:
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
    if workload.step_time_basis == "assumed" or not workload.step_time_ms:
        if least.keys() != {"hit_rate"}:
            raise InputError("--efficiency and --ssd-life need your model's --step-time, above 0")
        if options.prices:
            raise InputError("--prices needs your model's --step-time, above 0, to price the wear")
    return Targets(least, options.minimize, read_prices(options.prices) if options.prices else None)
