"""What a setup costs. docs/formats.md has the file."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sim.config.device import DEFAULT_CLASS, Device
from sim.layout.layout import Layout
from sim.model.wear import DAYS_PER_YEAR
from sim.results.summary import Summary
from sim.support.files import read_settings
from ssdcache.errors import InputError

EXAMPLE = Path(__file__).with_name("prices.toml")
# Assumed where nobody says: for a GPU's price, and for whether tables could fit in one.
GPU_BYTES = 80 * 2**30
_DEFAULTS: dict[str, Any] = {
    "assumed": False,
    "currency": "",
    "years": 5,
    "gpu": None,
    "drives": {},
}
_REQUIRED = ("hbm_per_gib", "dram_per_gib")


@dataclass(frozen=True, kw_only=True)
class Cost:
    total: float  # of the hardware, which is the next four
    hbm: float
    dram: float
    drives: float
    replacements: float  # of drives that wear out
    stalls: float  # the further GPUs that would make up for the speed that is lost
    currency: str
    years: float
    basis: str  # assumed or given

    @property
    def with_stalls(self) -> float:
        return self.total + self.stalls


@dataclass(frozen=True)
class Prices:
    assumed: bool
    currency: str
    years: float
    hbm_per_gib: float
    dram_per_gib: float
    gpu: float | None
    drives: dict[str, float]

    @property
    def of_gpu(self) -> float:
        return self.hbm_per_gib * GPU_BYTES / 2**30 if self.gpu is None else self.gpu

    def of_drive(self, device: str) -> float:
        path = Path(device.lower())
        for name in (str(path), path.name, path.stem):
            if name in self.drives:
                return self.drives[name]
        raise InputError(f"--prices has no price for {path.stem}; add it under [drives]")

    def cost(self, layout: Layout, summary: Summary) -> Cost:
        """Of the whole job, with every rank and host built like the fullest."""
        hardware, totals, life = layout.hardware, summary.totals, summary.cautious("ssd_life_days")
        drive = self.of_drive(hardware.device.name) if hardware.drives else 0
        worn_out = max(self.years * DAYS_PER_YEAR / life - 1, 0) if life else 0
        parts = {
            "hbm": hardware.ranks * totals.hbm_bytes / 2**30 * self.hbm_per_gib,
            "dram": hardware.hosts * totals.dram_bytes / 2**30 * self.dram_per_gib,
            "drives": hardware.hosts * hardware.drives * drive,
            "replacements": hardware.hosts * layout.drives_in_use * drive * worn_out,
        }
        speed = summary.cautious("offload_efficiency") or 1
        basis = "assumed" if self.assumed else "given"
        return Cost(
            total=sum(parts.values()),
            **parts,
            stalls=hardware.ranks * self.of_gpu * (1 / speed - 1),
            currency=self.currency,
            years=self.years,
            basis=basis,
        )


def read_prices(name: str) -> Prices:
    path = EXAMPLE if name.lower() == "example" and not Path(name).is_file() else Path(name)
    try:
        entries = _DEFAULTS | _lowered(tomllib.loads(read_settings(path)))
        if unknown := entries.keys() - {*_DEFAULTS, *_REQUIRED}:
            keys = ", ".join([*_REQUIRED, *_DEFAULTS])
            raise InputError(f"unknown key {min(unknown)!r}; the keys are {keys}")
        if missing := [key for key in _REQUIRED if key not in entries]:
            raise InputError(f"it lacks {' and '.join(missing)}, which must stand above [drives]")
        for key, kind in (
            ("assumed", "true or false"),
            ("currency", "text"),
            ("drives", "a table"),
        ):
            if type(entries[key]) is not type(_DEFAULTS[key]):
                raise InputError(f"{key} must be {kind}")
        entries["drives"] = _lowered(entries["drives"])
        if astray := entries["drives"].keys() & _DEFAULTS:
            raise InputError(f"{min(astray)} must stand above [drives]")
        amounts = [(key, entries[key]) for key in (*_REQUIRED, "years", "gpu")]
        for key, value in (*amounts, *entries["drives"].items()):
            if value is not None and (type(value) not in (int, float) or not 0 <= value < 1e15):
                raise InputError(f"{key} must be a plain number from 0, not {value!r}")
        return Prices(**entries)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"--prices {name}: {getattr(error, 'strerror', None) or error}") from error


def assumed_prices(devices: Iterable[Device]) -> Prices:
    """The example's, in which a profile costs what the default class of drive does."""
    prices = read_prices(str(EXAMPLE))
    names = (str(Path(device.name.lower())) for device in devices)
    return replace(
        prices, drives=dict.fromkeys(names, prices.drives[DEFAULT_CLASS]) | prices.drives
    )


def _lowered(entries: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in entries.items()}
    if len(lowered) < len(entries):
        raise InputError("two keys differ only in their letter case")
    return lowered
