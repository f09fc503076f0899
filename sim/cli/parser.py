"""Which commands there are, and which flags each takes. It imports nothing slow."""

import argparse
from typing import Any, NamedTuple, NoReturn

from sim import options
from sim.cli.flags import MonitorOptions, OutputOptions, add_flag, add_flags
from sim.support.declaring import OptionGroup
from ssdcache import __version__
from ssdcache.errors import InputError
from ssdcache.planner.prefetchers import PREFETCHERS

_TUNE_ONLY = ("export", "export_torchrec")
_NO_STEPS = ("steps_out", *_TUNE_ONLY)
_ONLY_JSON = ("html", *_NO_STEPS)


class _Command(NamedTuple):
    summary: str
    takes: type[OptionGroup]
    examples: tuple[str, str]
    common: str  # the options that most people need, which are listed first
    without: tuple[str, ...] = _TUNE_ONLY


class _Demo(options.RunOptions, options.RowOptions, options.StoreOptions, options.ReplayOptions):
    pass


_COMMANDS = {
    "demo": _Command(
        "replay a generated trace through a real cache and RocksDB",
        _Demo,
        ("--html demo.html", "--cache 10% --prefetch none"),
        "cache step_time html",
    ),
    "inspect": _Command(
        "show what is in a trace, and how it was read",
        options.Inspect,
        ("trace.parquet", "trace.parquet --columns C1,C2 --html trace.html"),
        "columns batch_size table_rows",
        _NO_STEPS,
    ),
    "simulate": _Command(
        "predict what a setup would do; comma lists form a sweep",
        options.Simulate,
        (
            "trace.parquet --cache 20% --step-time 50ms --job-length 24h",
            "trace.parquet --policy fbgemm,lru --cache 5%,20% --html sweep.html",
        ),
        "cache step_time job_length stack policy dim device html",
    ),
    "compare": _Command(
        "rank every caching and prefetch scheme at equal memory, under the ceiling",
        options.Compare,
        (
            "trace.parquet --cache 20% --step-time 5ms --html ranking.html",
            "trace.parquet --cache 20% --policy arc --prefetch window:8",
        ),
        "cache step_time device mode policy prefetch html",
    ),
    "tune": _Command(
        "find the smallest setup that meets a target",
        options.Tune,
        (
            "trace.parquet --efficiency 0.95 --step-time 5ms --job-length 24h",
            "trace.parquet --hit-rate 0.6 --stack torchrec-uvm --export-torchrec caches.py",
        ),
        "efficiency ssd_life step_time job_length stack ranks device export_torchrec",
        ("cache", "load_factor", "l2", *options.LayoutOptions.declared),
    ),
    "mrc": _Command(
        "show how misses fall as the cache grows",
        options.Mrc,
        ("trace.parquet --html curve.html", "trace.parquet --step-time 50ms --job-length 24h"),
        "cache job_length step_time html",
        _NO_STEPS,
    ),
    "replay": _Command(
        "measure a trace with real rows and RocksDB on this drive",
        options.Replay,
        (
            "trace.parquet --cache 20% --step-time 50ms --store-dir .",
            "trace.parquet --max-steps 30 --verify",
        ),
        "cache step_time store_dir max_steps stack ranks busiest_cache dim html",
    ),
    "diagnose": _Command(
        "say what a running job waits for, from the log of its statistics",
        options.Diagnose,
        (
            "train.log --html job.html",
            "train.log --trace recorded --cache 2GiB --out job.toml",
        ),
        "step_time trace out html",
        _NO_STEPS,
    ),
    "generate": _Command(
        "make a synthetic trace, as Parquet",
        options.Generate,
        ("--out dlrm.parquet", "--out trace.parquet --table-rows 200000,20000,500 --steps 300"),
        "table_rows steps batch_size skew",
        _ONLY_JSON,
    ),
    "convert": _Command(
        "prepare a trace for repeated use, or export it",
        options.Convert,
        ("trace.parquet --out trace.npz", "trace.parquet --sample 1/8 --out sample.npz"),
        "columns batch_size sample to",
        _ONLY_JSON,
    ),
    "calibrate": _Command(
        "measure RocksDB on a drive, and write its profile",
        options.Calibrate,
        ("--store-dir /mnt/ssd --out drive.toml", "--store-dir /mnt/ssd --dim 64 --out drive.toml"),
        "store_dir store_size dim",
        _ONLY_JSON,
    ),
}
_INPUTS = {
    "trace": "files, globs or folders, read as one trace",
    "log": "files, globs or folders with the lines of FBGEMM's reporter, or of this library's",
}
_OPENING = """Size an embedding cache from a trace of the IDs that your model looks up.

examples:
  ssdcache demo
  ssdcache simulate trace.parquet --cache 20% --step-time 50ms

`ssdcache COMMAND --help` starts with that command's examples and its most used flags."""
_TERMS = {
    "L1": "is the cache in GPU memory (HBM) that lookups read",
    "L2": "is an optional second cache in host memory (DRAM), between L1 and the drive",
    "--prefetch": "says when a step's missing rows are brought into L1:",
    **{f"  {kind.form}": kind.meaning for kind in PREFETCHERS.values()},
}
_WORDS = "\n\nwords:\n" + "\n".join(f"  {term:14}{meaning}" for term, meaning in _TERMS.items())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ssdcache",
        description=_OPENING + _WORDS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ssdcache {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, command in _COMMANDS.items():
        _add_command(commands, name, command)
    commands.choices["mrc"].add_argument(
        "--details", action="store_true", help="show every size for each table"
    )
    return parser


def _add_command(commands: Any, name: str, command: _Command) -> None:
    read = next((name for name in _INPUTS if name in command.takes.positional), None)
    examples = "".join(f"\n  ssdcache {name} {example}" for example in command.examples)
    words = _WORDS if issubclass(command.takes, options.RunOptions) else ""
    sub = commands.add_parser(
        name,
        help=command.summary,
        description=f"{command.summary[0].upper()}{command.summary[1:]}.\n\nexamples:{examples}{words}",
        usage=f"ssdcache {name}{f' {read.upper()}...' if read else ''} [flags]",
        prog=f"ssdcache {name}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    common = sub.add_argument_group("what most people need")
    if read:
        common.add_argument(read, nargs="+", metavar=read.upper(), help=_INPUTS[read])
    if "out" in command.takes.positional:
        common.add_argument("--out", "-o", required=True, metavar="FILE", help="the file to write")
    first = command.common.split()
    for option in first:
        add_flag(
            common, (OutputOptions.declared | command.takes.declared)[option], command.takes.sweeps
        )
    common.add_argument("-h", "--help", action="help", help="show this help")
    monitoring = [MonitorOptions] if issubclass(command.takes, options.ReplayOptions) else []
    for group in (command.takes, *monitoring, OutputOptions):
        add_flags(sub, group, (*first, *command.without))
