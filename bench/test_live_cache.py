"""The live cache on MLPerf's 26 heights: 30 steps of 4,096 samples, dim 128, `lru` at 20%."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import sim
from bench import baselines
from bench.measuring import (
    anonymous_bytes,
    dlrm_ids,
    figure,
    in_a_new_process,
    interleaved,
    step_keys,
)
from ssdcache import EmbeddingCache, StoreSettings, TraceRecorder

BATCH_SIZE = 4096


@pytest.fixture(scope="module")
def workload():
    ids, heights = dlrm_ids(30, BATCH_SIZE)
    return sim.read_trace(ids, batch_size=BATCH_SIZE, table_rows=heights), step_keys(
        ids, heights, BATCH_SIZE
    )


def replay(trace, **options):
    options = {"prefetch": "lookahead:1", "step_time": "0ms"} | options
    return sim.replay(trace, policy="lru", cache="20%", page_cache=True, **options).runs[0]


def in_a_folder(function, *arguments):
    def run():
        with tempfile.TemporaryDirectory() as folder:
            return function(Path(folder), *arguments)

    return run


def library(folder, steps, cache_rows, settings):
    """`EmbeddingCache` itself, which also deduplicates and keeps RocksDB's log."""
    keys = np.unique(np.concatenate(steps))
    gradients = np.full((len(steps[0]), 128), 1e-3, np.float32)
    with EmbeddingCache(
        folder, dim=128, cache_rows=cache_rows, policy="lru", store=settings
    ) as cache:
        cache.import_rows(keys, np.zeros((len(keys), 128), np.float32))
        started = time.perf_counter()
        for step in cache.steps(steps):
            step.lookup()
            step.update(gradients, lr=0.01)
        cache.flush()
        return time.perf_counter() - started


def store_settings(trace):
    return StoreSettings(direct_io=False, write_buffer_bytes=min(trace.distinct_rows * 16, 2**26))


def test_against_bare_rocksdict(benchmark, report, compare, workload):
    trace, steps = workload
    rows, settings = trace.distinct_rows // 5, store_settings(trace)
    traffic = baselines.lru_traffic(steps, rows)
    totals = replay(trace, warmup=0).totals
    assert [totals.rows_read, totals.rows_written + totals.closing_flush_rows] == [
        sum(len(step[kind]) for step in traffic) for kind in (0, 1)
    ]
    in_a_folder(library, steps[:2], rows, settings)()
    seconds = interleaved(
        benchmark,
        3,
        replay=lambda: replay(trace).totals.elapsed_ms / 1e3,
        library=in_a_folder(library, steps, rows, settings),
        peer=in_a_folder(baselines.limit, traffic, settings),
    )
    compare("`EmbeddingCache`, with its log", seconds["library"], seconds["peer"])
    compare("`replay`", seconds["replay"], seconds["peer"])
    share = totals.statistics_ms / totals.elapsed_ms
    report("Sampling RocksDB and the system, as a share of a replay", f"{share:.1%}")


@pytest.mark.quick
def test_a_row_read_from_the_drive(benchmark, compare, tmp_path):
    """Steps of 4,096 uniform keys from 256 MiB, with direct IO and the default settings."""
    height, settings = 2**19, StoreSettings()
    steps = np.random.default_rng(0).integers(0, height, (40, 4096))
    options = {"cache": 8192, "mode": "infer", "step_time": "0ms", "store_size": "256MiB"}

    def ours():
        [run] = sim.replay(steps.ravel(), batch_size=4096, store_dir=tmp_path, **options).runs
        return run.totals.read_us_per_row

    db, _ = baselines.preloaded(tmp_path / "peer", np.arange(height), settings)
    peers = {
        f"{threads} threads": partial(baselines.read_us_per_row, db, steps, threads)
        for threads in (8, settings.read_threads)
    }
    us = interleaved(benchmark, 3, ours=ours, **peers)
    db.close()
    compare("A row read from the drive", us.pop("ours"), min(us.values()), "us")


