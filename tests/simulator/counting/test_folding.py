"""A run of tiny steps keeps each kind of record once, and must give what a plain run does."""

import pytest

import sim
from tests.support.traces import plain_totals, zipf_ids


def kept_share(run):
    """Of a record for each step."""
    return len(run.step_table.records) / len(run.steps)


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "lru", "prefetch": "none", "warmup": 500},
        {"policy": "fbgemm", "prefetch": "lookahead:3", "l2": 300},
        {"policy": "s3fifo", "warm_start": 100, "details": True, "cache": 3},
        {"prefetch": "bagpipe:20"},
        {"stack": "torchrec-uvm", "backward_time": "10us"},
    ],
)
def test_folding_changes_no_figure(monkeypatch, options):
    trace = sim.read_trace(zipf_ids(0, 18_000, [3000]), batch_size=3, table_rows=[3000])
    options = {"cache": 200, "step_time": "50us"} | options
    [folded] = sim.simulate(trace, **options).runs
    assert kept_share(folded) < 0.5
    monkeypatch.setattr("sim.counting.folding._FOLDED_FROM_STEPS", 10**9)
    [plain] = sim.simulate(trace, **options).runs
    assert kept_share(plain) == 1
    assert folded.steps.tolist() == plain.steps.tolist()
    assert plain_totals(folded) == pytest.approx(plain_totals(plain))
    assert folded.verdict == plain.verdict


def test_tune_can_search_tiny_steps_on_a_sample(monkeypatch):
    monkeypatch.setattr("sim.traces.sampling._GUIDING_ROWS", 2000)
    trace = sim.read_trace(zipf_ids(0, 80_000, [100_000]), batch_size=2)
    folded = sim.tune(trace, hit_rate=0.4, policy="lru")
    assert kept_share(folded.recommendation) < 0.5
    monkeypatch.setattr("sim.counting.folding._FOLDED_FROM_STEPS", 10**9)
    assert folded.verdict == sim.tune(trace, hit_rate=0.4, policy="lru").verdict
