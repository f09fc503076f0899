"""Which commands there are, and which flags each takes. It imports nothing slow."""

import argparse
from typing import NamedTuple, NoReturn

from sim import options
from sim.cli.flags import MonitorOptions, OutputOptions, add_flags
from sim.traces.options import ReadOptions
from ssdcache import __version__
from ssdcache.errors import InputError

_GROUPS: dict[str, type] = {
    "targets": options.TargetOptions,
    "the workload": options.GenerateOptions,
    "the curve": options.CurveOptions,
    "the cache": options.RunOptions,
    "rows": options.RowOptions,
    "reading the trace": ReadOptions,
    "placement and ranks": options.JobOptions,
    "the store": options.StoreOptions,
    "replaying": options.ReplayOptions,
    "monitoring": MonitorOptions,
    "output": OutputOptions,
}
_REPLAYING = ("the cache", "rows", "the store", "replaying", "monitoring", "output")
_SIMULATING = ("the cache", "rows", "reading the trace", "placement and ranks", "output")
_ONLY_JSON = ("html", "steps_out", "export")


class _Command(NamedTuple):
    summary: str
    groups: tuple[str, ...]
    without: tuple[str, ...] = ("export",)
    takes_trace: bool = True


_COMMANDS = {
    "demo": _Command("replay a generated DLRM-like trace", _REPLAYING, takes_trace=False),
    "replay": _Command(
        "measure a trace with real rows and RocksDB on this drive",
        ("reading the trace", *_REPLAYING),
    ),
    "simulate": _Command("predict what would happen; comma lists form a sweep", _SIMULATING),
    "mrc": _Command(
        "show how misses fall as the cache grows",
        ("the curve", "rows", "reading the trace", "output"),
        ("export", "steps_out"),
    ),
    "tune": _Command(
        "find the smallest setup that meets a target",
        ("targets", *_SIMULATING),
        ("cache", "load_factor", "l2"),
    ),
    "inspect": _Command(
        "show what is in a trace, and how it was read",
        ("reading the trace", "rows", "output"),
        ("export", "steps_out"),
    ),
    "generate": _Command(
        "make a synthetic trace, as Parquet", ("the workload", "output"), _ONLY_JSON, False
    ),
    "convert": _Command(
        "prepare a trace for repeated use, or export it",
        ("reading the trace", "output"),
        _ONLY_JSON,
    ),
    "calibrate": _Command(
        "measure RocksDB on a drive, and write its profile",
        ("rows", "the store", "output"),
        _ONLY_JSON,
        False,
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ssdcache",
        description="Size an SSD-backed embedding cache from a trace. Start with `ssdcache demo`.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ssdcache {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, command in _COMMANDS.items():
        sub = commands.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            usage=f"ssdcache {name}{' TRACE...' * command.takes_trace} [flags]",
            prog=f"ssdcache {name}",
            allow_abbrev=False,
        )
        if command.takes_trace:
            sub.add_argument(
                "trace",
                nargs="+",
                metavar="TRACE",
                help="files, globs or folders, read as one trace",
            )
        if command.without == _ONLY_JSON:
            sub.add_argument("--out", "-o", required=True, metavar="FILE", help="the file to write")
        for title in command.groups:
            add_flags(sub, title, _GROUPS[title], command.without)
    commands.choices["convert"].add_argument(
        "--to",
        default="prepared",
        metavar="FORMAT",
        help="prepared (the default) or oracle-general",
    )
    commands.choices["mrc"].add_argument(
        "--details", action="store_true", help="show every size for each table"
    )
    return parser
