"""The commands as functions. Every flag is a keyword: `--batch-size 512` is `batch_size=512`.

`trace` is a path, a list of paths, an array of (samples, tables), a dict with an array for each
feature, a data frame, or what `read_trace` returned.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from sim import options
from sim.results.runs import Result
from sim.support.declaring import takes
from sim.support.files import check_output, writing
from sim.traces import read
from sim.traces.trace import Trace

if TYPE_CHECKING:
    from sim.commands.tune.result import Tuning
    from sim.results.curves import Curves
    from sim.results.diagnosis import Diagnosis
    from sim.results.inspection import Inspection
    from sim.results.ranking import Ranking

# Each function imports what only it needs, so that no command pays for another's start-up.


@takes(options.ReadTrace)
def read_trace(call: options.ReadTrace) -> Trace:
    """Read and prepare a trace once, to pass to the other functions any number of times."""
    return read.read_trace(call.trace, call, call.progress)


@takes(options.Simulate)
def simulate(call: options.Simulate) -> Result:
    """Exact counters and predicted times for each configuration. Lists form a sweep.

    A run that fails has `error` set and the others go on; if all fail, the first error is raised.
    """
    from sim.commands.simulate import simulate_trace

    return simulate_trace(read.read_trace(call.trace, call, call.progress), call)


@takes(options.Compare)
def compare(call: options.Compare) -> "Ranking":
    """Every scheme at the memory that FBGEMM's takes with that `cache`, best first.

    Those that `policy` and `prefetch` name join the built-in ones.
    """
    from sim.commands.compare.compare import compare_trace

    return compare_trace(read.read_trace(call.trace, call, call.progress), call)


@takes(options.Replay)
def replay(call: options.Replay) -> Result:
    """Run each configuration in turn with real rows on a scratch RocksDB, and measure it."""
    from sim.commands.replay.replay import replay_trace

    return replay_trace(read.read_trace(call.trace, call, call.progress), call)


@takes(options.Mrc)
def mrc(call: options.Mrc) -> "Curves":
    """LRU's miss curve in one pass, for the whole trace and for each table."""
    from sim.commands.mrc import find_curves

    return find_curves(read.read_trace(call.trace, call, call.progress), call)


@takes(options.Tune)
def tune(call: options.Tune) -> "Tuning":
    """The smallest setup that meets the targets. Its `recommendation` is None if none does."""
    from sim.commands.tune.tune import tune_trace

    return tune_trace(read.read_trace(call.trace, call, call.progress), call)


@takes(options.Diagnose)
def diagnose(call: options.Diagnose) -> "Diagnosis":
    """What a running job waits for, from the `log` of its statistics: a path, or a list of them."""
    from sim.commands.diagnose.diagnose import diagnose_log

    return diagnose_log(call)


@takes(options.Inspect)
def inspect(call: options.Inspect) -> "Inspection":
    """How the trace was read, and what each table is like."""
    from sim.commands.inspect import inspect_trace

    return inspect_trace(call)


@takes(options.Convert)
def convert(call: options.Convert) -> Trace:
    """Save the prepared trace, or export it `to` "oracle-general"."""
    from sim.traces.formats.oracle_general import save_oracle_general
    from sim.traces.saved import save_prepared

    save = save_prepared if call.to == "prepared" else save_oracle_general
    check_output(Path(call.out), read.files_of(call.trace))
    trace = read.read_trace(call.trace, call, call.progress)
    save(trace, Path(call.out))
    return trace


@takes(options.Generate)
def generate(call: options.Generate) -> None:
    """Write a seeded synthetic trace as Parquet."""
    from sim.traces.synthetic.generator import save_parquet
    from sim.traces.synthetic.workloads import workload_of

    check_output(Path(call.out), [call.config] if call.config else [])
    save_parquet(workload_of(call), Path(call.out), call.progress)


@takes(options.Calibrate)
def calibrate(call: options.Calibrate) -> dict[str, Any]:
    """Measure RocksDB under `store_dir`, write a device profile, and return its entries."""
    from sim.commands.calibrate import measure_device

    check_output(Path(call.out))
    device = measure_device(call)
    with writing(Path(call.out)) as draft:
        draft.write_text(device.to_toml(), "utf-8")
    return device.profile()
