"""How the benchmarks take their measurements."""

import re
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from sim.options import GenerateOptions
from sim.traces.synthetic.workloads import workload_of

SSDCACHE = [sys.executable, "-m", "sim"]


def timed(function):
    """A contestant that reports the whole time of `function`."""

    def run():
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return run


def timed_after(before, function):
    """The same, straight after `before`, so that the order of the contestants does not matter.

    A virtual machine may give freed memory back to its host within seconds. Whoever allocates
    next then waits for it.
    """

    def run():
        before()
        return timed(function)()

    return run


def interleaved(benchmark, rounds, **contestants):
    """The median of what each contestant reports, taking turns so that drift hits all alike."""
    results = {name: [] for name in contestants}

    def one_round():
        for name, run in contestants.items():
            results[name].append(run())

    benchmark.pedantic(one_round, rounds=rounds)
    benchmark.extra_info.update(results)
    return {name: statistics.median(values) for name, values in results.items()}


def command(*arguments, **options):
    return subprocess.run(
        [*SSDCACHE, *map(str, arguments)], check=True, capture_output=True, **options
    )


def warm_seconds(source, setup, statement):
    """A contestant: the second run of `statement`, in a process that imports from that folder."""
    twice = f"timeit.repeat(lambda: {statement}, number=1, repeat=2)"
    return printed_by(source, f"import sim, timeit; {setup}; print({twice}[1])")


def printed_by(source, program):
    """A contestant: the number that a program prints, when it imports from that folder."""

    def run():
        ran = subprocess.run(
            [sys.executable, "-c", program], cwd=source, check=True, capture_output=True
        )
        return float(ran.stdout)

    return run


def peak_anonymous_bytes(*arguments):
    """Of a whole command, sampled every millisecond or so."""
    peak = 0
    with subprocess.Popen([*SSDCACHE, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(OSError):
                peak = max(peak, anonymous_bytes(process.pid))
            time.sleep(0.001)
    assert process.returncode == 0
    return peak


def anonymous_bytes(process="self"):
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def dlrm_ids(steps, batch_size):
    """The generator's IDs as (samples, tables), and the tables' heights."""
    sheet = workload_of(GenerateOptions(steps=steps, batch_size=batch_size)).sheet()
    batches = sheet.read(list(range(1, len(sheet.names))))
    return np.concatenate([np.stack(b.columns, 1) for b in batches]), list(sheet.heights.values())


def step_keys(ids, heights, batch_size):
    """Each step's keys, table by table."""
    keys = ids + np.cumsum([0, *heights[:-1]])
    return [keys[at : at + batch_size].T.ravel() for at in range(0, len(keys), batch_size)]
