"""Every option, once: `batch_size` here is `--batch-size` in a shell and a keyword in Python."""

import os
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from sim.support import parsers
from sim.support.declaring import Option, OptionGroup, Swept
from sim.support.parsers import (
    as_given,
    as_list,
    choice,
    each,
    number,
    or_word,
    switch,
    text,
    unless_empty,
    whole,
    wholes,
)
from sim.support.progress import Progress, silent
from sim.support.units import Size, in_rows, parse_bytes, parse_duration_ms, parse_rate, parse_size
from sim.tables import MAX_HEIGHT, TablesFile, read_tables_file
from ssdcache.planner.policies import SIMULATED, find_policy
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.rows.shape import MAX_DIM, SHARDINGS, TABLE_DTYPES
from ssdcache.store.settings import MAX_READ_THREADS, MAX_SHARDS

DEFAULT_BATCH_SIZE = 1024
DEFAULT_DIM = 128
DEFAULT_STEP_MS = 20.0
DEFAULT_LINK = 25 * 10**9  # bytes a second, as on PCIe 4.0 x16
DEFAULT_LIFE_YEARS = 5
RANKS_PER_HOST = 8
MAX_RANKS = 4096
MAX_STEPS = 2**32 - 2
MAX_JOB_STEPS = 10**12
MAX_POOLING = 10**5
MAX_SKEW = 10
OPERATIONS = ("train", "infer")

PathLike = str | os.PathLike[str]
# Where several values are allowed, they are a sequence, or a comma list in a string.
Names = str | Sequence[str]
Counts = int | str | Sequence[int]
Numbers = float | str | Sequence[float]
Quantities = int | str | Sequence[int | str]


class ReadOptions(OptionGroup):
    """None leaves a choice to the file, or to its default."""

    title = "reading the trace"
    format: Option[str, str | None] = Option(
        text, "NAME", "override the choice of reader: {formats}"
    )
    columns: Option[Quantities, list[str | int] | None] = Option(
        as_list, "A,B", "ID columns, one table each: names, globs (C*) or positions from 0"
    )
    batch_size: Option[int, int | None] = Option(
        whole(1),
        "N",
        f"samples per step (default: {DEFAULT_BATCH_SIZE}); for a trace with its own steps, a "
        "multiple of their size, which merges them",
    )
    step_column: Option[str, str | None] = Option(
        text, "NAME", "the column whose equal values form a step"
    )
    table_column: Option[str, str | None] = Option(
        text, "NAME", "in a log with a line for each lookup: the column that names its table"
    )
    id_column: Option[str, str | None] = Option(
        text, "NAME", "in such a log: the column that holds the ID"
    )
    order_by: Option[str, str | None] = Option(
        text, "NAME", "replay the samples in the order of this column of numbers or times"
    )
    date_format: Option[str, str | None] = Option(
        text, "FORMAT", "how that column spells times, such as '%d/%m/%Y %H:%M'"
    )
    max_steps: Option[int, int | None] = Option(whole(1), "N", "stop reading after this many steps")
    table_rows: Option[Counts, list[int] | None] = Option(
        wholes(1, MAX_HEIGHT), "N,N", "table heights; IDs are taken modulo them"
    )
    tables: Option[PathLike, TablesFile | None] = Option(
        unless_empty(read_tables_file),
        "FILE",
        "TOML or JSON with each table's features, height, dim, dtype, pooling and rank",
    )
    num_tables: Option[int, int | None] = Option(
        whole(1), "N", "tables in a file of indices and offsets that does not say"
    )
    include_last_offset: Option[bool, bool | None] = Option(
        switch, "", "whether such a file's offsets end with the end of the last bag"
    )
    model: Option[str, str | None] = Option(
        text,
        "NAME",
        "mlperf-dlrm-v2: read Criteo with MLPerf's heights, dim, batch size and multi-hot sizes",
    )
    padding_id: Option[int | str, str | None] = Option(
        text, "ID", "an ID that stands for no lookup"
    )
    delimiter: Option[str, str | None] = Option(
        parsers.separator(4), "TEXT", "what separates fields: a character, ::, tab, space or none"
    )
    header: Option[bool, bool | None] = Option(
        switch, "", "whether the first row names the columns"
    )
    encoding: Option[str, str | None] = Option(
        parsers.encoding, "NAME", "of text files (default: utf-8)"
    )
    list_separator: Option[str, str | None] = Option(
        or_word("auto", "auto", parsers.separator(1)),
        "TEXT",
        "what separates IDs within a cell: a character, space, none, or auto to confirm the guess",
    )
    drop_suffix: Option[bool, bool | None] = Option(
        switch, "", "whether to drop a weight or label that follows each ID, as in 5:0.25 or N3-1"
    )


