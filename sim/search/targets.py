"""What a setup must achieve, how far a trial is from that, and which of two is the better buy."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from sim.config.device import Device
from sim.config.setup import Hardware, Workload
from sim.config.tiers import Memory
from sim.model.ranking import outlay
from sim.model.wear import DAYS_PER_YEAR, wear
from sim.options import DEFAULT_LIFE_YEARS, TargetOptions
from sim.search.prices import GPU_BYTES, Cost, Prices, assumed_prices, read_prices
from sim.support.ratios import ratio
from sim.support.units import MS_PER_DAY
from sim.trials.simulator import Trial
from ssdcache.errors import InputError

LIFE = "ssd_life_days"
# Each further drive must save this share of the job's HBM and, if it has to be bought, its price.
_DRIVE_SAVES_SHARE = 0.05
# What a GPU and a host are taken to have, without budgets.
_ASSUMED_ROOM: dict[Memory, int] = {"hbm": GPU_BYTES, "dram": 2**41}


@dataclass(frozen=True)
class Targets:
    least: dict[str, float]  # by the name of the total
    default_life: bool  # the user did not ask for that one
    minimize: str
    prices: Prices | None  # if the user asked for costs
    rough_prices: Prices  # those, or else assumed ones, to weigh kinds of hardware
    owns_drives: bool  # the user said how many there are

    @property
    def only_hit_rate(self) -> bool:
        """If so, nothing behind L1 can help or hinder."""
        return self.least.keys() == {"hit_rate"}

    def of(self, trial: Trial) -> dict[str, float]:
        """Those that apply to it. The default life is for drives that are known to wear."""
        lifeless = self.default_life and self.reached(trial, LIFE) is None
        return {name: n for name, n in self.least.items() if not (lifeless and name == LIFE)}

    def reached(self, trial: Trial, name: str) -> float | None:
        """At the cautious end. No cache escapes the default life by being too large to fill."""
        if name == LIFE and self.default_life and wear_unknown(trial):
            return _life_once_full(trial)
        return trial.summary.cautious(name)

    def margins(self, trial: Trial) -> dict[str, float | None]:
        values = {name: self.reached(trial, name) for name in self.of(trial)}
        return {n: None if value is None else value - self.least[n] for n, value in values.items()}

    def short(self, trial: Trial) -> dict[str, float]:
        """The targets that it is known to miss, and by what share of each."""
        margins = self.margins(trial).items()
        return {name: -m / self.least[name] for name, m in margins if m is not None and m < 0}

    def life_unknown(self, trial: Trial) -> bool:
        return LIFE in self.least and not self.default_life and wear_unknown(trial)

    def obstacles(self, trial: Trial) -> int:
        """How many things other than its targets stand in its way."""
        crowded = drives_filled(trial) > trial.layout.drives_in_use
        return len(over_budget(trial)) + self.life_unknown(trial) + crowded

    def met(self, trial: Trial) -> bool:
        return not (self.short(trial) or self.obstacles(trial))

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
        if (least := self.least.get(LIFE)) and (life := self.reached(trial, LIFE)):
            excesses.append(least / life)
        return max(excesses)

    def cost(self, trial: Trial) -> Cost | None:
        return self.prices.cost(trial.layout, trial.summary) if self.prices else None

    def minimized_cost(self, trial: Trial) -> Cost | None:
        return self.cost(trial) if self.minimize == "cost" else None

    def order(self, trial: Trial) -> tuple[float, ...]:
        """The least is the best buy or, of those that fail, the nearest miss."""
        short, obstacles = self.short(trial), self.obstacles(trial)
        hbm, dram, drives = outlay(trial.summary, trial.setup.hardware.drives)
        first: tuple[float, ...] = (drives,)
        if self.minimize == "hbm":
            first = (self.hbm_and_drives(hbm, trial.setup.hardware),)
        if price := self.minimized_cost(trial):
            # Wear that the trace cannot show is not free.
            first = wear_unknown(trial), price.total
        failure = bool(short or obstacles), obstacles, round(sum(short.values()), 4)
        return *failure, *first, hbm, dram, drives

    def hbm_and_drives(self, hbm: int, hardware: Hardware) -> float:
        """A job's HBM on a log scale, with what each drive after a host's first has to save."""
        further, prices, bought = max(hardware.drives - 1, 0), self.rough_prices, 0.0
        if further and not self.owns_drives:
            price = hardware.hosts * further * prices.of_drive(hardware.device.name)
            bought = 2**30 * price / max(prices.hbm_per_gib, 1e-9)
        return math.log1p(hbm + bought) - further * math.log1p(-_DRIVE_SAVES_SHARE)


def over_budget(trial: Trial) -> dict[Memory, int]:
    totals = trial.summary.totals
    return trial.setup.hardware.over_budget(totals.hbm_bytes, totals.dram_bytes)


def too_large(trial: Trial) -> dict[Memory, int]:
    """The memories without a budget of which it needs more than is usual, and how much is."""
    totals, settings = trial.summary.totals, trial.setup.settings()
    return {
        memory: room
        for memory, room in _ASSUMED_ROOM.items()
        if settings[f"{memory}_budget"] is None and totals[f"{memory}_bytes"] > room
    }


def drives_filled(trial: Trial) -> int:
    """By the stores, at the top of the forecast's range."""
    size = trial.summary.forecast.store_bytes if trial.summary.forecast else None
    return trial.layout.drives_for_store((size and ratio(size.high, size.best)) or 1)


