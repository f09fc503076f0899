"""The range that a TorchRec run has from how much of its step hides a prefetch."""

import numpy as np
import pytest

import sim
from tests.support.traces import zipf_ids

# 1,000 rows of 512 B enter in a step and as many leave, which takes 16 ms.
SLOW_UVM = {"stack": "torchrec-uvm", "link": "64MB/s", "cache": 6400, "warmup": 30}


@pytest.fixture(scope="module")
def fresh():
    return sim.read_trace(np.arange(60_000), batch_size=1000, table_rows=[10**6])


@pytest.fixture(scope="module")
def skewed():
    return sim.read_trace(zipf_ids(0, 100_000, [50_000]), batch_size=1000, table_rows=[50_000])


@pytest.mark.parametrize(
    ("options", "least_ms", "most_ms"),
    [
        ({"step_time": "12ms"}, 4, 10),
        ({"step_time": "18ms"}, 0, 7),
        ({"step_time": "36ms"}, 0, 0),
        ({"step_time": "18ms", "backward_time": "0ms"}, 0, 4),
        ({"step_time": "18ms", "backward_time": "6ms"}, 4, 10),
        ({"step_time": "18ms", "backward_time": "15ms"}, 13, 16),
        ({"step_time": "18ms", "mode": "infer", "prefetch": "lookahead:1"}, 0, 16),
    ],
)
def test_the_ends_by_hand(fresh, options, least_ms, most_ms):
    [run] = sim.simulate(fresh, **SLOW_UVM, **options).runs
    step_ms = run.config.step_time_ms
    slowest, fastest = (step_ms / (step_ms + stall) for stall in (most_ms, least_ms))
    assert run.ranges["stall_ms"] == pytest.approx((30 * least_ms, 30 * most_ms))
    assert run.ranges["offload_efficiency"] == pytest.approx((slowest, fastest))
    assert run.cautious("offload_efficiency") == pytest.approx(slowest)
    document = run.to_dict()
    assert document["ranges"]["offload_efficiency_low"] == pytest.approx(slowest)
    assert "assumed" in document["basis"]["overlap"]
    assert ("step keeps its speed" in run.verdict) == (most_ms == 0)


@pytest.mark.parametrize("options", [{"stack": "ssdcache"}, {"prefetch": "none"}])
def test_there_is_none_where_the_overlap_is_known(fresh, options):
    [run] = sim.simulate(fresh, **SLOW_UVM | options).runs
    assert not run.ranges and run.basis.overlap is None


def test_a_step_time_of_zero_has_no_efficiency_to_range(fresh):
    [run] = sim.simulate(fresh, **SLOW_UVM, step_time="0ms").runs
    assert run.cautious("offload_efficiency") is None


@pytest.mark.parametrize("estimate", [{"job_steps": 100}, {"job_steps": 5000}, {"sample": 0.5}])
def test_it_widens_the_range_of_an_estimate(estimate):
    """If all but the forward is the embedding backward, nothing hides at the cautious end."""
    ids, options = zipf_ids(0, 100_000, [50_000]), SLOW_UVM | {"link": "16MB/s", "cache": 3200}
    options |= {"batch_size": 1000, "table_rows": [50_000], "step_time": "30ms", **estimate}
    [run] = sim.simulate(ids, **options, backward_time="20ms").runs
    [hidden_by_nothing] = sim.simulate(ids, **options, backward_time="30ms").runs
    low, high = run.ranges["offload_efficiency"]
    assert low == pytest.approx(hidden_by_nothing.cautious("offload_efficiency"))
    assert low < hidden_by_nothing.totals.offload_efficiency + 1e-9 < high


def test_tune_meets_the_cautious_end(skewed):
    options = {"stack": "torchrec-uvm", "link": "16MB/s", "step_time": "20ms", "warmup": 30}
    run = sim.tune(skewed, efficiency=0.95, **options).recommendation
    assert run.cautious("offload_efficiency") >= 0.95
    [smaller] = sim.simulate(skewed, cache=int(0.9 * run.config.cache_rows), **options).runs
    assert smaller.cautious("offload_efficiency") < 0.95 < smaller.totals.offload_efficiency


def test_the_remedy_holds_at_the_cautious_end(fresh):
    options = {"stack": "torchrec-ssd", "cache": 6400, "warmup": 30, "step_time": "30ms"}
    [run] = sim.simulate(fresh, **options).runs
    assert run.totals.offload_efficiency == 1 and "(--shards 2)" in run.verdict
    assert sim.simulate(fresh, shards=2, **options).runs[0].cautious("offload_efficiency") == 1


def test_a_sweep_does_not_call_runs_level_that_are_so_only_at_best(fresh):
    depths = ["none", "lookahead:1", "lookahead:2"]
    result = sim.simulate(fresh, **SLOW_UVM, step_time="18ms", prefetch=depths)
    assert [run.totals.offload_efficiency for run in result.runs[1:]] == [1, 1]
    assert result.comparisons[0].best == result.knees[0].run == 2


def test_reports_show_it_with_its_basis(cli, fresh, tmp_path):
    sim.convert(fresh, path := tmp_path / "trace.npz")
    flags = [f"--{name}={value}" for name, value in SLOW_UVM.items()]
    for step_time in ("18ms", "18ms,19ms"):
        cli("simulate", path, *flags, "--step-time", step_time)
        said = " ".join(cli.out.split())
        assert "72.0% to 100" in said and "assumed that 9 ms to 18 ms of a step" in said
