"""The options that only the command line has, and how any option becomes a flag."""

import argparse
from collections.abc import Collection, Iterator
from typing import Any

from sim.config.device import CLASSES, DEFAULT_CLASS
from sim.config.stacks import STACKS
from sim.support.declaring import Option, OptionGroup, Swept
from sim.support.parsers import repeated, switch, text
from sim.support.units import parse_duration_ms
from sim.traces.formats import FORMATS
from ssdcache.planner.prefetchers import PREFETCHERS


class OutputOptions(OptionGroup):
    title = "output"
    json: Option[bool, bool] = Option(
        switch, "", "print one JSON document instead of the report", False
    )
    html: Option[str, str | None] = Option(
        text, "FILE", "also write a self-contained page with charts"
    )
    steps_out: Option[str, str | None] = Option(
        text, "FILE", "write a row for each step and run: .csv, .jsonl or .parquet"
    )
    export: Option[str, str | None] = Option(
        text, "FILE", "write each table's inputs for TorchRec's EmbeddingOffloadStats, as JSON"
    )
    export_torchrec: Option[str, str | None] = Option(
        text, "FILE.py", "write a module whose sharding_plan and sharders build this setup"
    )


class MonitorOptions(OptionGroup):
    title = "monitoring"
    log: Option[bool, bool] = Option(
        switch, "", "log each window to standard error, under FBGEMM's event names", False
    )
    prometheus: Option[str, str | None] = Option(
        text, "[HOST:]PORT", "serve metrics while replaying (default host: 127.0.0.1)"
    )
    tensorboard: Option[str, str | None] = Option(text, "DIR", "write TensorBoard events")
    linger: Option[str, float] = Option(
        parse_duration_ms,
        "TIME",
        "keep serving metrics this long after the run, for a last scrape",
        "0",
    )


_LISTS = {
    "formats": ", ".join(FORMATS),
    "stacks": "; ".join(f"{name}, {meaning}" for name, meaning in STACKS.items()),
    "devices": f"{', '.join(CLASSES)} (simulated by default: {DEFAULT_CLASS})",
    "prefetchers": ", ".join(kind.form for kind in PREFETCHERS.values()),
}


def add_flags(
    parser: argparse.ArgumentParser, options: type[OptionGroup], without: Collection[str]
) -> None:
    """A flag that is not given stays out of the parsed arguments, so its default applies."""
    added = set(without)
    for group in _titled(options):
        section = parser.add_argument_group(group.title)
        # A group shows its own options, and those of its bases that have no title.
        inherited = {name for base in list(_titled(group))[1:] for name in base.declared}
        for option in group.declared.values():
            if option.help and option.name not in added | inherited:
                added.add(option.name)
                add_flag(section, option, options.sweeps)


def add_flag(section: Any, option: Option[Any, Any], sweeps: bool) -> None:
    section.add_argument(option.flag, **_settings(option, sweeps))


def _titled(options: type[OptionGroup]) -> Iterator[type[OptionGroup]]:
    return (group for group in options.__mro__ if vars(group).get("title"))


def _settings(option: Option[Any, Any], sweeps: bool) -> dict[str, Any]:
    described = option.help.format_map(_LISTS).replace("%", "%%")
    if option.default not in (None, (), 0, "0"):
        described += f" (default: {option.default})"
    settings: dict[str, Any] = {"default": argparse.SUPPRESS, "help": described}
    if option.parse is switch:
        both_ways = option.default is not False
        return settings | {"action": argparse.BooleanOptionalAction if both_ways else "store_true"}
    action = "append" if option.parse is repeated else "store"
    more = ",..." if sweeps and isinstance(option, Swept) else ""
    return settings | {"action": action, "metavar": option.placeholder + more}