class SampleOptions(ReadOptions):
    title = "sampling"
    sample: Option[float | str, float | None] = Option(
        parsers.rate, "RATE", "read only this share of the rows, such as 0.01 or 1/64, and estimate"
    )


class ForecastOptions(OptionGroup):
    title = "the whole job"
    job_steps: Swept[Counts, int | None] = Swept(
        parsers.count(1, MAX_JOB_STEPS),
        "N",
        "forecast a job that begins as the trace does, and has this many steps",
    )
    job_length: Swept[Names, float | None] = Swept(
        partial(parse_duration_ms, most="10y"),
        "TIME",
        "forecast a job that lasts this long, such as 24h, at the pace of the step time",
    )


class RowOptions(OptionGroup):
    title = "rows"
    dim: Swept[Counts, int | None] = Swept(
        whole(1, MAX_DIM), "N", f"elements in a row (default: the tables' own, or {DEFAULT_DIM})"
    )
    dtype: Swept[Names, str | None] = Swept(
        choice(TABLE_DTYPES),
        "NAME",
        f"{', '.join(TABLE_DTYPES)} (default: the tables' own, or fp32)",
    )
    optimizer: Swept[Names, str | None] = Swept(
        choice(OPTIMIZERS),
        "NAME",
        f"{', '.join(OPTIMIZERS)} (default: as recorded, or the stack's own, or sgd)",
    )


class ShardOptions(OptionGroup):
    shards: Swept[Counts, int] = Swept(whole(1, MAX_SHARDS), "N", "RocksDB databases in a store", 1)


class StackOptions(ShardOptions):
    title = "the stack"
    stack: Swept[Names, str] = Swept(
        text, "NAME", "the software that holds the caches: {stacks}", "ssdcache"
    )
    io_uring: Swept[bool | Sequence[bool], bool | None] = Swept(
        switch, "", "whether FBGEMM's RocksDB was built with io_uring (default: with)"
    )
    queue_depth: Swept[Counts, int | None] = Swept(
        whole(1, 2**16), "N", "reads in flight for each store (default: what the stack achieves)"
    )
    backward_time: Swept[Names, float | None] = Swept(
        parse_duration_ms,
        "TIME",
        "the embedding backward's part of the step, which hides no prefetch in TorchRec "
        "(default: from 0 to a sixth)",
    )


class WarmupOptions(OptionGroup):
    warmup: Swept[Counts, int] = Swept(whole(0), "N", "steps that run but are not counted", 1)


