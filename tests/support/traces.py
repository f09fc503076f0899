"""Small traces for tests."""

import sys
from pathlib import Path

import numpy as np

import sim
from sim.traces.subset import subset

FIXTURES = Path(__file__).parents[1] / "fixtures"
SSDCACHE = [sys.executable, "-m", "sim"]
EIGHT = ["lru", "fifo", "clock", "sieve", "s3fifo", "arc", "lfu", "belady"]


def trace_of(steps, **options):
    """One table whose IDs are its keys. A step may be empty."""
    columns = {"step": list(range(len(steps))), "item_id": [list(map(int, step)) for step in steps]}
    return sim.read_trace(columns, **options)


def drifting_steps(seed, steps=60, most=40, keys=150):
    random = np.random.default_rng(seed)
    sizes = [most, *random.integers(0, most + 1, steps - 1)]
    return [
        (keys * random.random(n) ** 2.5 + at // 3).astype(int).tolist()
        for at, n in enumerate(sizes)
    ]


def run_of(steps, **options):
    trace = steps if isinstance(steps, sim.Trace) else trace_of(steps)
    [run] = sim.simulate(trace, **{"warmup": 0, "prefetch": "none"} | options).runs
    return run


def plain_totals(run):
    """Those that `pytest.approx` can compare."""
    return {name: value for name, value in run.totals.items() if not isinstance(value, dict)}


def keys_by_step(trace):
    return [trace.keys[trace.rows[trace.span(step)]].tolist() for step in range(trace.steps)]


def contents(trace):
    """All that a simulation can see of a trace."""
    return keys_by_step(trace), trace.counts.tolist(), [table.lookups for table in trace.tables]


def counts_by_table(trace):
    """Each table's lookups and distinct rows."""
    return {table.name: (table.lookups, table.distinct_rows) for table in trace.tables}


def zipf_ids(seed, samples, heights):
    random = np.random.default_rng(seed)
    return np.stack([(height ** random.random(samples)).astype(int) - 1 for height in heights], 1)


def start_of(trace, steps):
    """What a recording of only those steps would be."""
    first = trace.first_steps(steps)
    return subset(first, first.uses() > 0)


def published_sequence():
    i = np.arange(100_000, dtype=np.uint64)
    u = (np.uint64(2654435761) * i * i + np.uint64(40503) * i) % np.uint64(1000003)
    return u**3 // np.uint64(5 * 10**14) + i // np.uint64(200) + np.uint64(1)
