"""What `--stack torchrec-ssd` predicts, against RocksDB with FBGEMM's settings."""

import statistics

import numpy as np
import pytest

import sim
from bench.measuring import figure, interleaved, timed

pytestmark = pytest.mark.long
ROWS = 2**18  # of 512 B: 128 MiB
MEMTABLE_BYTES = 2**29


def replayed(trace, folder, **options):
    [run] = sim.replay(trace, stack="torchrec-ssd", store_dir=folder, **options).runs
    return run


def compared(runs, name):
    """The prediction, and the mean of the measurements."""
    found = [run.to_dict()["prediction"][name] for run in runs]
    return found[0]["predicted"], statistics.mean(each["measured"] for each in found)


@pytest.mark.parametrize(("gib", "rewrites"), [(2, 24), (16, 12), (128, 12)])
def test_write_amplification(benchmark, report, tmp_path, gib, rewrites):
    """The memtables shrink by the same factor as the store. Keys are uniform."""
    ids = np.random.default_rng(0).integers(0, ROWS, rewrites * ROWS)
    trace = sim.read_trace(ids, batch_size=1000, table_rows=[ROWS])
    memtable = f"{MEMTABLE_BYTES // 8 // gib}B"
    options = {"cache": 3200, "step_time": "0ms", "device": "pcie4-tlc", "page_cache": True}
    run = benchmark.pedantic(replayed, (trace, tmp_path), options | {"write_buffer": memtable})
    found = run.to_dict()["prediction"]["write_amplification"]
    cells = figure(found["predicted"]), figure(found["measured"]), f"{abs(found['error']):.0%}"
    report(f"A store of {gib} GiB", *cells)


def test_read_time(benchmark, report, tmp_path):
    """Zipf 0.9 on a 1 GiB store, with an L1 of 150,000 rows. Calibration sees none of it."""
    profile = tmp_path / "drive.toml"
    interleaved(benchmark, 1, calibrate=timed(lambda: sim.calibrate(profile, store_dir=tmp_path)))
    random, height = np.random.default_rng(0), 2**21
    weights = np.arange(1, height + 1) ** -0.9
    ids = random.permutation(height)[random.choice(height, 1_500_000, p=weights / weights.sum())]
    trace = sim.read_trace(ids, batch_size=10_000, table_rows=[height])
    for name, options in {
        "One shard": {},
        "One shard, without io_uring": {"io_uring": False},
        "Eight shards, without io_uring": {"io_uring": False, "shards": 8},
    }.items():
        options |= {"cache": 150_000, "warmup": 40, "store_size": "1GiB", "device": profile}
        runs = [replayed(trace, tmp_path, **options) for _ in range(2)]
        predicted, measured = compared(runs, "read_duration_ms")
        report(name, figure(predicted), figure(measured), f"{abs(predicted / measured - 1):.0%}")
    predicted, measured = compared(runs, "memtable_hits")
    share, error = runs[0].totals.memtable_hit_rate, abs(predicted / measured - 1)
    what = "The share of those reads that memtables served"
    report(what, f"{share:.0%}, with an error of {error:.0%}")
