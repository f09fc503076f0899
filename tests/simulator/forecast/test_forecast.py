"""Forecasts from the start of a trace, against exact runs of all of it."""

import numpy as np
import pytest

import sim
from ssdcache import InputError
from tests.support.traces import start_of, trace_of, zipf_ids

HEIGHTS, STEPS = [400_000, 60_000, 50], 1024


@pytest.fixture(scope="module")
def whole():
    return sim.read_trace(zipf_ids(0, 400 * STEPS, HEIGHTS), batch_size=400, table_rows=HEIGHTS)


@pytest.fixture(scope="module")
def start(whole):
    return start_of(whole, STEPS // 16)


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize(
    "options",
    [
        {"cache": 40_000},
        {"cache": 40_000, "policy": "lru", "prefetch": "none"},
        {"cache": 600, "prefetch": "lookahead:3"},
        {"cache": 2000, "l2": 40_000},
        {"cache": 20_000, "l2": 20_000, "l2_write_back": "all"},
        {"cache": 10_000, "ranks": 4, "sharding": "row"},
        {"cache": 30_000, "frozen": "0", "init": "lazy"},
        {"cache": 30_000, "place": ["dram:0-100MiB:inf", "hbm:0-1MiB:inf"]},
        {"cache": 30_000, "warm_start": 20, "warmup": 100},
        {"cache": 2000, "l2": 10**6, "warm_start": 20},
        {"cache": 5000, "stack": "torchrec-ssd", "dim": 4096},
        {"cache": 30_000, "stack": "torchrec-uvm", "ranks": 2},
    ],
    ids=str,
)
def test_the_totals_are_those_of_the_whole_job(whole, start, options):
    [truth] = sim.simulate(whole, step_time="500us", **options).runs
    [run] = sim.simulate(start, step_time="500us", job_steps=STEPS, **options).runs
    forecast = run.to_dict()["forecast"]
    assert (run.totals.steps, forecast["recorded_steps"]) == (truth.totals.steps, start.steps)
    for name in (
        *("unique_misses", "unique_indices", "cold_misses", "evictions", "rows_read", "dram_reads"),
        *("rows_written", "l2_hits", "unwritten_reads", "closing_flush_rows", "offload_efficiency"),
        *("steady_from_step", "hbm_bytes", "memtable_hits"),
    ):
        assert (run.totals.get(name) or 0) == pytest.approx(
            truth.totals.get(name) or 0, rel=0.12
        ), name
    if truth.totals.ssd_life_days:
        assert run.totals.ssd_life_days == pytest.approx(truth.totals.ssd_life_days, rel=0.12)
    for name in ("unique_misses", "rows_read", "rows_written", "stall_ms"):
        assert forecast[f"{name}_low"] <= truth.totals[name] <= forecast[f"{name}_high"], name
    assert forecast["distinct_rows_low"] < whole.distinct_rows < forecast["distinct_rows_high"]


def test_it_says_when_a_cache_larger_than_the_trace_fills(whole, start):
    [truth] = sim.simulate(whole, cache=40_000, policy="lru").runs
    plain, run = (
        sim.simulate(start, cache=40_000, policy="lru", job_steps=n).runs[0] for n in (None, STEPS)
    )
    forecast, full = run.to_dict()["forecast"], truth.steps["resident_rows"] >= 0.95 * 40_000
    assert start.distinct_rows < 40_000 and plain.totals.ssd_life_days is None
    assert forecast["fills_at_step"] == pytest.approx(truth.steps["step"][full][0], rel=0.1)
    settled = truth.steps["unique_misses"][-300:].mean()
    assert forecast["settled"]["unique_misses_per_step"] == pytest.approx(settled, rel=0.1)
    assert forecast["start"]["unique_misses_per_step"] == plain.steps["unique_misses"].mean()
    assert plain.verdict.startswith("The trace is too short") and "--job-length" in plain.verdict
    assert run.verdict.startswith("Forecast") and not run.warnings and not truth.totals.too_short


def test_a_change_of_course_widens_the_range_and_is_named(start):
    ids = zipf_ids(0, 400 * start.steps, HEIGHTS)
    ids[len(ids) * 3 // 4 :, :2] = np.random.default_rng(0).integers(0, 60_000, (len(ids) // 4, 2))
    turning = sim.read_trace(ids, batch_size=400, table_rows=HEIGHTS)
    calm, turned = (sim.simulate(t, cache=5000, job_steps=STEPS).runs[0] for t in (start, turning))

    def width(run):
        return run.ranges["unique_misses"].high / run.ranges["unique_misses"].low

    assert width(calm) < 1.2 and width(turned) > 2
    assert calm.forecast.backtest_error < 0.05 < turned.forecast.backtest_error
    assert any("changes course" in warning for warning in turned.warnings)


def test_the_store_grows_with_the_job_unless_it_is_preloaded(whole, start):
    sizes = {
        init: sim.simulate(start, job_steps=STEPS, init=init).runs[0].forecast.store_bytes.best
        for init in ("preload", "lazy")
    }
    assert sizes["preload"] == 5 * (512 + 16) * sum(HEIGHTS)
    assert sizes["lazy"] == pytest.approx(5 * (512 + 16) * whole.distinct_rows, rel=0.1)


def test_a_job_within_the_trace_is_counted_exactly_for_any_policy(whole, start):
    [cut] = sim.simulate(whole, cache=3000, policy="belady", job_steps=start.steps).runs
    [own] = sim.simulate(start, cache=3000, policy="belady").runs
    assert np.array_equal(cut.steps, own.steps) and cut.basis.counters == "exact"
    assert cut.ranges["unique_misses"].high == own.totals.unique_misses
    assert cut.forecast.distinct_rows.best == start.distinct_rows


def test_a_length_goes_by_each_step_time_and_a_share_by_the_trace(start):
    runs = sim.simulate(start, cache="50%", policy="lru", job_length="1h", step_time="1s,2s").runs
    assert [run.forecast.job_steps for run in runs] == [3600, 1800]
    assert runs[0].config.cache_rows == start.distinct_rows // 2
    assert "only assumed" in " ".join(sim.simulate(start, job_length="1h").runs[0].warnings)


def test_the_miss_curve_of_the_job(whole, start, cli, tmp_path):
    sizes = [2000, 40_000, whole.distinct_rows]
    truth, curves = sim.mrc(whole, cache=sizes), sim.mrc(start, cache=sizes, job_steps=STEPS)
    for point, exact in zip(curves.curve, truth.curve, strict=True):
        assert point["unique_misses"] == pytest.approx(exact["unique_misses"], rel=0.1)
        assert point["unique_misses_low"] < exact["unique_misses"] < point["unique_misses_high"]
    for name, curve in truth.table_curves.items():
        rates = [point["hit_rate"] for point in curves.table_curves[name]]
        assert rates == pytest.approx([point["hit_rate"] for point in curve], abs=0.04)
    sim.convert(start, tmp_path / "t")
    assert cli("mrc", tmp_path / "t", "--cache", 40_000).startswith("The trace is too short")
    assert "Self-test" in cli("mrc", tmp_path / "t", "--job-length", "1h", "--step-time", "1s")


def test_tune_meets_its_target_on_the_whole_job(whole, start):
    target = {"ssd_life": "30y", "step_time": "20ms"}
    assert sim.tune(start, drives=1, **target).recommendation is None
    tuning = sim.tune(start, job_steps=STEPS, **target)
    rows = tuning.recommendation.config.cache_rows
    assert tuning.recommendation.ranges["ssd_life_days"].low >= 30 * 365
    [truth] = sim.simulate(whole, cache=rows, step_time="20ms").runs
    assert rows > start.distinct_rows and 30 * 365 < truth.totals.ssd_life_days < 45 * 365


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"policy": "arc"}, "arc cannot be forecast"),
        ({"prefetch": "history:5"}, "history:5 cannot be forecast"),
        ({"admit_after": 2}, "--admit-after cannot be forecast"),
        ({"job_length": "1h"}, "use one of them"),
        ({"job_steps": None, "job_length": "1h", "step_time": 0}, "above 0"),
        ({"job_steps": None, "job_length": "1us"}, "steps long"),
        ({"job_steps": 0}, "--job-steps"),
    ],
)
def test_what_cannot_be_forecast_is_refused(start, options, words):
    with pytest.raises(InputError, match=words):
        sim.simulate(start, **{"job_steps": STEPS} | options)


