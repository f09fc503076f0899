"""The commands as functions. Every flag is a keyword: `--batch-size 512` is `batch_size=512`.

`trace` is a path, a list of paths, an array of (samples, tables), a dict with an array for each
feature, a data frame, or what `read_trace` returned.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sim.commands.simulate import compared, simulate_setups
from sim.config.sweep import Sweep
from sim.counting.executors import open_executor
from sim.options import (
    CurveOptions,
    GenerateOptions,
    JobOptions,
    ReplayOptions,
    RowOptions,
    RunOptions,
    StoreOptions,
    TargetOptions,
    split_options,
)
from sim.results import Result
from sim.support.files import check_output, writing
from sim.support.progress import Progress, silent
from sim.traces import read
from sim.traces.options import ReadOptions
from sim.traces.trace import Trace
from ssdcache.checks import one_of

if TYPE_CHECKING:
    from sim.commands.inspect import Inspection
    from sim.commands.mrc.curve import Curves
    from sim.commands.tune.result import Tuning

# Each function imports what only it needs, so that no command pays for another's start-up.


def read_trace(trace: Any, *, progress: Progress = silent, **options: Any) -> Trace:
    """Read and prepare a trace once, to pass to the other functions any number of times."""
    [reading] = split_options(options, ReadOptions)
    return read.read_trace(trace, reading, progress)


def simulate(trace: Any, *, progress: Progress = silent, **options: Any) -> Result:
    """Exact counters and predicted times for each configuration. Lists form a sweep.

    A run that fails has `error` set and the others go on; if all fail, the first error is raised.
    """
    reading, rows, run, job = split_options(
        options, ReadOptions, RowOptions, RunOptions, JobOptions
    )
    sweep = Sweep(read.read_trace(trace, reading, progress), rows, run, job)
    setups = sweep.setups()
    with open_executor(sweep.rank_traces, job) as executor:
        runs = simulate_setups(sweep.rank_traces, setups, executor, progress)
    return _unless_all_failed(compared(sweep, setups, runs))


def replay(trace: Any, *, progress: Progress = silent, **options: Any) -> Result:
    """Run each configuration in turn with real rows on a scratch RocksDB, and measure it."""
    from sim.commands.replay.replay import Replayer

    groups = ReadOptions, RowOptions, RunOptions, StoreOptions, ReplayOptions
    reading, rows, run, store, replaying = split_options(options, *groups)
    sweep = Sweep(read.read_trace(trace, reading, progress), rows, run, JobOptions(ranks=1))
    setups = sweep.setups()
    replayer = Replayer(sweep.rank_traces, store, replaying, device_named=run.device is not None)
    return _unless_all_failed(compared(sweep, setups, [replayer.run(s, progress) for s in setups]))


def mrc(trace: Any, *, progress: Progress = silent, **options: Any) -> "Curves":
    """LRU's miss curve in one pass, for the whole trace and for each table."""
    from sim.commands.mrc.curve import find_curves

    reading, rows, curve = split_options(options, ReadOptions, RowOptions, CurveOptions)
    return find_curves(read.read_trace(trace, reading, progress), rows, curve)


def tune(trace: Any, *, progress: Progress = silent, **options: Any) -> "Tuning":
    """The smallest setup that meets the targets. Its `recommendation` is None if none does."""
    from sim.commands.tune.tuner import tune_sweep

    groups = ReadOptions, RowOptions, RunOptions, JobOptions, TargetOptions
    reading, rows, run, job, targets = split_options(options, *groups)
    sweep = Sweep(read.read_trace(trace, reading, progress), rows, run, job)
    with open_executor(sweep.rank_traces, job) as executor:
        return tune_sweep(sweep, run, targets, executor, progress)


def inspect(trace: Any, *, progress: Progress = silent, **options: Any) -> "Inspection":
    """How the trace was read, and what each table is like."""
    from sim.commands.inspect import inspect_trace

    reading, rows = split_options(options, ReadOptions, RowOptions)
    return inspect_trace(read.read_trace(trace, reading, progress), rows)


def convert(
    trace: Any,
    out: str | os.PathLike[str],
    *,
    to: str = "prepared",
    progress: Progress = silent,
    **options: Any,
) -> Trace:
    """Save the prepared trace, or export it `to` "oracle-general"."""
    from sim.traces.formats.oracle_general import save_oracle_general
    from sim.traces.saved import save_prepared

    savers = {"prepared": save_prepared, "oracle-general": save_oracle_general}
    save = savers[one_of("--to", to, savers)]
    check_output(Path(out), read.files_of(trace))
    prepared = read_trace(trace, progress=progress, **options)
    save(prepared, Path(out))
    return prepared


def generate(out: str | os.PathLike[str], *, progress: Progress = silent, **options: Any) -> None:
    """Write a seeded synthetic trace as Parquet."""
    from sim.traces.synthetic.generator import save_parquet
    from sim.traces.synthetic.workloads import workload_of

    [generating] = split_options(options, GenerateOptions)
    check_output(Path(out), [generating.config] if generating.config else [])
    save_parquet(workload_of(generating), Path(out), progress)


def calibrate(
    out: str | os.PathLike[str], *, progress: Progress = silent, **options: Any
) -> dict[str, Any]:
    """Measure RocksDB under `store_dir`, write a device profile, and return its entries."""
    from sim.commands.calibrate import measure_device

    rows, store = split_options(options, RowOptions, StoreOptions)
    check_output(Path(out))
    device = measure_device(rows, store, progress)
    with writing(Path(out)) as draft:
        draft.write_text(device.to_toml(), "utf-8")
    return device.profile()


def _unless_all_failed(result: Result) -> Result:
    errors = [run.error for run in result.runs if run.error]
    if len(errors) == len(result.runs):
        raise errors[0]
    return result
