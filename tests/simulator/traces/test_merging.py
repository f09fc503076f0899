import numpy as np
import pytest

import sim
from tests.support.traces import contents, zipf_ids

IDS = zipf_ids(0, 1030, [500, 9])
OWN_STEPS = {"step": np.arange(len(IDS)) // 50, "user_id": IDS[:, 0], "item_id": IDS[:, 1]}


def cut_afresh(**options):
    return sim.read_trace({name: OWN_STEPS[name] for name in ("user_id", "item_id")}, **options)


@pytest.mark.parametrize("options", [{}, {"max_steps": 3}, {"sample": 0.5}], ids=str)
def test_a_multiple_of_the_recorded_batch_merges_steps(options):
    merged = sim.read_trace(OWN_STEPS, batch_size=150, **options)
    assert contents(merged) == contents(cut_afresh(batch_size=150, **options))
    assert "step time did not change" in merged.reading.warnings[-1]


def test_a_prepared_trace_merges_too(tmp_path):
    sim.convert(OWN_STEPS, tmp_path / "t")
    [run] = sim.simulate(tmp_path / "t", batch_size=100, cache=64).runs
    assert run.totals == sim.simulate(cut_afresh(batch_size=100), cache=64).runs[0].totals
    assert run.config.batch_size == 100


@pytest.mark.parametrize("batch_size", [25, 75])
def test_any_other_size_gets_a_warning(batch_size):
    trace = sim.read_trace(OWN_STEPS, batch_size=batch_size)
    assert contents(trace) == contents(sim.read_trace(OWN_STEPS))
    assert "--batch-size is not used" in trace.reading.warnings[-1]