def test_all_policies_are_forecast_or_say_why_not(start):
    runs = sim.simulate(start, policy="all", job_steps=STEPS).runs
    assert [run.config.policy for run in runs if not run.error] == ["fbgemm", "lru"]
    assert len(runs) > 2 and all("cannot be forecast" in str(run.error) for run in runs[2:])
    with pytest.raises(InputError, match="8 steps at least"):
        sim.simulate(start_of(start, 7), job_steps=100)


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("job_steps", [9, 10**12])
@pytest.mark.parametrize(
    "steps",
    [[[1]] * 8, [[at] for at in range(8)], [[1, 2]] + [[]] * 7, [[]] * 7 + [[1, 2]]],
    ids=["one row", "all new", "only the first", "only the last"],
)
@pytest.mark.filterwarnings("error")
def test_odd_traces_give_figures_that_are_possible(steps, job_steps):
    for options in ({"cache": 1, "policy": "lru"}, {"l2": 5, "ranks": 2}, {"place": "hbm:inf"}):
        [run] = sim.simulate(trace_of(steps), job_steps=job_steps, details=True, **options).runs
        totals, forecast = run.totals, run.to_dict()["forecast"]
        assert totals.steps == job_steps - 1
        assert 0 <= forecast["unique_misses_low"] <= totals.unique_misses
        assert totals.unique_misses <= forecast["unique_misses_high"] <= totals.unique_indices
        certain = "place" in options or not totals.unique_indices
        assert certain or forecast["unique_misses_low"] < forecast["unique_misses_high"]


def test_a_cache_of_all_the_declared_rows_misses_each_once_at_most(start):
    [run] = sim.simulate(start, policy="lru", cache=sum(HEIGHTS), job_steps=10**7, warmup=0).runs
    assert run.totals.cold_misses <= run.ranges["unique_misses"].high <= sum(HEIGHTS)


def test_a_small_table_alone_on_a_rank_does_not_make_a_trace_too_short():
    ids = np.random.default_rng(0).integers(0, [50_000, 40], (100_000, 2))
    [run] = sim.simulate(ids, batch_size=100, ranks=2, cache=2000).runs
    assert not run.totals.too_short and run.totals.ssd_life_days
