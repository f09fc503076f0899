"""`simulate` and `mrc` against libCacheSim, which gets the deduplicated stream: its best case."""

import statistics
import time
from functools import partial

import libcachesim
import numpy as np
import pytest

import sim
from bench.measuring import command, dlrm_ids, interleaved, step_keys, timed, timed_after
from sim.config.sweep import Sweep
from sim.counting.running import run_task
from sim.counting.task import task_of
from sim.model.job import recorded_job
from sim.model.summary import summarise
from sim.options import JobOptions, RowOptions, RunOptions
from sim.traces.miss_curve import miss_curves

PEERS = {
    "lru": "LRU",
    "fifo": "FIFO",
    "clock": "Clock",
    "sieve": "Sieve",
    "s3fifo": "S3FIFO",
    "arc": "ARC",
    "lfu": "LFU",
    "belady": "Belady",
}
SHARES = (2.5, 4, 6, 10, 15, 25, 40, 60)


def peer(path, policy, rows):
    """libCacheSim's miss ratio, from the file."""
    parameters = libcachesim.ReaderInitParam(ignore_obj_size=True)
    kind = libcachesim.TraceType.ORACLE_GENERAL_TRACE
    reader = libcachesim.TraceReader(str(path), kind, parameters)
    # A hash table that never has to grow, and is no larger than that takes.
    cache = getattr(libcachesim, PEERS[policy])(rows, hashpower=rows.bit_length() + 1)
    return cache.process_trace(reader)[0]


