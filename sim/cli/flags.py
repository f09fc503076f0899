"""Every flag, described once, so that it means the same in each command that takes it."""

import argparse
from collections.abc import Collection
from dataclasses import MISSING, dataclass, fields
from typing import Any, get_args

from sim.config.device import CLASSES, DEFAULT_CLASS
from sim.traces.formats import FORMATS
from ssdcache.planner.policies import POLICIES


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    json: bool = False
    html: str | None = None
    steps_out: str | None = None
    export: str | None = None


@dataclass(frozen=True, kw_only=True)
class MonitorOptions:
    log: bool = False
    prometheus: str | None = None
    tensorboard: str | None = None
    linger: str = "0"


# Each field's placeholder and help. Its type and default come from its options class.
_FLAGS = {
    "format": ("NAME", f"override the choice of reader: {', '.join(FORMATS)}"),
    "columns": ("A,B", "ID columns, one table each: names, globs (C*) or positions from 0"),
    "batch_size": (
        "N",
        "samples per step (default: 1024); a column named step groups them instead",
    ),
    "step_column": ("NAME", "the column whose equal values form a step"),
    "order_by": ("NAME", "replay the samples in the order of this column of numbers or times"),
    "date_format": ("FORMAT", "how that column spells times, such as '%%d/%%m/%%Y %%H:%%M'"),
    "max_steps": ("N", "stop reading after this many steps"),
    "table_rows": ("N,N", "table heights; IDs are taken modulo them"),
    "tables": ("FILE", "TOML or JSON with each table's features, height, dim and rank"),
    "num_tables": ("N", "tables in a file of indices and offsets that does not say"),
    "model": (
        "NAME",
        "mlperf-dlrm-v2: read Criteo with MLPerf's heights, dim, batch size and multi-hot sizes",
    ),
    "padding_id": ("ID", "an ID that stands for no lookup"),
    "delimiter": ("TEXT", "what separates fields: a character, ::, tab, space or none"),
    "header": ("", "whether the first row names the columns"),
    "encoding": ("NAME", "of text files (default: utf-8)"),
    "list_separator": ("TEXT", "what separates IDs within a cell: a character, space or none"),
    "dim": ("N", "elements in a row (default: the tables' own, or 128)"),
    "dtype": ("NAME", "fp32 or fp16"),
    "optimizer": ("NAME", "sgd, or rowwise_adagrad with its state in the row"),
    "policy": ("NAME,...", f"{', '.join(POLICIES)} or all (default: fbgemm)"),
    "cache": (
        "SIZE,...",
        "L1: 4096 rows, 64MiB, 5%% of the distinct rows, or auto for a ladder (default: 10%%, or "
        "twice the rows in flight)",
    ),
    "load_factor": ("F,...", "L1 as TorchRec states it: a share of the declared heights"),
    "l2": ("SIZE,...", "L2, in the forms of --cache (default: none)"),
    "l2_write_back": ("WHICH", "the victims that L2 writes: dirty, or all as FBGEMM does"),
    "prefetch": ("NAME,...", "none, lookahead:N, window:N or history:K"),
    "admit_after": ("K", "keep a row out of L1 until its K-th step"),
    "warm_start": ("N", "fill the cache from the first N steps, and skip them"),
    "init": ("HOW", "preload, or lazy: a row that was never written costs no drive read"),
    "mode": ("NAME", "train updates every row that a step touches; infer, none"),
    "step_time": (
        "TIME,...",
        "the compute that prefetch can hide behind (default: as recorded, or 20ms)",
    ),
    "warmup": ("N", "steps that run but are not counted"),
    "device": (
        "NAME,...",
        f"a profile from calibrate, or {', '.join(CLASSES)} (simulated "
        f"by default: {DEFAULT_CLASS})",
    ),
    "drives": ("N,...", "drives striped on each host; tune uses up to this many"),
    "details": ("", "add the per-step distributions and the figures of each table"),
    "place": ("RULE", "TIER[:OPERATIONS][:RANGES]:SCORE, such as hbm:0-1MiB:inf; repeatable"),
    "frozen": ("A,B", "tables that are never updated"),
    "hbm_budget": ("BYTES", "GPU memory for each rank"),
    "dram_budget": ("BYTES", "host memory for each host"),
    "ranks": ("N", "ranks that share the global batch (default: 1)"),
    "sharding": ("HOW", "table or row"),
    "ranks_per_host": ("N", "ranks that share a host's drives and DRAM (default: all)"),
    "jobs": ("N", "simulations at once (default: one for each core)"),
    "cluster": ("ADDRESS", "run on this Dask scheduler"),
    "shared_dir": ("DIR", "a folder that the Dask workers see at the same path"),
    "store_dir": (
        "DIR",
        "the drive to measure; a scratch folder is made there and removed "
        "(default: the temporary folder)",
    ),
    "store_size": ("BYTES", "pad the store to this size, since a small one flatters"),
    "page_cache": ("", "allow the page cache instead of direct IO"),
    "shards": ("N", "RocksDB databases"),
    "read_threads": ("N", "reads in flight"),
    "write_buffer": ("BYTES", "one memtable (default: 1/32 of the store, from 256KiB to 64MiB)"),
    "block_cache": ("BYTES", "RocksDB's block cache (default: none)"),
    "verify": ("", "check every lookup, and every stored row, against an independent record"),
    "seed": ("N", "of the random numbers"),
    "report_every": ("N", "steps in each window that is logged or exported"),
    "sample": ("RATE", "estimate from this share of the rows, such as 0.01"),
    "hit_rate": ("F", "the least share of distinct rows that L1 must hit, such as 0.9"),
    "efficiency": ("F", "the least share of in-memory speed to keep, such as 0.95"),
    "ssd_life": ("TIME", "how long the drives must last, such as 5y"),
    "preset": ("NAME", "mlperf-one-hot (the default) or mlperf-multi-hot"),
    "config": ("FILE", "FBGEMM's TBEDataConfig JSON"),
    "pooling": ("L,...", "mean lookups in a sample, for all tables or for each"),
    "pooling_spread": ("SIGMA", "their standard deviation"),
    "skew": ("S,...", "Zipf's exponent; 0 is uniform"),
    "steps": ("N", "steps to generate"),
    "drift": ("ROWS", "new rows that enter the top of each table's ranking in a step"),
    "shift_at": ("STEP", "replace every table's hot set at this step"),
    "json": ("", "print one JSON document instead of the report"),
    "html": ("FILE", "also write a self-contained page with charts"),
    "steps_out": ("FILE", "write a row for each step and run: .csv, .jsonl or .parquet"),
    "export": ("FILE", "write each table's inputs for TorchRec's EmbeddingOffloadStats, as JSON"),
    "log": ("", "log each window to standard error, under FBGEMM's event names"),
    "prometheus": ("[HOST:]PORT", "serve metrics while replaying (default host: 127.0.0.1)"),
    "tensorboard": ("DIR", "write TensorBoard events"),
    "linger": ("TIME", "keep serving metrics this long after the run, for a last scrape"),
}


def add_flags(
    parser: argparse.ArgumentParser, title: str, options: type, without: Collection[str]
) -> None:
    """A flag that is not given stays out of the parsed arguments, so its default applies."""
    group = parser.add_argument_group(title)
    for field in fields(options):
        if field.name not in _FLAGS or field.name in without:
            continue
        placeholder, text = _FLAGS[field.name]
        kinds = get_args(field.type) or (field.type,)
        settings: dict[str, Any] = {"default": argparse.SUPPRESS, "help": text}
        if bool in kinds:
            settings["action"] = (
                "store_true" if field.default is False else argparse.BooleanOptionalAction
            )
        else:
            settings |= {
                "metavar": placeholder,
                "type": next((k for k in (int, float) if k in kinds), str),
            }
            settings["action"] = "append" if field.default == () else "store"
            if field.default not in (None, MISSING, (), 0, "0"):
                settings["help"] += f" (default: {field.default})"
        group.add_argument(f"--{field.name.replace('_', '-')}", **settings)