@pytest.mark.long
def test_against_the_obvious(benchmark, report, workload):
    trace, steps = workload
    obvious = in_a_folder(baselines.obvious, steps, trace.distinct_rows // 5, store_settings(trace))
    ours, theirs = interleaved(
        benchmark, 3, ours=lambda: replay(trace).totals.elapsed_ms / 1e3, obvious=obvious
    ).values()
    what = "`replay`, against `np.unique`, an `OrderedDict` and a call for each row"
    report(what, f"{theirs / ours:.1f} times as fast")


@pytest.mark.long
def test_lookahead_hides_the_stall(benchmark, report, workload):
    trace, _ = workload
    totals = replay(trace, prefetch="none").totals
    step_time = f"{2 * (totals.read_duration_ms + totals.write_duration_ms) / totals.steps:.1f}ms"

    def stall(prefetch):
        return lambda: replay(trace, prefetch=prefetch, step_time=step_time).totals.stall_ms / 1e3

    seconds = interleaved(benchmark, 3, ahead=stall("lookahead:1"), none=stall("none"))
    hidden = 1 - seconds["ahead"] / seconds["none"]
    report("The stall that `lookahead:1` hides, if a step takes twice its IO", f"{hidden:.0%}")


def memory_over_time(folder):
    """MiB after 200 steps over a million keys, and after 2,000 more over 2^62."""
    random, held = np.random.default_rng(0), {}
    with EmbeddingCache(folder, dim=128, cache_rows=100_000, policy="arc") as cache:
        for name, steps, keys in (("few", 200, 10**6), ("many", 2000, 2**62)):
            for step in cache.steps(random.integers(0, keys, 4096) for _ in range(steps)):
                step.lookup()
            held[name] = anonymous_bytes() / 2**20
    return held


@pytest.mark.long
def test_memory_follows_capacity(benchmark, report, tmp_path):
    # The first round may compile.
    held = benchmark.pedantic(
        in_a_new_process, [memory_over_time, tmp_path], warmup_rounds=1, rounds=1
    )
    what = "Memory after ten times the steps, over 2^62 keys"
    report(what, f"{held['many']:.0f} MiB, from {held['few']:.0f} MiB")


def test_recorder_overhead(benchmark, report, workload, tmp_path):
    _, steps = workload
    offsets = np.arange(len(steps[0]) + 1)
    with TraceRecorder(tmp_path, features=[f"C{n}" for n in range(26)]) as recorder:

        def paced(action):
            """With a training step's wait between calls, which is when the writing is done."""
            time.sleep(0.02)
            started = time.perf_counter()
            action()
            return 1e3 * (time.perf_counter() - started)

        ms = interleaved(
            benchmark,
            50,
            ours=lambda: paced(lambda: recorder.record(steps[0], offsets)),
            copy=lambda: paced(lambda: (steps[0].copy(), offsets.copy())),
        )
    ours, copy = (figure(each, "ms") for each in ms.values())
    report("Recording a batch of 106,496 lookups", f"{ours}, and {copy} to copy it")


@pytest.mark.quick
def test_statistics_on_a_small_step_that_only_hits(benchmark, report, tmp_path):
    keys, steps = np.arange(64), 500

    def microseconds(cache):
        def run():
            started = time.perf_counter()
            for step in cache.steps([keys] * steps):
                step.lookup()
            assert step.stats.unique_misses == 0
            return 1e6 * (time.perf_counter() - started) / steps

        run()
        return run

    with (
        EmbeddingCache(tmp_path / "on", dim=16, cache_rows=4096) as on,
        EmbeddingCache(tmp_path / "off", dim=16, cache_rows=4096, store_metrics=False) as off,
    ):
        us = interleaved(benchmark, 9, on=microseconds(on), off=microseconds(off))
    on, off = (figure(each, "us") for each in us.values())
    report("A step of 64 hits", f"{on}, and {off} without statistics")
