"""Which commands there are, and which flags each takes. It imports nothing slow."""

import argparse
from typing import NamedTuple, NoReturn

from sim import options
from sim.cli.flags import MonitorOptions, OutputOptions, add_flags
from sim.support.declaring import Options
from ssdcache import __version__
from ssdcache.errors import InputError

_TUNE_ONLY = ("export", "export_torchrec")
_ONLY_JSON = ("html", "steps_out", *_TUNE_ONLY)


class _Command(NamedTuple):
    summary: str
    takes: type[Options]
    without: tuple[str, ...] = _TUNE_ONLY


class _Demo(options.RunOptions, options.RowOptions, options.StoreOptions, options.ReplayOptions):
    pass


_COMMANDS = {
    "demo": _Command("replay a generated DLRM-like trace", _Demo),
    "replay": _Command("measure a trace with real rows and RocksDB on this drive", options.Replay),
    "simulate": _Command("predict what would happen; comma lists form a sweep", options.Simulate),
    "mrc": _Command(
        "show how misses fall as the cache grows", options.Mrc, (*_TUNE_ONLY, "steps_out")
    ),
    "tune": _Command(
        "find the smallest setup that meets a target", options.Tune, ("cache", "load_factor", "l2")
    ),
    "inspect": _Command(
        "show what is in a trace, and how it was read", options.Inspect, (*_TUNE_ONLY, "steps_out")
    ),
    "generate": _Command("make a synthetic trace, as Parquet", options.Generate, _ONLY_JSON),
    "convert": _Command(
        "prepare a trace for repeated use, or export it", options.Convert, _ONLY_JSON
    ),
    "calibrate": _Command(
        "measure RocksDB on a drive, and write its profile", options.Calibrate, _ONLY_JSON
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
        takes_trace = "trace" in command.takes.positional
        sub = commands.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            usage=f"ssdcache {name}{' TRACE...' * takes_trace} [flags]",
            prog=f"ssdcache {name}",
            allow_abbrev=False,
        )
        if takes_trace:
            sub.add_argument(
                "trace",
                nargs="+",
                metavar="TRACE",
                help="files, globs or folders, read as one trace",
            )
        if "out" in command.takes.positional:
            sub.add_argument("--out", "-o", required=True, metavar="FILE", help="the file to write")
        add_flags(sub, command.takes, command.without)
        if issubclass(command.takes, options.ReplayOptions):
            add_flags(sub, MonitorOptions, command.without)
        add_flags(sub, OutputOptions, command.without)
    commands.choices["mrc"].add_argument(
        "--details", action="store_true", help="show every size for each table"
    )
    return parser
