"""The share of the gap between FBGEMM's reads and Belady's that a scheme closes, and its time."""

import io
import lzma
import statistics

import numpy as np

import sim
from bench.measuring import figure, generated_file, interleaved

BEST = ("lrfu", "window:64")
SCHEMES = [BEST, ("lru", "window:64"), ("lrfu", "window:16"), ("lrfu", "lookahead:1")]
TABLES = {"table_rows": [300_000, 30_000, 500], "seed": 7}
GENERATED = [
    {"steps": 300, "batch_size": 256, "seed": 7},
    {"steps": 800, "batch_size": 512, **TABLES},
    {"steps": 500, "batch_size": 128, "skew": 0.9, "pooling": 4, **TABLES},
    {"steps": 800, "batch_size": 512, "drift": 5, **TABLES},
    {"steps": 800, "batch_size": 512, "shift_at": 300, **TABLES},
]


def traces(public_data):
    retail = public_data / "online-retail" / "online_retail_ids.csv.gz"
    for batch in (256, 1024):
        yield sim.read_trace(retail, columns="CustomerID,StockCode,Country", batch_size=batch)
    for name, batches in (("web07", (64, 256)), ("orm-busy", (512, 2048))):
        packed = (public_data / "cache2k" / f"{name}.npy.xz").read_bytes()
        ids = np.load(io.BytesIO(lzma.decompress(packed)))
        yield from (sim.read_trace(ids, batch_size=batch) for batch in batches)
    for options in GENERATED:
        with generated_file(**options) as path:
            yield sim.read_trace(path)


def reads(trace, rows, policy, prefetch="lookahead:1"):
    # With a step that long no run stalls, and so none searches for a remedy.
    options = {"policy": policy, "prefetch": prefetch, "cache": rows, "step_time": "10s"}
    return sim.simulate(trace, **options).runs[0].totals.rows_read


def test_the_gap_that_each_scheme_closes(report, public_data):
    closed = {scheme: [] for scheme in SCHEMES}
    for trace in traces(public_data):
        for percent in (5, 10, 30):
            rows = trace.distinct_rows * percent // 100 // 32 * 32
            most, least = (reads(trace, rows, policy) for policy in ("fbgemm", "belady"))
            for scheme in SCHEMES if most >= 1.05 * least else ():
                closed[scheme].append((most - reads(trace, rows, *scheme)) / (most - least))
    for (policy, prefetch), shares in closed.items():
        cells = (f"{each(shares):.0%}" for each in (statistics.median, min))
        report(f"`{policy}` with `{prefetch}`", *cells)


def test_fewer_reads_are_less_time(benchmark, report, tmp_path):
    with generated_file(
        steps=300, batch_size=4096, table_rows=[400_000, 100_000], skew=0.9
    ) as path:
        trace = sim.read_trace(path)
    rows_read = {}

    def replay(policy, prefetch):
        options = {"cache": "15%", "dim": 128, "step_time": "5ms", "store_dir": tmp_path}
        [run] = sim.replay(trace, policy=policy, prefetch=prefetch, **options).runs
        rows_read[policy] = run.totals.rows_read
        return run.totals.elapsed_ms / 1e3

    ours, baseline = interleaved(
        benchmark, 3, best=lambda: replay(*BEST), fbgemm=lambda: replay("fbgemm", "lookahead:1")
    ).values()
    fewer, more = rows_read.values()
    what = "Rows read in a replay of `lrfu` with `window:64`"
    report(what, f"{fewer:,}", f"{more:,}", figure(more / fewer))
    times = figure(ours, "s"), figure(baseline, "s")
    report("The time of that replay", *times, figure(baseline / ours))
