"""`simulate` and `mrc` against libCacheSim, which gets the deduplicated stream: its best case."""

import statistics

import libcachesim
import numpy as np
import pytest

import sim
from bench.measuring import command, dlrm_ids, interleaved, step_keys, timed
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


@pytest.fixture(scope="module")
def peer(big_trace, tmp_path_factory):
    path = tmp_path_factory.mktemp("peer") / "trace.oracleGeneral"
    sim.convert(big_trace, path, to="oracle-general")

    def run(policy, rows):
        parameters = libcachesim.ReaderInitParam(ignore_obj_size=True)
        kind = libcachesim.TraceType.ORACLE_GENERAL_TRACE
        reader = libcachesim.TraceReader(str(path), kind, parameters)
        # A hash table that never has to grow, and is no larger than that takes.
        cache = getattr(libcachesim, PEERS[policy])(rows, hashpower=rows.bit_length() + 1)
        assert 0 < cache.process_trace(reader)[0] <= 1

    return run


def test_each_policy(benchmark, report, big_trace, peer):
    rows = big_trace.distinct_rows // 10

    def ours(policy, prefetch):
        return timed(
            lambda: sim.simulate(big_trace, policy=policy, cache=rows, prefetch=prefetch, jobs=1)
        )

    contestants = {}
    for policy in [*PEERS, "fbgemm"]:
        ours(policy, "none")()
        contestants |= {
            policy: ours(policy, "none"),
            f"{policy} ahead": ours(policy, "lookahead:1"),
        }
        if policy in PEERS:
            contestants[f"{policy} peer"] = timed(lambda policy=policy: peer(policy, rows))
    seconds = interleaved(benchmark, 3, **contestants)
    ratios = {}
    for policy in [*PEERS, "fbgemm"]:
        theirs = seconds.get(f"{policy} peer", seconds["lru peer"])
        ratios[policy] = theirs / seconds[policy]
        what = f"simulate {policy} (with lookahead:1, {seconds[f'{policy} ahead']:.3f} s)"
        report(what, seconds[policy], theirs, ratios[policy], at_least=5 if policy in PEERS else 6)
    mean = statistics.geometric_mean(ratios[policy] for policy in PEERS)
    report("geometric mean of the eight that libCacheSim has", None, None, mean, at_least=15)


def test_whole_sweep(benchmark, report, big_parquet, big_trace, peer):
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
        ours=lambda: statistics.median(ours() for _ in range(3)),
        peer=timed(lambda: [peer(policy, rows) for policy in PEERS for rows in sizes]),
    )
    report(
        "whole command, 8 policies x 8 sizes",
        *seconds.values(),
        seconds["peer"] / seconds["ours"],
        at_least=20,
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


def test_exact_curve(benchmark, report, big_trace, peer):
    ours = timed(lambda: miss_curves(big_trace, 1, by_table=False))
    ours()
    seconds = interleaved(
        benchmark, 3, ours=ours, peer=timed(lambda: peer("lru", big_trace.distinct_rows // 10))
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
        tuning = sim.tune(big_trace, step_time="60ms", queue_depth=32, **target)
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


def test_help(benchmark, report):
    seconds = interleaved(benchmark, 9, help=timed(lambda: command("simulate", "--help")))["help"]
    report("--help", seconds, 0.3, seconds / 0.3, at_most=1)
