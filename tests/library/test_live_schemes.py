"""What was benchmarked runs live: the same strings, the same counters, and the same rows."""

import re
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import sim
from ssdcache import EmbeddingCache, Error, InputError
from ssdcache.stats.metrics import COUNTERS
from tests.support.exhaustive import all_in_ci
from tests.support.traces import drifting_steps, run_of, trace_of

STEPS = drifting_steps(4, steps=150, keys=600)
LIVE_COUNTERS = sorted(set(COUNTERS.names) - {"cold_misses", "unwritten_reads"})
# Each policy costs two compilations, and as many again with a view.
VIEWED = all_in_ci(["lrfu", "lru"], otherwise=["lrfu"])
SCHEMES = [
    {"policy": "lrfu", "prefetch": "window:64"},
    {"prefetch": "window:9:lookahead=3"},
    {"prefetch": "scratchpipe"},
    {"prefetch": "bagpipe:5"},
    {"prefetch": "history:20"},
    {"policy": "dynamicemb:bucket=16:score=lookups", "prefetch": "window:6"},
    {"policy": "colossal", "prefetch": "none"},
    {"policy": "static:profile=30"},
]
SCHEMES += all_in_ci(
    [{"policy": name, "prefetch": "window:7"} for name in ("fbgemm", "tinylfu", "arc", "s3fifo")],
    otherwise=[],
)
MANUAL = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
# It counts rows after they have left, and says nothing of that.
COUNTING_POLICY, PREFETCHER = re.findall(r"^```py\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)


@pytest.fixture
def opened(tmp_path):
    folders = count()

    def open_cache(**options):
        folder = tmp_path / f"rows-{next(folders)}"
        options = {"cache_rows": 64, "init_range": (0, 0), "store_metrics": False} | options
        return EmbeddingCache(folder, dim=1, **options)

    return open_cache


class Tally:
    """Each step adds 1 to a row for each lookup, and checks the rows against that."""

    def __init__(self):
        self.uses = np.zeros(1000)

    def train(self, step, keys):
        rows = step.lookup()
        assert rows[:, 0].tolist() == self.uses[keys].tolist()
        step.update(-np.ones_like(rows), lr=1)
        np.add.at(self.uses, keys, 1)
        return step


def assert_counts_as_simulated(cache, source, steps=STEPS, **scheme):
    tally = Tally()
    with cache:
        taken = [tally.train(*pair) for pair in zip(cache.steps(source), steps, strict=True)]
    predicted = run_of(steps, cache=64, **{"prefetch": "lookahead:1"} | scheme)
    for name in LIVE_COUNTERS:
        assert [step.stats[name] for step in taken] == predicted.steps[name].tolist(), name
    return predicted


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: "+".join(scheme.values()))
def test_a_scheme_counts_as_it_is_simulated(opened, scheme):
    assert_counts_as_simulated(opened(**scheme), iter(STEPS), **scheme)


def test_the_default_views_only_a_source_that_cannot_tell(opened):
    assert_counts_as_simulated(opened(), STEPS, policy="lrfu", prefetch="window:16")
    assert_counts_as_simulated(opened(), iter(STEPS), policy="lrfu")
    with opened() as cache:
        source = iter(STEPS)
        for _ in cache.steps(source):
            break
        assert next(source) is STEPS[2]


@pytest.mark.parametrize("prefetch", ["window:8", "bagpipe:8"])
def test_an_error_of_the_source_comes_after_its_last_batch(opened, prefetch):
    def source():
        yield from STEPS[:20]
        raise OSError("the next file is missing")

    done = 0
    with opened(prefetch=prefetch) as cache, pytest.raises(OSError, match="is missing"):
        for _ in cache.steps(source()):
            done += 1
    assert done == 20


@pytest.mark.parametrize("policy", VIEWED)
def test_loops_that_share_the_view_change_no_row(opened, policy, tmp_path):
    tally, other = Tally(), drifting_steps(7, steps=30, keys=600)
    with opened(policy=policy, prefetch="window:12") as cache:
        alternating = zip(other, cache.steps(other), strict=True)
        for at, (keys, step) in enumerate(zip(STEPS, cache.steps(STEPS), strict=True)):
            tally.train(step, keys)
            if at % 25 == 5:  # a pass that is left early
                for own, inner in zip(other[:4], cache.steps(other), strict=False):
                    tally.train(inner, own)
            if 60 < at < 80:
                tally.train(*next(alternating)[::-1])
            if at % 40 == 0:
                assert cache.lookup(other[0]).values[:, 0].tolist() == tally.uses[other[0]].tolist()
            if at == 100:
                cache.release_steps()
                cache.checkpoint(tmp_path / "saved")
                cache.restore(tmp_path / "saved")
        assert cache.export_rows(np.arange(1000))[:, 0].tolist() == tally.uses.tolist()


@pytest.mark.parametrize("policy", VIEWED)
def test_rows_spared_for_a_loop_that_was_left_can_go(opened, policy):
    cycle = np.arange(200).reshape(50, 4).tolist() * 3
    with opened(policy=policy, prefetch="window:100") as cache:
        for _ in zip(range(40), cache.steps(cycle), strict=False):
            pass
        for step in cache.steps(np.arange(1000, 1060).reshape(15, 4).tolist() * 30, 0):
            misses = step.stats.unique_misses
            assert step.number < 300 or not misses


@pytest.mark.parametrize("policy", ["belady", "static", "colossal:profile=all"])
def test_a_scheme_that_knows_the_future_is_refused(opened, policy):
    with pytest.raises(InputError, match="needs a whole trace"):
        opened(policy=policy)


