"""The live cache on MLPerf's 26 heights: 30 steps of 4,096 samples, dim 128, `lru` at 20%."""

import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import sim
from bench import baselines
from bench.measuring import anonymous_bytes, dlrm_ids, interleaved, step_keys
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


def test_against_the_obvious_and_the_limit(benchmark, report, workload):
    trace, steps = workload
    rows, settings = (
        trace.distinct_rows // 5,
        StoreSettings(direct_io=False, write_buffer_bytes=min(trace.distinct_rows * 16, 2**26)),
    )
    traffic = baselines.lru_traffic(steps, rows)
    totals = replay(trace, warmup=0).totals
    assert [totals.rows_read, totals.rows_written + totals.closing_flush_rows] == [
        sum(len(step[kind]) for step in traffic) for kind in (0, 1)
    ]
    in_a_folder(library, steps[:2], rows, settings)()
    seconds = interleaved(
        benchmark,
        5,
        ours=lambda: replay(trace).totals.elapsed_ms / 1e3,
        library=in_a_folder(library, steps, rows, settings),
        obvious=in_a_folder(baselines.obvious, steps, rows, settings),
        limit=in_a_folder(baselines.limit, traffic, settings),
    )
    ours, obvious, limit = seconds["ours"], seconds["obvious"], seconds["limit"]
    report("replay, against the obvious implementation", ours, obvious, obvious / ours, at_least=3)
    report("replay, against bare rocksdict", ours, limit, ours / limit, at_most=1.35)
    report(
        "EmbeddingCache with its log on, against bare rocksdict",
        seconds["library"],
        limit,
        seconds["library"] / limit,
    )
    sampling_s = totals.statistics_ms / 1e3
    report(
        "sampling statistics, against the run",
        sampling_s,
        totals.elapsed_ms / 1e3,
        totals.statistics_ms / totals.elapsed_ms,
        at_most=0.03,
    )


def test_lookahead_hides_the_stall(benchmark, report, workload):
    trace, _ = workload
    totals = replay(trace, prefetch="none").totals
    step_time = f"{2 * (totals.read_duration_ms + totals.write_duration_ms) / totals.steps:.1f}ms"

    def stall(prefetch):
        return lambda: replay(trace, prefetch=prefetch, step_time=step_time).totals.stall_ms / 1e3

    seconds = interleaved(benchmark, 3, ahead=stall("lookahead:1"), none=stall("none"))
    report(
        f"stall hidden by lookahead:1 at {step_time}",
        *seconds.values(),
        1 - seconds["ahead"] / seconds["none"],
        at_least=0.9,
    )


def memory_over_time(folder):
    """MiB after 200 steps over a million keys, and after 2,000 more over 2^62."""
    random, held = np.random.default_rng(0), {}
    with EmbeddingCache(folder, dim=128, cache_rows=100_000, policy="arc") as cache:
        for name, steps, keys in (("few", 200, 10**6), ("many", 2000, 2**62)):
            for step in cache.steps(random.integers(0, keys, 4096) for _ in range(steps)):
                step.lookup()
            held[name] = anonymous_bytes() / 2**20
    return held


def test_memory_follows_capacity(benchmark, report, tmp_path):
    def in_a_new_process():
        """This one has freed memory that would hide a leak."""
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(memory_over_time, [tmp_path])

    # The first round may compile.
    held = benchmark.pedantic(in_a_new_process, warmup_rounds=1, rounds=1)
    report(
        "process memory after 10x the steps, over 2^62 keys",
        held["many"],
        held["few"],
        held["many"] / held["few"],
        at_most=1.1,
        unit="MiB",
    )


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
    report(
        "recording 106,496 lookups, against copying them",
        *ms.values(),
        ms["ours"] / ms["copy"],
        unit="ms",
    )


@pytest.mark.quick
def test_statistics_on_a_small_step_that_only_hits(benchmark, report, tmp_path):
    keys, steps = np.arange(64), 2000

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
    what = "a step of 64 hits, with statistics against without"
    report(what, *us.values(), us["on"] / us["off"], at_most=1.3, unit="us")
