"""Summaries, sweeps, warm starts and prefetchers, through the Python interface."""

import tracemalloc

import numpy as np
import psutil
import pytest

import sim
from ssdcache import Error, InputError
from ssdcache.planner.policies import POLICIES
from tests.support.exhaustive import all_in_ci
from tests.support.traces import drifting_steps, plain_totals, run_of, trace_of, zipf_ids


@pytest.fixture(scope="module")
def trace():
    return sim.read_trace(zipf_ids(0, 6400, [5000, 300, 3]), batch_size=64)


def warned(run, words):
    return any(words in warning for warning in run.warnings)


def test_the_warm_up_is_dropped_once_and_everywhere(trace):
    whole, trimmed = run_of(trace, cache=320), run_of(trace, cache=320, warmup=7, details=True)
    assert trimmed.steps.tolist() == whole.steps[7:].tolist()
    totals, misses = trimmed.totals, trimmed.steps["unique_misses"]
    assert totals.unique_misses == misses.sum() == sum(t.unique_misses for t in trimmed.tables)
    assert totals.rows_written == sum(table.rows_written for table in trimmed.tables)
    assert (
        totals.hit_rate == 1 - totals.unique_misses / totals.unique_indices < totals.lookup_hit_rate
    )
    summary = trimmed.per_step["unique_misses"]
    assert (summary["count"], summary["median"], summary["p90"]) == (
        93,
        np.median(misses),
        np.percentile(misses, 90),
    )


def test_a_run_too_short_to_trim_is_left_whole():
    run = run_of([[7, 7, 7, 9]], warmup=1)
    assert [run.totals[name] for name in ("requested_indices", "unique_indices", "rows_read")] == [
        4,
        2,
        2,
    ]
    assert warned(run, "left whole")


def test_no_lookups_give_no_hit_rate():
    assert run_of([[1], [], []], warmup=1).totals.hit_rate is None


def test_misleading_results_are_called_out(trace):
    assert warned(run_of(trace, cache="200%"), "never filled")
    assert warned(run_of(trace, cache="100%"), "Cold misses dominate")
    assert warned(run_of(trace, cache=32, prefetch="lookahead:2"), f"({trace.most_pinned(2)} rows)")
    assert not run_of(trace, cache=200, policy="lru").warnings


def test_sizes_in_every_form(trace):
    def rows(**options):
        return run_of(trace, **{"policy": "lru"} | options).config.cache_rows

    assert [rows(cache=size) for size in (100, "1MiB", "1 MB", "10%")] == [
        100,
        2048,
        1953,
        trace.distinct_rows // 10,
    ]
    assert [rows(cache=size, policy="fbgemm") for size in (1, 63, 64)] == [32, 32, 64]
    assert rows(cache="1MiB", dtype="fp16", optimizer="rowwise_adagrad") == 2**20 // 264
    assert rows(prefetch="lookahead:3") == 2 * trace.most_pinned(3)
    assert run_of(trace_of([[1]], table_rows=1000), load_factor=0.2).config.cache_rows == 192
    with pytest.raises(InputError, match="heights"):
        rows(load_factor=0.2)


def test_memory_shares():
    totals = run_of(
        trace_of([[k] for k in range(100)], table_rows=1000), policy="lru", cache=25
    ).totals
    assert (totals.memory_share, totals.full_memory_share) == pytest.approx(
        [25 * 532 / 512 / n for n in (100, 1000)]
    )
    assert run_of([[1]]).totals.full_memory_share is None


def test_one_impossible_run_does_not_sink_the_others(trace):
    runs = sim.simulate(trace, cache=[64, 128, 0, 256, 512]).to_dict()["runs"]
    assert ["totals" in run for run in runs] == [True, True, False, True, True]
    assert "from 1 to" in runs[2]["error"]


def test_all_means_the_policies_that_support_the_run(trace):
    runs = {"none": len(POLICIES), "bagpipe:3": 1}
    runs |= all_in_ci({"window:3": len(POLICIES) - 1, "history:5": len(POLICIES) - 2}, otherwise={})
    frame = sim.simulate(trace, policy="all", prefetch=list(runs), cache=200).to_frame()
    assert frame.error.isna().all()
    assert frame.prefetch.value_counts().to_dict() == runs
    plain = frame[frame.prefetch == "none"].set_index("policy")
    assert (
        plain.misses_over_belady["lru"]
        == plain.unique_misses["lru"] / plain.unique_misses["belady"] - 1
    )


def test_threads_change_nothing(trace):
    one, two = (
        sim.simulate(trace, policy="lru,arc", cache="auto", jobs=n).to_dict() for n in (1, 2)
    )
    assert one == two and len(one["runs"]) == 16


