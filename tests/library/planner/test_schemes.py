"""The published schemes and the view of coming steps, against their vectors and plain models."""

import numpy as np
import pytest

import sim
from ssdcache import InputError
from ssdcache.planner.policies import POLICIES
from tests.library.planner.test_policies import assert_same
from tests.reference.cache import Reference
from tests.reference.policies import Dynamicemb, bagpipe_fetches
from tests.support.exhaustive import all_in_ci
from tests.support.traces import drifting_steps, published_sequence, run_of, trace_of

FIVE = [[1, 2], [1, 3], [2, 4], [1, 4], [3, 4]]
# Each policy that is not scored costs a compilation of its own.
VIEWED = all_in_ci(
    [name for name in POLICIES if name not in ("static", "belady")],
    otherwise=["fbgemm", "lru", "arc", "dynamicemb", "lrfu"],
)


def reads(run):
    return run.steps["rows_read"].tolist()


def test_tinylfu_meets_its_vector():
    runs = sim.simulate(
        published_sequence(),
        batch_size=1,
        policy="tinylfu",
        cache=[100, 500],
        prefetch="none",
        warmup=0,
    ).runs
    assert [run.totals.unique_misses for run in runs] == [67_722, 42_498]


@pytest.mark.parametrize("cache", [1, 300, 10**5])
def test_bagpipe_meets_its_vectors_whatever_the_size(cache):
    assert reads(run_of(FIVE, prefetch="bagpipe:2", cache=cache)) == [2, 1, 2, 1, 1]
    assert reads(run_of(FIVE, prefetch="bagpipe:3", cache=cache)) == [2, 1, 1, 0, 1]
    runs = sim.simulate(
        published_sequence(),
        batch_size=100,
        prefetch="bagpipe:2,bagpipe:10,bagpipe",
        cache=cache,
        warmup=0,
    ).runs
    assert [run.totals.rows_read for run in runs] == [74_776, 45_238, 2_736]


@pytest.mark.parametrize("window", [1, 4, 11])
def test_bagpipe_equals_the_reference_and_holds_just_its_window(window):
    steps = drifting_steps(window)
    run = run_of(steps, prefetch=f"bagpipe:{window}", cache=60)
    assert reads(run) == list(map(len, bagpipe_fetches(steps, window)))
    held = [len(set().union(*steps[max(t + 1 - window, 0) : t + 1])) for t in range(len(steps))]
    assert (run.steps["resident_rows"] + run.steps["pad_rows"]).tolist() == held
    assert run.totals.rows_written == run.totals.rows_read


def test_bagpipe_says_what_it_leaves_unused():
    said = " ".join(run_of(FIVE, prefetch="bagpipe:2", policy="arc", cache=100).warnings)
    assert "holds at most 4 of L1's 100 rows" in said and "no use for --policy" in said


def test_scratchpipe_spares_two_coming_steps():
    steps = [[key] for key in (1, 2, 3, 4, 5, 6, 1)]
    assert sum(reads(run_of(steps, prefetch="scratchpipe", cache=5))) == 6
    assert sum(reads(run_of(steps, policy="lru", prefetch="lookahead:3", cache=5))) == 7
    steps = drifting_steps(3, most=12)
    expected = Reference(steps, "lru", 50, window=3).run(3)
    assert_same(run_of(steps, prefetch="scratchpipe", cache=50), expected)


def test_colossal_meets_its_authors_test():
    profile = [[0, 0, 0, 0, 1, 1, 2, 3, 3, 3, 4]]
    steps = [[2], [1, 2], [0, 2], *[[0, 1, 2]] * 4, *[[0, 2]] * 4, *[[0]] * 4, *[[0, 1, 2]] * 2]
    run = run_of(
        [*profile, *steps, [3], [2], [4], [2], [0]], policy="colossal", cache=3, warm_start=1
    )
    hits = run.steps["unique_indices"] - run.steps["unique_misses"]
    assert hits[-6:].tolist() == [3, 0, 1, 0, 1, 1]


def test_static_keeps_the_hottest_rows_and_says_that_it_knew_them():
    run = run_of([[1, 8], [1, 9], [2, 8], [1, 8]], policy="static", cache=2)
    assert (run.totals.unique_misses, run.totals.bypassed, run.totals.evictions) == (2, 2, 0)
    assert run.config.knows_future and run.config.steps_ahead is None
    assert any("knows the future" in warning for warning in run.warnings)