class RunOptions(WarmupOptions, StackOptions):
    title = "the cache"
    sweeps = True
    policy: Swept[PathLike | Sequence[PathLike], str | None] = Swept(
        or_word("all", "all", lambda flag, value: find_policy(value).text),
        "NAME",
        f"{', '.join(SIMULATED)}, all, or a .py file; parameters follow as NAME:key=value "
        "(default: fbgemm, or lru with a window)",
    )
    cache: Swept[Quantities, Size | str | None] = Swept(
        or_word("auto", "auto", parse_size),
        "SIZE",
        "L1, the cache in GPU memory, for each rank: 4096 rows, 64MiB, 5% of the trace's distinct "
        "rows, or auto for a range of sizes (default: 10% or twice the rows in flight; "
        "in TorchRec, a load factor of 0.2)",
    )
    load_factor: Swept[Numbers, Decimal | None] = Swept(
        parsers.exact_share, "F", "L1 as TorchRec states it: a share of each cache's declared rows"
    )
    l2: Swept[Quantities, Size] = Swept(
        or_word("none", in_rows(0), parse_size),
        "SIZE",
        "L2, a second cache in host memory, in the forms of --cache",
        "none",
    )
    l2_write_back: Swept[Names, str | None] = Swept(
        choice(("dirty", "all")),
        "WHICH",
        "the victims that L2 writes: dirty, or all as FBGEMM does (default: the stack's)",
    )
    prefetch: Swept[Any, Any] = Swept(
        as_given,
        "NAME",
        "{prefetchers}, or a .py file (default: lookahead:1, or none in inference)",
    )
    admit_after: Swept[Counts, int] = Swept(
        whole(1, 2**16 - 1), "K", "keep a row out of L1 until the K-th step that uses it", 1
    )
    warm_start: Swept[Counts, int] = Swept(
        whole(0), "N", "fill the cache from the first N steps, and skip them", 0
    )
    init: Swept[Names, str] = Swept(
        choice(("preload", "lazy")),
        "HOW",
        "preload, or lazy: a row that was never written costs no drive read",
        "preload",
    )
    mode: Swept[Names, str] = Swept(
        choice(OPERATIONS),
        "NAME",
        "train updates every row that a step touches; infer, none",
        "train",
    )
    step_time: Swept[Quantities, float | None] = Swept(
        parse_duration_ms,
        "TIME",
        "your model's time for one batch, which a prefetch hides behind "
        f"(default: as recorded, or {DEFAULT_STEP_MS:g}ms)",
    )
    device: Swept[PathLike | Sequence[PathLike], str | None] = Swept(
        text, "NAME", "a profile from calibrate, or {devices}"
    )
    drives: Swept[Counts, int] = Swept(
        whole(1, 10**6), "N", "drives striped on each host; tune uses up to this many", 1
    )
    link: Swept[Names, int | None] = Swept(
        parse_rate,
        "RATE",
        f"the bandwidth between a GPU and its host (default: {DEFAULT_LINK / 1e9:g}GB/s)",
    )
    details: Option[bool, bool] = Option(
        switch,
        "",
        "show every figure: memory by part, each cache, rank and table, and per-step distributions",
        False,
    )


class JobOptions(ForecastOptions):
    title = "placement and ranks"
    place: Option[Names, tuple[str, ...]] = Option(
        parsers.repeated,
        "RULE",
        "TIER[:OPERATIONS][:RANGES]:SCORE, such as hbm:0-1MiB:inf; repeatable",
        (),
    )
    frozen: Option[Quantities, list[str | int] | None] = Option(
        as_list, "A,B", "tables that are never updated"
    )
    hbm_budget: Swept[Names, int | None] = Swept(parse_bytes, "BYTES", "GPU memory for each rank")
    dram_budget: Swept[Names, int | None] = Swept(parse_bytes, "BYTES", "host memory for each host")
    ranks: Swept[Counts, int | None] = Swept(
        whole(1, MAX_RANKS),
        "N",
        "ranks of the job; each keeps a recording's batch (default: as recorded, or 1)",
    )
    sharding: Swept[Names, str | None] = Swept(
        choice(SHARDINGS), "HOW", "table, row, column or hash (default: as recorded, or table)"
    )
    ranks_per_host: Swept[Counts, int | None] = Swept(
        whole(1),
        "N",
        f"ranks that share drives and DRAM (default: as recorded, or up to {RANKS_PER_HOST})",
    )


class LayoutOptions(OptionGroup):
    title = "each cache and table, as tune chooses them"
    cache_sizes: Option[Quantities, list[Size] | None] = Option(
        each(parse_size),
        "SIZE,...",
        "in place of --cache: the L1 of each cache, rank by rank, and on a rank in the order of "
        "their first tables; a split table's caches have one size for all ranks",
    )
    l2_sizes: Option[Quantities, list[Size] | None] = Option(
        each(parse_size), "SIZE,...", "in place of --l2: the L2 of each, in the same order"
    )
    table_ranks: Option[Counts, list[int] | None] = Option(
        wholes(0, MAX_RANKS - 1), "N,N", "the rank of each table, with --sharding table"
    )
    table_tiers: Option[Names, list[str] | None] = Option(
        each(text), "TIER,...", "in place of --place: the tier of each table"
    )