def wear_unknown(trial: Trial) -> bool:
    """A drive that is never written never wears out."""
    totals, writes = trial.summary.totals, any(c.writes_to_drive for c in trial.layout.caches)
    return writes and totals.ssd_life_days is None and totals.written_bytes_per_day != 0


def _life_once_full(trial: Trial) -> float | None:
    """A cache that is full writes a row for each that it reads, and reads no more than before."""
    layout, summary, hardware = trial.layout, trial.summary, trial.setup.hardware
    written = layout.by_host(
        round(totals.rows_read * cache.row_bytes * io.write_amplification)
        if cache.writes_to_drive
        else 0
        for cache, io, totals in zip(layout.caches, layout.ios, summary.caches, strict=True)
    )
    days = summary.totals.steps * trial.setup.workload.step_time_ms / MS_PER_DAY
    per_day = max(written) / days
    life: float | None = wear(per_day, hardware.device, layout.drives_in_use, 1, None)[LIFE]
    return life


def targets_of(
    options: TargetOptions, workload: Workload, devices: Iterable[Device], owns_drives: bool
) -> Targets:
    asked = {
        "hit_rate": options.hit_rate,
        "offload_efficiency": options.efficiency,
        LIFE: options.ssd_life / MS_PER_DAY if options.ssd_life else None,
    }
    least = {name: value for name, value in asked.items() if value is not None}
    if not least:
        raise InputError("give a target: --hit-rate 0.9, --efficiency 0.95 or --ssd-life 5y")
    if options.minimize == "cost" and not options.prices:
        raise InputError("--minimize cost needs --prices FILE; `--prices example` has assumed ones")
    paced = workload.step_time_basis != "assumed" and workload.step_time_ms > 0
    if not paced:
        if least.keys() != {"hit_rate"}:
            raise InputError("--efficiency and --ssd-life need your model's --step-time, above 0")
        if options.prices:
            raise InputError("--prices needs your model's --step-time, above 0, to price the wear")
    if default_life := paced and options.ssd_life is None:
        least[LIFE] = float(DEFAULT_LIFE_YEARS * DAYS_PER_YEAR)
    prices = read_prices(options.prices) if options.prices else None
    rough = prices or assumed_prices(devices)
    return Targets(least, default_life, options.minimize, prices, rough, owns_drives)
