"""Estimates from a sample, against exact runs of the whole trace."""

import numpy as np
import pytest

import sim
from ssdcache import InputError
from tests.support.traces import EIGHT, FIXTURES, contents, start_of, zipf_ids

HEIGHTS = [2_000_000, 300_000, 50]
READ = {"batch_size": 2000, "table_rows": HEIGHTS}


@pytest.fixture(scope="module")
def ids():
    return zipf_ids(0, 600_000, HEIGHTS)


@pytest.fixture(scope="module")
def whole(ids):
    return sim.read_trace(ids, **READ)


@pytest.fixture(scope="module")
def sample(ids):
    return sim.read_trace(ids, sample="1/8", **READ)


def test_reading_keeps_the_rows_that_sampling_afterwards_does_and_all_sums(whole, sample):
    assert contents(sample) == contents(sim.read_trace(whole, sample=0.125))
    assert len(sample.keys) == pytest.approx(whole.distinct_rows / 8, rel=0.02)
    assert (sample.lookups, sample.unique_indices()) == (whole.lookups, whole.unique_indices())
    assert sample.distinct_rows == pytest.approx(whole.distinct_rows, rel=0.02)


@pytest.mark.parametrize("spell", ["u{}", "-{}", "{}000000000000", "{}" + "0" * 20])
def test_ids_that_are_no_row_numbers_are_sampled_alike_from_a_file_and_when_prepared(
    spell, tmp_path
):
    ids = zipf_ids(3, 6000, [5000, 900, 70]) + 2
    lines = (f"{spell.format(a)},{b},{spell.format(c)}\n" for a, b, c in ids)
    file, prepared = tmp_path / "t.csv", tmp_path / "t.npz"
    file.write_text("user_id,item_id,shop_id\n" + "".join(lines))
    whole = sim.convert(file, prepared, batch_size=50)
    assert [table.numeric for table in whole.tables] == [False, True, False]
    direct = sim.read_trace(file, batch_size=50, sample=0.3)
    for source in (whole, prepared):
        later = sim.read_trace(source, sample=0.3)
        assert contents(later) == contents(direct) and later.tables[::2] == direct.tables[::2]
    merged = sim.read_trace(prepared, batch_size=100, sample=0.3)
    assert contents(merged) == contents(sim.read_trace(file, batch_size=100, sample=0.3))


@pytest.mark.parametrize(
    "options",
    [
        *({"policy": policy} for policy in ("fbgemm", *EIGHT)),
        {"cache": 8000, "l2": 60_000},
        {"ranks": 3, "sharding": "row"},
        {"place": "hbm:0-1MiB:inf", "warm_start": 50},
        {"stack": "torchrec-ssd", "ranks": 2},
        {"stack": "torchrec-uvm", "policy": "fbgemm-lfu"},
        {"prefetch": "window:8"},
        {"admit_after": 2},
    ],
    ids=str,
)
def test_estimates_are_at_full_scale_and_within_their_error(whole, sample, options):
    options = {"cache": 30_000, "step_time": "4ms"} | options
    truth, run = (sim.simulate(trace, **options).runs[0] for trace in (whole, sample))
    assert run.config.cache_rows == truth.config.cache_rows
    assert run.totals.hit_rate == pytest.approx(truth.totals.hit_rate, abs=0.01)
    for name in ("unique_indices", "rows_read", "rows_written", "offload_efficiency", "hbm_bytes"):
        assert run.totals[name] == pytest.approx(truth.totals[name], rel=0.03), name
    facts = run.to_dict()["sample"]
    assert facts["unique_misses_low"] < truth.totals.unique_misses < facts["unique_misses_high"]
    assert facts["error"] < 0.05 and "Estimated from 12.5%" in run.verdict


def test_a_sample_can_be_forecast_and_tuned(whole, sample):
    [truth] = sim.simulate(whole, cache=100_000).runs
    [run] = sim.simulate(start_of(whole, 40), cache=100_000, sample=0.125, job_steps=300).runs
    assert run.totals.unique_misses == pytest.approx(truth.totals.unique_misses, rel=0.08)
    exact, cautious = (sim.tune(t, hit_rate=0.55).recommendation for t in (whole, sample))
    assert exact.config.cache_rows <= cautious.config.cache_rows < 1.3 * exact.config.cache_rows
    assert cautious.ranges["hit_rate"].low >= 0.55


def test_a_saved_sample_is_never_taken_for_a_whole_trace(ids, sample, tmp_path, cli):
    path = tmp_path / "sample.npz"
    sim.convert(ids, path, sample=0.125, **READ)
    assert sim.simulate(path).runs[0].totals == sim.simulate(sample).runs[0].totals
    assert cli.json("simulate", path)["runs"][0]["basis"]["counters"] == "sampled"
    assert cli("inspect", path).startswith("This is a sample")
    assert "An estimate of" in cli("mrc", path)
    assert "needs a whole trace" in cli.refused("replay", path)
    assert "already a sample" in cli.refused("simulate", path, "--sample", 0.5)
    export = "--to", "oracle-general", "--out", tmp_path / "o"
    assert "needs a whole trace" in cli.refused("convert", path, *export)


def test_a_sample_of_format_2_opens_whole():
    trace = sim.read_trace(FIXTURES / "trace-format-2.npz")
    again = sim.read_trace(np.arange(40) % 25, batch_size=10, sample=0.5)
    assert contents(trace) == contents(again) and trace.tables == again.tables
    assert (trace.rate, trace.unique_indices(), trace.lookups) == (0.5, 40, 40)


def test_format_3_opens_whole_and_samples_as_its_file_did():
    words = np.array([f"w{number % 25}" for number in range(40)])
    for rate in (None, 0.5):
        trace = sim.read_trace(FIXTURES / "trace-format-3.npz", sample=rate)
        again = sim.read_trace(words, batch_size=10, sample=rate)
        assert contents(trace) == contents(again) and trace.tables == again.tables


def test_a_cache_too_small_to_sample_is_refused_with_a_rate_that_will_do(whole, sample):
    with pytest.raises(InputError, match=r"too small for a sample.*--sample 1/4,"):
        sim.simulate(sample, cache=1024)
    assert not sim.simulate(whole, cache=1024, sample="1/4").runs[0].error
    assert not any(run.error for run in sim.simulate(sample, cache="auto").runs)


@pytest.mark.parametrize("rate", [0, 2, "1/0", "half"])
def test_bad_rates(whole, rate):
    with pytest.raises(InputError, match="--sample"):
        sim.simulate(whole, sample=rate)