class SetupOptions(RunOptions, RowOptions, JobOptions, LayoutOptions):
    """All that a sweep's setups are made from."""


class ClusterOptions(OptionGroup):
    title = "on a cluster"
    cluster: Option[str, str | None] = Option(text, "ADDRESS", "run on this Dask scheduler")
    shared_dir: Option[PathLike, str | None] = Option(
        text, "DIR", "a folder that the Dask workers see at the same path"
    )


class ExecutorOptions(ClusterOptions):
    title = "where to simulate"
    jobs: Option[int, int | None] = Option(
        whole(1), "N", "threads to simulate on (default: one for each core)"
    )


class StoreOptions(ShardOptions):
    title = "the store"
    store_dir: Option[PathLike, str | None] = Option(
        text,
        "DIR",
        "the drive to measure; a scratch folder is made there and removed "
        "(default: the temporary folder)",
    )
    store_size: Option[str, int | None] = Option(
        parse_bytes, "BYTES", "pad the stores to this size in all, since a small one flatters"
    )
    page_cache: Option[bool, bool] = Option(
        switch, "", "allow the page cache instead of direct IO", False
    )
    read_threads: Option[int, int | None] = Option(
        whole(1, MAX_READ_THREADS), "N", "reads in flight (default: 32, or the stack's)"
    )
    write_buffer: Option[str, int | None] = Option(
        parse_bytes, "BYTES", "one memtable (default: 1/32 of the store, from 256KiB to 64MiB)"
    )
    block_cache: Option[str, int] = Option(parse_bytes, "BYTES", "RocksDB's block cache", "0")


class SeedOptions(OptionGroup):
    seed: Option[int, int] = Option(whole(0), "N", "of the random numbers", 0)


class ReplayOptions(SeedOptions):
    title = "replaying"
    verify: Option[bool, bool] = Option(
        switch, "", "check every lookup, and every stored row, against an independent record", False
    )
    busiest_cache: Option[bool, bool] = Option(
        switch, "", "replay only the cache that moves the most rows, and not its whole host", False
    )
    reporters: Option[Sequence[Any], Sequence[Any]] = Option(as_given, default=())
    report_every: Option[int, int] = Option(
        whole(1), "N", "steps in each window that is logged or exported", 100
    )


class CurveOptions(WarmupOptions):
    title = "the curve"
    cache: Option[Quantities, list[Size] | None] = Option(
        or_word("auto", [], each(parse_size)),
        "SIZE,...",
        "the sizes to show: 4096 rows, 64MiB or 5% of the distinct rows (default: 16 sizes)",
    )
    step_time: Option[str, float | None] = Option(
        parse_duration_ms,
        "TIME",
        f"the pace of --job-length (default: as recorded, or {DEFAULT_STEP_MS:g}ms)",
    )


class TargetOptions(OptionGroup):
    title = "targets"
    hit_rate: Option[float, float | None] = Option(
        parsers.share, "F", "the least share of distinct rows that L1 must hit, such as 0.9"
    )
    efficiency: Option[float, float | None] = Option(
        parsers.share, "F", "the least share of in-memory speed to keep, such as 0.95"
    )
    ssd_life: Option[str, float | None] = Option(
        partial(parse_duration_ms, most="1000y"),
        "TIME",
        f"how long the drives must last, or 0 for no limit (default: {DEFAULT_LIFE_YEARS}y)",
    )
    minimize: Option[str, str] = Option(
        choice(("hbm", "drives", "cost")), "WHAT", "hbm, drives, or cost by --prices", "hbm"
    )
    prices: Option[PathLike, str | None] = Option(
        text, "FILE", "TOML with the prices of HBM, DRAM and drives; `example` for assumed ones"
    )
    min_cache: Option[int | str, Size | None] = Option(
        parse_size, "SIZE", "the smallest L1 to consider (default: the rows in flight)"
    )


