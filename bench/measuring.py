"""How the benchmarks take their measurements."""

import math
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import sim

SSDCACHE = [sys.executable, "-m", "sim"]
# Of the terabyte set, with one lookup in each table for each sample, at MLPerf's heights.
CRITEO_LOOKUPS, CRITEO_ROWS = 109e9, 204e6


def figure(value, unit=""):
    """To three significant digits, or to the whole number."""
    decimals = max(2 - math.floor(math.log10(abs(value))), 0) if value else 0
    return f"{value:,.{decimals}f} {unit}".strip()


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


def on_one_core(contestant):
    """Threads and processes that it starts stay on that core too."""

    def run():
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed)])
        try:
            return contestant()
        finally:
            os.sched_setaffinity(0, allowed)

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


def in_a_new_process(function, *arguments):
    """This one has memory from earlier benchmarks, which would be counted or would hide a leak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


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


@contextmanager
def generated_file(**options):
    with tempfile.TemporaryDirectory() as folder:
        sim.generate(path := Path(folder, "trace.parquet"), **options)
        yield path


def dlrm_ids(steps, batch_size):
    """The generator's IDs as (samples, tables), and the tables' heights."""
    with generated_file(steps=steps, batch_size=batch_size) as path:
        columns = pq.read_table(path).drop_columns("step").columns
        heights = [table.height for table in sim.read_trace(path, max_steps=1).tables]
    return np.stack([column.to_numpy() for column in columns], 1), heights


def step_keys(ids, heights, batch_size):
    """Each step's keys, table by table."""
    keys = ids + np.cumsum([0, *heights[:-1]])
    return [keys[at : at + batch_size].T.ravel() for at in range(0, len(keys), batch_size)]
