"""Every registered policy, against published vectors, libCacheSim and plain-Python models."""

import libcachesim
import numpy as np
import pytest

import sim
from ssdcache.planner.planner import Planner
from ssdcache.planner.policies import POLICIES, find_policy
from ssdcache.planner.policies.queue import Queue
from ssdcache.stats.metrics import COUNTERS
from tests.reference.cache import Reference
from tests.reference.policies import MODELS
from tests.support.exhaustive import all_in_ci
from tests.support.traces import EIGHT, drifting_steps, published_sequence, run_of, trace_of

PEERS = dict(
    zip(EIGHT, ["LRU", "FIFO", "Clock", "Sieve", "S3FIFO", "ARC", "LFU", "Belady"], strict=True)
)
COMPARED = [
    *("requested_indices", "unique_indices", "unique_misses", "missed_indices", "cold_misses"),
    *("conflict_unique_misses", "conflict_misses", "bypassed", "handed_over", "evictions"),
    *("pad_rows", "pinned_rows", "released_rows", "rows_read", "rows_written"),
    *("l2_hits", "l2_evictions", "l2_clean_evictions"),
    *("speculative_reads", "useful_prefetches", "wasted_prefetches"),
]
MODELLED = [name for name in POLICIES if name in MODELS and name != "static"]
MODELLED += ["dynamicemb:bucket=8", "dynamicemb:bucket=16:score=lookups"]
MODELLED += ["colossal:strategy=dataset:profile=20", "static:profile=20"]
# Each policy here costs a compilation of its own.
LIVE = all_in_ci(
    [name for name in MODELLED if name != "belady"],
    otherwise=["fbgemm", "lru", "arc"],
)


def assert_same(run, records, names=COMPARED):
    for name in names:
        assert run.steps[name].tolist() == [record[name] for record in records], name


def sizes(policy):
    return (32, 64, 128) if policy == "fbgemm" else (1, 2, 9, 25, 70, 400)


def test_the_published_vector():
    ids = published_sequence()
    result = sim.simulate(
        ids, batch_size=1, policy=EIGHT, cache=[100, 500], prefetch="none", warmup=0
    )
    misses = [run.totals.unique_misses for run in result.runs]
    assert misses[0::2] == [77086, 79275, 76184, 72460, 68901, 69517, 93000, 52445]
    assert misses[1::2] == [48934, 52574, 47958, 45840, 44415, 45980, 64752, 24777]


@pytest.mark.parametrize("seed", range(3))
def test_misses_equal_libcachesims(seed, tmp_path):
    random = np.random.default_rng(seed)
    ids = (
        (900 * random.random(8000) ** (2 + seed)).astype(int)
        + np.arange(8000) // (10 + 30 * seed)
        + 1
    )
    trace = sim.convert(ids, tmp_path / "peer.bin", to="oracle-general", batch_size=1)
    result = sim.simulate(trace, policy=EIGHT, cache=[20, 47, 300], prefetch="none", warmup=0)
    for run in result.runs:
        reader = libcachesim.TraceReader(
            str(tmp_path / "peer.bin"),
            libcachesim.TraceType.ORACLE_GENERAL_TRACE,
            libcachesim.ReaderInitParam(ignore_obj_size=True),
        )
        peer = getattr(libcachesim, PEERS[run.config.policy])(run.config.cache_rows, hashpower=12)
        assert run.totals.unique_misses == round(peer.process_trace(reader)[0] * len(ids)), (
            run.config
        )


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("policy", MODELLED)
def test_every_step_equals_the_reference(policy, depth):
    for seed, rows in enumerate(sizes(policy)):
        steps = drifting_steps(seed + depth, most=(3, 40)[seed % 2 or policy == "fbgemm"])
        options = {"admit_after": 1 + 2 * (seed == 2)}
        run = run_of(steps, policy=policy, cache=rows, prefetch=f"lookahead:{depth}", **options)
        reference = Reference(steps, policy, rows, **options)
        records = reference.run(depth)
        # Belady may drop either of two rows that are due in one step. That changes no count of
        # misses, unless it decides which of them later finds no room.
        if policy != "belady":
            assert_same(run, records)
        elif not run.totals.conflict_unique_misses:
            assert_same(run, records, ["unique_misses", "evictions", "rows_written"])
        assert run.totals.closing_flush_rows == reference.dirty_at_end()