def test_bagpipe_warns_of_a_policy(opened):
    with pytest.warns(UserWarning, match="no use for arc"):
        opened(policy="arc", prefetch="bagpipe:3").close()


@pytest.mark.exhaustive
def test_a_policy_in_a_users_file_runs_everywhere(opened, tmp_path, cli):
    (file := tmp_path / "Most_Used.py").write_text(COUNTING_POLICY)
    scheme = {"policy": f"{file}:most=5", "prefetch": "window:3"}
    predicted = assert_counts_as_simulated(opened(**scheme), STEPS, **scheme)
    assert run_of(STEPS, cache=64, policy=file, prefetch="window:3").totals.rows_read != (
        predicted.totals.rows_read
    )
    sim.convert(trace_of(STEPS), tmp_path / "t.npz")
    flags = "--policy", scheme["policy"], "--prefetch", "window:3", "--cache", 64, "--warmup", 0
    real = "--dim", 4, "--step-time", 0, "--page-cache", "--verify", "--store-dir", tmp_path
    shown = cli.json("replay", tmp_path / "t.npz", *flags, *real)
    assert shown["runs"][0]["totals"]["rows_read"] == predicted.totals.rows_read


@pytest.mark.exhaustive
def test_a_faulty_policy_spoils_no_row(opened, tmp_path):
    (file := tmp_path / "faulty.py").write_text(
        COUNTING_POLICY.replace("not ledger.pinned(row)", "True")
    )
    tally, cache = Tally(), opened(policy=file)
    with pytest.raises(Error, match="victim that is pinned"), cache:
        for keys, step in zip(STEPS, cache.steps(STEPS), strict=True):
            tally.train(step, keys)
    with EmbeddingCache(tmp_path / "rows-0", cache_rows=1) as saved:
        assert saved.export_rows(np.arange(1000))[:, 0].tolist() == tally.uses.tolist()
    file.write_text(COUNTING_POLICY.replace("ledger.pinned", "ledger.pined"))
    with pytest.raises(InputError, match=r"cannot compile.*Unknown attribute 'pined'.*line \d+"):
        run_of(STEPS, cache=64, policy=file)


@pytest.mark.parametrize("policy", VIEWED)
def test_a_prefetcher_in_a_users_file_sees_hits_and_guides_eviction(opened, tmp_path, policy):
    (file := tmp_path / "stubborn.py").write_text(PREFETCHER)
    steps = np.arange(100).reshape(25, 4).tolist() * 8
    scheme = {"policy": policy, "prefetch": f"{file}:rows=40"}
    guided = assert_counts_as_simulated(opened(**scheme), steps, steps, **scheme)
    unguided = run_of(steps, cache=64, policy=policy, prefetch="lookahead:1")
    assert unguided.totals.rows_read - guided.totals.rows_read >= 6 * 40


def test_a_prefetcher_object_fetches_in_the_library_too(opened):
    class NextKeys:
        name, depth = "next-keys", 0

        def predict(self, keys):
            return (keys + 10) % 500

    steps = np.arange(500).reshape(50, 10).tolist()
    scheme = {"policy": "lru", "prefetch": NextKeys()}
    assert (
        assert_counts_as_simulated(opened(**scheme), steps, steps, **scheme).totals.hit_rate > 0.97
    )


class Astray:
    """Most of what it predicts is in no step."""

    name, depth = "astray", 1

    def predict(self, keys):
        return np.concatenate([keys + 1, keys * 7 + 1000])[::3]


@pytest.mark.parametrize("policy", all_in_ci(["lru", "fbgemm", "arc"], otherwise=["lru"]))
@pytest.mark.parametrize("steps", [STEPS, drifting_steps(1, keys=9)], ids=["many", "all fit"])
def test_a_prediction_that_no_step_uses_costs_what_it_does_live(opened, policy, steps):
    scheme = {"policy": policy, "prefetch": Astray()}
    predicted = assert_counts_as_simulated(opened(**scheme), steps, steps, **scheme)
    assert predicted.totals.speculative_reads > 10 + predicted.totals.useful_prefetches


def grow(batches, at):
    if len(batches) < 40:
        batches.append([at, at + 500])


def rewrite(batches, at):
    if 20 < at < len(batches) - 2:
        batches[at + 2][0] = 3


@pytest.mark.parametrize(
    ("change", "batches"),
    [
        (grow, [[1, 2], [3, 4], [5, 6]]),
        (rewrite, np.arange(500).reshape(50, 10)),
        (lambda batches, at: batches.__delitem__(slice(12, None)) if at == 9 else None, STEPS),
    ],
)
def test_a_view_sees_batches_that_the_loop_changes_as_they_then_are(opened, change, batches):
    batches, tally, done = batches.copy(), Tally(), 0
    with opened() as cache:
        for step in cache.steps(batches):
            tally.train(step, batches[done])
            change(batches, done)
            done += 1
    assert done == len(batches)


@pytest.mark.exhaustive
def test_a_file_that_is_edited_leaves_a_running_cache_alone(opened, tmp_path):
    (policy := tmp_path / "policy.py").write_text(COUNTING_POLICY)
    (prefetch := tmp_path / "prefetch.py").write_text(PREFETCHER)
    with opened(policy=policy, prefetch=prefetch) as cache:
        policy.write_text("half an edit")
        prefetch.unlink()
        cache.checkpoint(tmp_path / "saved")
        cache.restore(tmp_path / "saved")
        tally = Tally()
        for keys, step in zip(STEPS, cache.steps(STEPS), strict=True):
            tally.train(step, keys)