def test_what_fbgemm_can_run(trace):
    runs = sim.simulate(trace, policy="fbgemm,lru", prefetch="none,lookahead:1,lookahead:2").runs
    assert [not run.fbgemm_lacks for run in runs] == [
        True,
        True,
        False,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize("policy", ["lru", "belady", "fbgemm"])
def test_a_warm_start_keeps_the_hottest_and_skips_its_steps(policy):
    hot, rest = list(range(500, 532)), list(range(100))
    run = run_of([rest + hot, hot, [7], hot[1:], [8, 999]], policy=policy, cache=32, warm_start=2)
    assert run.steps["step"].tolist() == [2, 3, 4]
    assert run.steps["cold_misses"].tolist() == [0, 0, 1]
    assert run.steps["unique_misses"][0] == 1 and run.steps["unique_misses"][1] <= 1
    assert run.steps["rows_written"][0] == 0


def test_history_learns_a_repeating_trace():
    epoch = np.random.default_rng(0).permutation(400).reshape(20, 20).tolist()
    plain, history = (
        run_of(epoch * 4, policy="lru", cache=60, prefetch=p, warmup=22)
        for p in ("none", "history:20")
    )
    assert (plain.totals.hit_rate, history.totals.hit_rate) == (0, 1)
    assert history.totals.useful_prefetches == history.totals.unique_indices
    assert (
        run_of(epoch * 4, policy="lru", cache=60, prefetch="history:5")
        .steps["speculative_reads"]
        .max()
        == 5
    )


def test_history_cannot_see_the_future():
    past = drifting_steps(1)
    runs = [
        run_of(
            past + drifting_steps(seed, most=30 * seed),
            policy="lru",
            cache=60,
            prefetch="history:8",
        )
        for seed in (2, 3)
    ]
    assert runs[0].steps[:60].tolist() == runs[1].steps[:60].tolist()
    assert runs[0].steps["speculative_reads"][:60].sum() > 50


def test_a_users_prefetcher_that_fails_fails_alone(trace):
    class Broken:
        name, depth = "broken", 0

        def predict(self, keys):
            return 1 / 0

    good, bad = sim.simulate(trace, prefetch=["none", Broken()]).runs
    assert not good.error and isinstance(bad.error, Error) and "ZeroDivisionError" in str(bad.error)


def test_a_misspelt_option_is_refused(trace):
    with pytest.raises(InputError, match="did you mean 'policy'"):
        sim.simulate(trace, polcy="lru")


def test_a_run_larger_than_memory_is_refused(trace, monkeypatch):
    scarce = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    with pytest.raises(InputError, match="available"):
        sim.simulate(trace)


def test_a_cache_far_larger_than_the_trace_costs_little(trace):
    policies = all_in_ci("all", otherwise="fbgemm,lru,belady")
    for run in sim.simulate(trace, policy=policies, cache="80GiB", l2="200GiB", warmup=0).runs:
        assert run.totals.unique_misses == trace.distinct_rows * (run.config.policy != "static")


@pytest.mark.parametrize(("option", "values"), [("l2", "80%,0"), ("drives", "4,1")])
def test_the_verdict_names_the_cheaper_of_two_runs_that_keep_up(cli, tmp_path, option, values):
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 5000, 40_000))
    shown = cli("simulate", tmp_path / "ids.npy", "--batch-size", 100, f"--{option}", values)
    assert "The cheapest that keeps up with an assumed 20 ms step is run 1 (" in " ".join(
        shown.split()
    )


def test_the_default_size_is_the_share_that_it_claims_with_ranks_too():
    trace = sim.read_trace(np.arange(40_000).reshape(-1, 4), batch_size=10)
    default, asked = (sim.simulate(trace, ranks=4, cache=size).runs[0] for size in (None, "10%"))
    assert default.config.cache_rows == asked.config.cache_rows == 4000


def test_a_long_sweep_holds_no_file_open():
    trace = sim.read_trace(np.arange(5000) % 300, batch_size=1)
    before = psutil.Process().num_fds()
    result = sim.simulate(trace, policy="lru", cache=range(1, 41))
    assert len(result.runs) == 40 and psutil.Process().num_fds() <= before


def test_scoring_in_pieces_changes_nothing(monkeypatch):
    ids = np.random.default_rng(0).integers(0, 900, (9000, 2))
    options = {"batch_size": 8, "cache": 700, "l2": 500, "ranks": 2, "step_time": "60us"}
    whole = sim.simulate(ids, warmup=300, **options).runs[0]
    monkeypatch.setattr("sim.support.scratch._PIECE", 1)
    cut = sim.simulate(ids, warmup=300, **options).runs[0]
    assert whole.totals.stall_ms and whole.totals.ssd_life_days
    assert cut.steps.tolist() == whole.steps.tolist()
    assert plain_totals(cut) == pytest.approx(plain_totals(whole))
    assert cut.per_step["stall_ms"] == pytest.approx(whole.per_step["stall_ms"])


def test_memory_does_not_follow_the_steps():
    peaks = []
    for steps in (30_000, 30_000, 300_000):
        trace = sim.read_trace(np.arange(steps) % 1000, batch_size=1)
        tracemalloc.start()
        sim.simulate(trace, policy="lru").to_dict()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