@pytest.mark.parametrize("skipped", [0, 15])
@pytest.mark.parametrize("policy", ["static", "colossal", "colossal:strategy=dataset"])
def test_a_profile_equals_the_reference(policy, skipped):
    steps, own = drifting_steps(4), policy if skipped else f"{policy}:profile=all"
    run = run_of(steps, policy=own, cache=50, prefetch="lookahead:1", warm_start=skipped)
    reference = Reference(steps[skipped:], policy, 50)
    reference.warm(steps[:skipped] or steps, 1 if policy == "static" else 0.7)
    assert_same(run, reference.run(1), ["unique_misses", "bypassed", "evictions", "rows_written"])
    assert run.config.knows_future == (not skipped)


def test_a_static_set_that_counts_its_first_steps_ends_with_their_hottest_rows():
    steps = [[1, 1, 1, 2], [3, 3, 4], *[[4, 2, 3, 1, 5]] * 3]
    run = run_of(steps, policy="static:profile=2", cache=2)
    assert reads(run)[-1] == 3 and not run.config.knows_future


def test_dynamicemb_meets_its_buckets():
    model = Dynamicemb(3072, [], 1)
    assert [model.bucket_of(key) for key in range(1, 7)] == [1, 0, 0, 2, 1, 2]
    # A step of one bucket's keys overflows it, though the cache has room.
    keys = [key for key in range(4000) if model.bucket_of(key) == 1][:1100]
    assert run_of([keys], policy="dynamicemb", cache=3072).totals.conflict_unique_misses == 76


@pytest.mark.parametrize(("window", "depth"), [(1, 1), (2, 1), (5, 0), (5, 3), (1000, 1)])
@pytest.mark.parametrize("policy", [name for name in VIEWED if name not in ("arc", "s3fifo")])
def test_a_view_equals_the_reference(policy, window, depth):
    steps, policy = drifting_steps(window, most=20), policy.replace("emb", "emb:bucket=16")
    run = run_of(steps, policy=policy, cache=64, prefetch=f"window:{window}:lookahead={depth}")
    assert_same(run, Reference(steps, policy, 64, window=window).run(depth))


@pytest.mark.parametrize("policy", [name for name in VIEWED if name != "fbgemm"])
def test_a_view_saves_reads_and_one_of_the_whole_trace_is_belady(policy):
    trace = trace_of(drifting_steps(1, steps=300))
    for rows in (70, 90, 120):
        blind, short, whole = (
            run_of(trace, policy=policy, cache=rows, prefetch=f"window:{window}").totals.rows_read
            for window in (1, 8, 300)
        )
        belady = run_of(trace, cache=rows, prefetch="lookahead:1", policy="belady")
        assert blind > short >= whole == belady.totals.rows_read > trace.distinct_rows


def test_a_sweep_with_a_window_keeps_its_baseline():
    listed = "lookahead:1,window:16,bagpipe:4"
    runs = sim.simulate(trace_of(drifting_steps(1)), cache=64, prefetch=listed).runs
    assert [(r.config.policy, r.config.steps_ahead, r.config.software) for r in runs] == [
        ("fbgemm", 1, ["FBGEMM/TorchRec", "ssdcache"]),
        ("lru", 16, ["ssdcache"]),
        ("ttl", 3, ["BagPipe", "ssdcache"]),
    ]


def test_memory_counts_a_schemes_bookkeeping():
    steps = np.arange(1000).reshape(50, 20)

    def extra(**options):
        return run_of(steps, cache=64, **options).memory["hbm"].get("bookkeeping_bytes", 0)

    assert extra(policy="lru") == 0
    assert extra(policy="arc") == 12 * 64
    assert extra(policy="static:profile=5") == 12 * (1000 - 64)
    assert extra(policy="lru", prefetch="window:9") == 12 * 8 * 20
    assert extra(policy="lru", prefetch="window:9000") == 12 * 50 * 20


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"policy": "lru:size=3"}, "does not take 'size'; it takes no parameters"),
        ({"policy": "dynamicemb:bucket=0"}, "bucket must be at least 1"),
        ({"policy": "dynamicemb:bucket=8:bucket=9"}, "twice"),
        ({"policy": "dynamicemb:score=age"}, "choose from time, lookups"),
        ({"policy": "colossal:profile=5"}, "strategy=dataset"),
        ({"policy": "ttl"}, "only with the prefetcher bagpipe"),
        ({"policy": "static", "prefetch": "window:4"}, "no use for window:4"),
        ({"policy": "absent.py"}, "cannot read"),
        ({"prefetch": "window"}, "give one of"),
        ({"prefetch": "window:4:depth=2"}, "it takes lookahead="),
        ({"prefetch": "bagpipe:0"}, "at least 1"),
    ],
)
def test_a_bad_spelling_is_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        run_of(FIVE, cache=32, **options)