class GenerateOptions(SeedOptions):
    title = "the workload"
    preset: Option[str, str | None] = Option(
        text, "NAME", "mlperf-one-hot (the default) or mlperf-multi-hot"
    )
    config: Option[PathLike, str | None] = Option(text, "FILE", "FBGEMM's TBEDataConfig JSON")
    table_rows: Option[Counts, list[int] | None] = Option(
        wholes(1, MAX_HEIGHT), "N,N", "the height of each table"
    )
    pooling: Option[Numbers, list[float] | None] = Option(
        each(number(0, MAX_POOLING)),
        "L,...",
        "mean lookups in a sample, for all tables or for each",
    )
    pooling_spread: Option[float, float] = Option(
        number(0, MAX_POOLING), "SIGMA", "their standard deviation", 0
    )
    skew: Option[Numbers, list[float]] = Option(
        each(number(0, MAX_SKEW)), "S,...", "Zipf's exponent; 0 is uniform", 1.05
    )
    steps: Option[int, int] = Option(whole(1, MAX_STEPS), "N", "steps to generate", 100)
    batch_size: Option[int, int | None] = Option(
        whole(1, 2**30), "N", f"samples per step (default: the config's, or {DEFAULT_BATCH_SIZE})"
    )
    drift: Option[float, float] = Option(
        number(0, 1e9), "ROWS", "new rows that enter the top of each table's ranking in a step", 0
    )
    shift_at: Option[int, int | None] = Option(
        whole(0), "STEP", "replace every table's hot set at this step"
    )


class ExportOptions(OptionGroup):
    title = "converting"
    to: Option[str, str] = Option(
        choice(("prepared", "oracle-general")), "FORMAT", "prepared or oracle-general", "prepared"
    )


class DiagnoseOptions(OptionGroup):
    title = "diagnosing"
    trace: Option[Any, Any] = Option(
        as_given, "TRACE", "the job's recording, to simulate with the flags below and compare"
    )
    out: Option[PathLike, str | None] = Option(
        text, "FILE", "write a device profile with the costs that the log shows"
    )


# What each function of `sim.api` takes. Its flags are shown group by group, in this order.


class _Watched(OptionGroup):
    progress: Option[Progress, Progress] = Option(as_given, default=silent)


class _Reads(_Watched, kw_only=False):
    trace: Any


class _Writes(_Watched, kw_only=False):
    out: PathLike


class ReadTrace(SampleOptions, _Reads):
    pass


class Simulate(
    RunOptions, RowOptions, SampleOptions, JobOptions, LayoutOptions, ExecutorOptions, _Reads
):
    pass


class Compare(RunOptions, RowOptions, ReadOptions, JobOptions, ExecutorOptions, _Reads):
    sweeps = False
    cache: Swept[Quantities, Size | str | None] = Swept(
        parse_size,
        "SIZE",
        "the baseline's L1, whose memory every scheme gets: 4096 rows, 64MiB or 5% of the trace's "
        "distinct rows (default: as in simulate)",
    )
    policy: Swept[PathLike | Sequence[PathLike], Any] = Swept(
        as_given, "NAME,...", "further policies to rank: a .py file, or NAME:key=value"
    )
    prefetch: Swept[Any, Any] = Swept(
        as_given, "NAME,...", "further prefetchers, each with each --policy: a .py file, or a name"
    )
    timelines: Option[bool, bool] = Option(switch, default=False)  # for the page


class Replay(ReadOptions, SetupOptions, StoreOptions, ReplayOptions, _Reads):
    pass


class Mrc(CurveOptions, ForecastOptions, RowOptions, SampleOptions, _Reads):
    pass


class Tune(TargetOptions, Simulate):
    pass


class _ReadsLog(_Watched, kw_only=False):
    log: PathLike | Sequence[PathLike]


class Diagnose(
    DiagnoseOptions,
    RunOptions,
    RowOptions,
    SampleOptions,
    JobOptions,
    LayoutOptions,
    ExecutorOptions,
    _ReadsLog,
):
    sweeps = False


class Inspect(ReadOptions, RowOptions, _Reads):
    pass


class Convert(ExportOptions, SampleOptions, ClusterOptions, _Writes, _Reads):
    pass


class Generate(GenerateOptions, _Writes):
    pass


class Calibrate(RowOptions, StoreOptions, _Writes):
    pass
