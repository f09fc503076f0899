"""The simulator against libCacheSim, which gets the deduplicated stream: its best case."""

import multiprocessing
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import product

import numpy as np
import pytest

import sim
from bench.cachesim_peer import POLICIES, miss_ratio
from bench.measuring import (
    CRITEO_LOOKUPS,
    command,
    dlrm_ids,
    figure,
    interleaved,
    on_one_core,
    step_keys,
    timed,
    timed_after,
)

SHARES = (2.5, 4, 6, 10, 15, 25, 40, 60)


@pytest.fixture
def lru_peer(big_trace, big_stream):
    return partial(miss_ratio, big_stream, "lru", big_trace.distinct_rows // 10)


@pytest.mark.quick
def test_from_the_file_to_a_miss_count(benchmark, report, compare, big_trace, big_stream, lru_peer):
    """The file has no steps, so it is cut into ones of the mean size."""
    options = {"cache": big_trace.distinct_rows // 10, "prefetch": "none", "warmup": 0}
    step = {"batch_size": big_trace.unique_indices() // big_trace.steps}
    default, prepared = "From that file to a miss count, `fbgemm`", "A prepared trace, `fbgemm`"
    ours = {
        default: partial(sim.simulate, big_stream, **options, **step),
        "From that file to a miss count, `lru`": partial(
            sim.simulate, big_stream, **options, **step, policy="lru"
        ),
        prepared: partial(sim.simulate, big_trace, **options, jobs=1),
    }
    expected = lru_peer() * big_trace.unique_indices()
    for run in ours.values():
        assert run().runs[0].totals.unique_misses == pytest.approx(expected, rel=0.1)
    contestants = {name: timed_after(run, run) for name, run in ours.items()}
    contestants[f"{default}, on one core"] = on_one_core(contestants[default])
    contestants[f"{default}, after a pause"] = timed_after(partial(time.sleep, 3), ours[default])
    seconds = interleaved(benchmark, 5, peer=timed_after(lru_peer, lru_peer), **contestants)
    for name in contestants:
        compare(name, seconds[name], seconds["peer"])
    rate = big_trace.unique_indices() / seconds[prepared]
    minutes = CRITEO_LOOKUPS / 4 / rate / 60
    report("Each setup, on one core", f"{rate / 1e6:.0f}M entries a second", f"{minutes:.0f} min")


@pytest.mark.quick
def test_one_lookup_a_step(benchmark, compare, big_trace, tmp_path):
    """The only setting in which both count the same misses."""
    ids, path = big_trace.keys[big_trace.rows[:2_000_000]], tmp_path / "trace.oracleGeneral"
    rows = sim.convert(ids, path, to="oracle-general", batch_size=1).distinct_rows // 10
    options = {"batch_size": 1, "policy": "lru", "prefetch": "none", "warmup": 0, "jobs": 1}
    ours = partial(sim.simulate, path, cache=rows, **options)
    peer = partial(miss_ratio, path, "lru", rows)
    assert ours().runs[0].totals.unique_misses == round(peer() * len(ids))
    seconds = interleaved(benchmark, 5, ours=timed(ours), peer=timed(peer))
    compare("From a file of 2M steps of one lookup, `lru`", *seconds.values())


@pytest.mark.parametrize("policy", POLICIES)
def test_counting_with_each_policy(benchmark, compare, big_trace, big_stream, policy):
    """Not like with like: our trace is already read and numbered, and the peer's is a file."""
    rows = big_trace.distinct_rows // 10
    ours = partial(sim.simulate, big_trace, policy=policy, cache=rows, prefetch="none", jobs=1)
    ours()
    peer = partial(miss_ratio, big_stream, policy, rows)
    seconds = interleaved(benchmark, 3, ours=timed(ours), peer=timed(peer))
    compare(f"A prepared trace, `{policy}`", *seconds.values())


def test_whole_sweep(benchmark, compare, big_parquet, big_trace, big_stream):
    """Both use every core."""
    sizes = [int(big_trace.distinct_rows * share / 100) for share in SHARES]
    flags = "--policy", ",".join(POLICIES), "--cache", ",".join(map(str, sizes))
    ours = timed(lambda: command("simulate", big_parquet, *flags, "--prefetch", "none"))
    ours()
    runs = list(product([big_stream], POLICIES, sizes))
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        seconds = interleaved(
            benchmark,
            1,
            ours=lambda: statistics.median(ours() for _ in range(3)),
            peer=timed(lambda: pool.starmap(miss_ratio, runs, chunksize=1)),
        )
    compare("The whole command, for 8 policies at 8 sizes", *seconds.values())


def test_ranking_all_schemes(benchmark, report, big_parquet):
    """The first of each compiles its kernels."""

    def cpu_seconds(name):
        before = os.times()
        command(name, big_parquet)
        return sum(os.times()[2:4]) - sum(before[2:4])  # of child processes

    contestants = {}
    for name in ("compare", "simulate"):
        command(name, big_parquet)
        contestants[f"{name} in CPU time"] = partial(cpu_seconds, name)
        contestants[f"{name} by the clock"] = timed(partial(command, name, big_parquet))
    seconds = interleaved(benchmark, 3, **contestants)
    for how in ("in CPU time", "by the clock"):
        many, one = seconds[f"compare {how}"], seconds[f"simulate {how}"]
        report(
            f"Ranking all schemes, {how}", figure(many, "s"), figure(one, "s"), figure(many / one)
        )
    assert seconds["compare in CPU time"] <= 15 * seconds["simulate in CPU time"]


def test_preparing(benchmark, compare):
    ids, heights = dlrm_ids(100, 8192)
    steps, columns = step_keys(ids, heights, 8192), np.asfortranarray(ids)
    ours = timed(lambda: sim.read_trace(columns, batch_size=8192))
    ours()

    def peer():
        for keys in steps:
            np.unique(keys, return_inverse=True)

    seconds = interleaved(benchmark, 5, ours=ours, peer=timed(peer))
    compare("Preparing the trace from memory", *seconds.values())


def test_curves_and_tuning(benchmark, compare, big_trace, lru_peer):
    """libCacheSim would need many runs for each of these, so one run is only a yardstick."""

    def tune(**target):
        assert sim.tune(big_trace, step_time="60ms", **target).recommendation

    ours = {
        "`mrc`: the exact curve, and each table's": timed(lambda: sim.mrc(big_trace)),
        "`tune` for a hit rate": timed(partial(tune, hit_rate=0.45)),
        "`tune` for an efficiency": timed(partial(tune, efficiency=0.7)),
        "`tune` for a drive's life": timed(partial(tune, ssd_life="60d")),
    }
    for run in ours.values():
        run()
    seconds = interleaved(benchmark, 3, peer=timed(lru_peer), **ours)
    for name in ours:
        compare(name, seconds[name], seconds["peer"])


@pytest.mark.quick
def test_help(benchmark, report):
    seconds = interleaved(benchmark, 9, help=timed(lambda: command("simulate", "--help")))
    report("`--help`", figure(seconds["help"], "s"))


@pytest.mark.long
@pytest.mark.parametrize("name", ["demo", "simulate"])
def test_a_first_run(benchmark, report, tmp_path, name):
    """Nothing is compiled, but Python's own bytecode is, as it is after an install."""
    sim.generate(tmp_path / "trace.parquet")
    arguments = [name] if name == "demo" else [name, tmp_path / "trace.parquet"]

    def run():
        with tempfile.TemporaryDirectory() as kernels:
            command(*arguments, env=os.environ | {"NUMBA_CACHE_DIR": kernels})

    run()
    seconds = interleaved(benchmark, 3, first=timed(run))
    report(f"The first `{name}`, with nothing compiled", figure(seconds["first"], "s"))
