import re

import numpy as np
import pytest

import sim
from ssdcache import InputError
from tests.support.traces import drifting_steps, run_of, trace_of, zipf_ids


@pytest.mark.parametrize(("most", "warmup"), [(1, 0), (7, 1), (60, 5)])
def test_the_curve_equals_lru_at_every_size_that_holds_a_step(most, warmup):
    trace = trace_of(drifting_steps(most, steps=400, most=most, keys=400))
    sizes = range(1, trace.distinct_rows + 9, 7)
    curve = sim.mrc(trace, cache=sizes, warmup=warmup).curve
    runs = sim.simulate(trace, policy="lru", prefetch="none", cache=sizes, warmup=warmup).runs
    for point, run in zip(curve, runs, strict=True):
        assert point["approximate"] == (point["cache_rows"] < trace.most_pinned(0))
        if not point["approximate"]:
            assert (point["unique_misses"], point["hit_rate"]) == (
                run.totals.unique_misses,
                run.totals.hit_rate,
            )


def test_each_table_has_the_curve_that_it_has_alone():
    ids = zipf_ids(1, 20_000, [9000, 3, 500])
    curves = sim.mrc(ids, batch_size=50, cache=[50, 200, 1000])
    for table in range(3):
        alone = sim.read_trace(ids[:, table], batch_size=50)
        for point in curves.table_curves[str(table)]:
            run = run_of(alone, policy="lru", cache=point["cache_rows"], warmup=1)
            assert point["unique_misses"] == run.totals.unique_misses


@pytest.mark.parametrize(("seed", "batch_size"), [(0, 1), (1, 200), (2, 5000)])
def test_a_sample_of_50_000_rows_is_within_a_hundredth(seed, batch_size):
    random = np.random.default_rng(seed)
    ids = zipf_ids(seed, 2_000_000, [10**8])[:, 0]
    ids[random.random(len(ids)) < 0.2] = seed + 1
    trace = sim.read_trace(ids, batch_size=batch_size)
    sizes = [5000, 20_000, 100_000, 400_000]
    exact, sampled = sim.mrc(trace, cache=sizes), sim.mrc(trace, cache=sizes, sample=0.07)
    assert 50_000 < sampled.totals["sampled_rows"] < trace.distinct_rows / 8
    for true, estimated in zip(exact.curve, sampled.curve, strict=True):
        assert estimated["estimate"] and abs(estimated["hit_rate"] - true["hit_rate"]) < 0.01


def test_a_small_sample_is_called_out():
    assert "were sampled" in sim.mrc(np.arange(1000), sample=0.01, warmup=0).warnings[0]
    with pytest.raises(InputError, match="keeps none of the rows"):
        sim.mrc(np.arange(3), sample=0.00001)


def test_the_sample_is_the_one_that_simulate_takes():
    ids, options = zipf_ids(2, 40_000, [10**6, 10**4]), {"sample": "1/4", "batch_size": 100}
    curves = sim.mrc(ids, cache=[1000, 2000, 8000], **options)
    runs = sim.simulate(ids, policy="lru", prefetch="none", cache=[2000, 8000], **options).runs
    assert [point["approximate"] for point in curves.curve] == [True, False, False]
    for point, run in zip(curves.curve[1:], runs, strict=True):
        assert point["unique_misses"] == run.totals.unique_misses


def test_a_tables_own_curve_is_in_bytes_of_its_own_rows(cli, tmp_path):
    (tmp_path / "t.toml").write_text("[a_id]\ndim = 8\n[b_id]\ndim = 64\n")
    (tmp_path / "x.csv").write_text("a_id,b_id\n" + "1,2\n3,4\n" * 5)
    flags = "--tables", tmp_path / "t.toml", "--cache", "64", "--dtype", "fp32", "--batch-size", "1"
    report = cli("mrc", tmp_path / "x.csv", *flags)
    assert re.search(r"a_id \S+ at 2(\.0+)? KiB b_id \S+ at 16(\.0+)? KiB", report)