@pytest.mark.quick
def test_from_the_file_to_a_miss_count(benchmark, report, big_trace, big_stream):
    """The file has no steps, so it is cut into ones of the mean size."""
    rows = big_trace.distinct_rows // 10
    options = {"cache": rows, "prefetch": "none", "warmup": 0, "jobs": 1}
    step = {"batch_size": big_trace.unique_indices() // big_trace.steps}
    ours = {
        "the file to a miss count, lru": (6, big_stream, step | {"policy": "lru"}),
        "the file to a miss count, fbgemm": (5, big_stream, step),
        "counting a prepared trace, fbgemm": (12, big_trace, {}),
    }
    theirs = partial(peer, big_stream, "lru", rows)
    miss_ratio, contestants = theirs(), {"peer": timed_after(theirs, theirs)}
    for name, (_, source, more) in ours.items():
        run = partial(sim.simulate, source, **options, **more)
        misses = run().runs[0].totals.unique_misses
        assert misses / big_trace.unique_indices() == pytest.approx(miss_ratio, rel=0.1)
        contestants[name] = timed_after(run, run)
        if source is big_stream:
            contestants[f"{name}, after a pause"] = timed_after(partial(time.sleep, 3), run)
    seconds = interleaved(benchmark, 7, **contestants)
    peer_seconds = seconds.pop("peer")
    for name, ours_seconds in seconds.items():
        target = ours[name][0] if name in ours else None
        report(name, ours_seconds, peer_seconds, peer_seconds / ours_seconds, at_least=target)


@pytest.mark.quick
def test_one_lookup_a_step(benchmark, report, big_trace, tmp_path):
    """The only setting in which both count the same misses."""
    ids, path = big_trace.keys[big_trace.rows[:2_000_000]], tmp_path / "trace.oracleGeneral"
    rows = sim.convert(ids, path, to="oracle-general", batch_size=1).distinct_rows // 10
    options = {"batch_size": 1, "policy": "lru", "prefetch": "none", "warmup": 0, "jobs": 1}
    ours = partial(sim.simulate, path, cache=rows, **options)
    assert ours().runs[0].totals.unique_misses == round(peer(path, "lru", rows) * len(ids))
    seconds = interleaved(
        benchmark, 5, ours=timed(ours), peer=timed(lambda: peer(path, "lru", rows))
    )
    ratio = seconds["peer"] / seconds["ours"]
    report(
        "the file to a miss count, 2M steps of one lookup", *seconds.values(), ratio, at_least=0.3
    )


def test_counting_with_each_policy(benchmark, report, big_trace, big_stream):
    """Not like with like: our trace is already read and numbered, and the peer's is a file."""
    rows, contestants = big_trace.distinct_rows // 10, {}
    for policy in PEERS:
        ours = partial(sim.simulate, big_trace, policy=policy, cache=rows, prefetch="none", jobs=1)
        ours()
        contestants[policy] = timed(ours)
        contestants[f"{policy} peer"] = timed(partial(peer, big_stream, policy, rows))
    seconds = interleaved(benchmark, 3, **contestants)
    for policy in PEERS:
        ours, theirs = seconds[policy], seconds[f"{policy} peer"]
        report(f"counting a prepared trace, {policy}", ours, theirs, theirs / ours, at_least=5)


def test_whole_sweep(benchmark, report, big_parquet, big_trace, big_stream):
    sizes = [int(big_trace.distinct_rows * share / 100) for share in SHARES]
    arguments = [
        "--policy",
        ",".join(PEERS),
        "--cache",
        ",".join(map(str, sizes)),
        "--prefetch",
        "none",
    ]
    ours = timed(lambda: command("simulate", big_parquet, *arguments))
    ours()
    seconds = interleaved(
        benchmark,
        1,
        ours=lambda: statistics.median(ours() for _ in range(5)),
        peer=timed(lambda: [peer(big_stream, policy, rows) for policy in PEERS for rows in sizes]),
    )
    report(
        "whole command, 8 policies x 8 sizes",
        *seconds.values(),
        seconds["peer"] / seconds["ours"],
        at_least=30,
    )


def test_preparing(benchmark, report):
    ids, heights = dlrm_ids(100, 8192)
    steps, columns = step_keys(ids, heights, 8192), np.asfortranarray(ids)
    ours = timed(lambda: sim.read_trace(columns, batch_size=8192))
    ours()

    def peer():
        for keys in steps:
            np.unique(keys, return_inverse=True)

    seconds = interleaved(benchmark, 5, ours=ours, peer=timed(peer))
    report(
        "preparing, against np.unique",
        *seconds.values(),
        seconds["ours"] / seconds["peer"],
        at_most=1,
    )


def test_exact_curve(benchmark, report, big_trace, big_stream):
    ours = timed(lambda: miss_curves(big_trace, 1, by_table=False))
    ours()
    seconds = interleaved(
        benchmark,
        3,
        ours=ours,
        peer=timed(lambda: peer(big_stream, "lru", big_trace.distinct_rows // 10)),
    )
    report(
        "exact curve, against one LRU run",
        *seconds.values(),
        seconds["ours"] / seconds["peer"],
        at_most=0.2,
    )


def test_timeline(benchmark, report, big_trace):
    sweep = Sweep(big_trace, RowOptions(), RunOptions(policy="fifo", cache="10%"), JobOptions())
    [setup] = sweep.setups()
    task = task_of(setup, setup.caches[0])
    job = recorded_job(setup, [run_task(sweep.traces, task)])
    summarise(big_trace, setup, job)
    seconds = interleaved(
        benchmark,
        5,
        model=timed(lambda: summarise(big_trace, setup, job)),
        counting=timed(lambda: run_task(sweep.traces, task)),
    )
    report(
        "drive model, timeline and totals, against counting",
        *seconds.values(),
        seconds["model"] / seconds["counting"],
        at_most=0.1,
    )


def test_tuning(benchmark, report, big_trace):
    def simulations(**target):
        tuning = sim.tune(big_trace, step_time="60ms", **target)
        assert tuning.recommendation
        return tuning.simulations

    targets = {"hit_rate": 0.45, "efficiency": 0.7, "ssd_life": "60d"}
    contestants = {name: lambda n=name: simulations(**{n: targets[n]}) for name in targets}
    for name, count in interleaved(benchmark, 1, **contestants).items():
        report(
            f"tune, simulations for {name}={targets[name]}",
            count,
            None,
            count,
            at_most=12,
            unit="runs",
        )


@pytest.mark.quick
def test_help(benchmark, report):
    seconds = interleaved(benchmark, 9, help=timed(lambda: command("simulate", "--help")))["help"]
    report("--help", seconds, 0.3, seconds / 0.3, at_most=1)