@pytest.mark.parametrize("mode", ["train", "infer"])
@pytest.mark.parametrize("write_back", ["dirty", "all"])
@pytest.mark.parametrize("l2", [1, 12, 80])
def test_l2_equals_the_reference(l2, write_back, mode):
    steps = drifting_steps(l2)
    run = run_of(
        steps,
        policy="lru",
        cache=30,
        l2=l2,
        l2_write_back=write_back,
        mode=mode,
        prefetch="lookahead:1",
    )
    reference = Reference(
        steps, "lru", 30, l2=l2, write_all=write_back == "all", train=mode == "train"
    )
    assert_same(run, reference.run(1))
    assert run.totals.closing_flush_rows == reference.dirty_at_end()


class Neighbours:
    name = "neighbours"

    def __init__(self, depth):
        self.depth = depth

    def predict(self, keys):
        return [key + 1 for key in keys[:12]]


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("policy", [name for name in LIVE if "static" not in name])
def test_predicted_rows_equal_the_reference(policy, depth):
    steps = drifting_steps(5, most=25)
    for rows, l2 in ((32, 0), (64, 0 if policy == "fbgemm" else 20)):
        run = run_of(steps, policy=policy, cache=rows, l2=l2, prefetch=Neighbours(depth))
        reference = Reference(steps, policy, rows, l2=l2)
        assert_same(run, reference.run(depth, Neighbours(0).predict))
    assert run.totals.useful_prefetches and run.totals.wasted_prefetches


@pytest.mark.parametrize(
    "policy", [name.replace("static", "static:profile=9") for name in POLICIES]
)
def test_invariants_hold_at_every_size(policy):
    trace = trace_of(drifting_steps(9))
    for run in sim.simulate(
        trace, policy=policy, cache=range(1, 200, 6), prefetch="none,lookahead:2", warmup=0
    ).runs:
        steps = run.steps
        admitted = steps["unique_misses"] - steps["conflict_unique_misses"] - steps["bypassed"]
        assert (np.cumsum(admitted - steps["evictions"]) == steps["resident_rows"]).all()
        assert steps["resident_rows"].max() <= run.config.cache_rows
        assert run.totals.cold_misses == trace.distinct_rows
        assert run.totals.rows_written + run.totals.closing_flush_rows == run.totals.rows_read


def test_the_cycle_that_defeats_lru():
    steps = [[1], [2], [3], [1], [2], [3]]
    assert [run_of(steps, policy=p, cache=2).totals.unique_misses for p in ("lru", "belady")] == [
        6,
        4,
    ]


@pytest.mark.parametrize("policy", LIVE)
@pytest.mark.parametrize("limit", [2**31, 2**32])
def test_no_step_number_or_queue_position_wraps(policy, limit):
    trace = trace_of(drifting_steps(2))
    planner, records = Planner(find_policy(policy), 64, trace.keys), np.zeros(trace.steps, COUNTERS)
    planner.state.ledger.tally[["planned", "ended"]] = limit - 20
    for queue in (member for member in planner.state.policy if isinstance(member, Queue)):
        queue.ends[["head", "tail"]] = limit - 100
    for step in range(trace.steps):
        planner.plan(trace.rows[trace.span(step)], trace.counts[trace.span(step)], records[step])
        planner.end(trace.rows[trace.span(step)], records[step])
    expected = run_of(trace, policy=policy, cache=64).steps
    assert records["unique_misses"].tolist() == expected["unique_misses"].tolist()
