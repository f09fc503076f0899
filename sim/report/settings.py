"""The settings that a sweep can vary, and how a run is named by them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from sim.results import Run
from sim.support.units import counted, show_ms


class Setting(NamedTuple):
    key: str  # in a run's config
    header: str
    cell: Callable[[Any], str] = str
    phrase: Callable[[Any], str] = str


def _l2(rows: int) -> str:
    return f"an L2 of {counted(rows, 'row')}" if rows else "no L2"


def _drives(count: int) -> str:
    return counted(count, "drive") if count else "no drive"


SETTINGS = {
    setting.key: setting
    for setting in (
        Setting("stack", "Stack"),
        Setting("policy", "Policy"),
        Setting("prefetch", "Prefetch", phrase=lambda name: name.replace("none", "no prefetch")),
        Setting("device", "Device"),
        Setting("cache_rows", "L1 rows", "{:,}".format, partial(counted, noun="row")),
        Setting("l2_rows", "L2 rows", "{:,}".format, _l2),
        Setting("drives", "Drives", "{:,}".format, _drives),
        Setting("step_time_ms", "Compute", show_ms, lambda ms: f"steps of {show_ms(ms)}"),
    )
}


def varied(runs: Sequence[Run]) -> list[Setting]:
    return [each for key, each in SETTINGS.items() if len({run.config[key] for run in runs}) > 1]


def label(run: Run, settings: Iterable[Setting]) -> str:
    return ", ".join(setting.phrase(run.config[setting.key]) for setting in settings)
