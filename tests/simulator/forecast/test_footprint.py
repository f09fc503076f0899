import numpy as np
import pytest

from sim.forecast.footprint import fit_footprint
from sim.forecast.reuse import measure_reuse
from tests.support.traces import drifting_steps, trace_of


@pytest.mark.parametrize("seed", range(3))
def test_new_rows_are_those_of_every_window_read_both_ways(seed):
    steps = [set(step) for step in drifting_steps(seed)]
    reuse = measure_reuse(trace_of(map_sorted(steps)), len(steps))

    def new_after(steps, lag):
        return np.mean([len(steps[at].difference(*steps[at - lag : at])) for at in range(lag, 60)])

    plain = [(new_after(steps, lag) + new_after(steps[::-1], lag)) / 2 for lag in reuse.lags[:-1]]
    assert reuse.new_rows()[0] == pytest.approx(np.minimum.accumulate(plain))


def map_sorted(steps):
    return [sorted(step) for step in steps]


def test_drift_tells_passing_rows_from_lasting_ones():
    random = np.random.default_rng(0)
    lasting, passing = (
        measure_reuse(
            trace_of([random.integers(0, 300, 50) + at * speed for at in range(160)]), 160
        )
        for speed in (0, 50)
    )
    assert lasting.drift < 0.02 and passing.drift > 0.7


def test_no_table_grows_past_its_declared_height():
    steps = np.arange(2000).reshape(20, 100)
    free, bounded = (
        fit_footprint(trace_of(steps, **heights), 20, 2000).rows_to_come(2000, 0)
        for heights in ({}, {"table_rows": [5000]})
    )
    assert free > 30 * 2000 and 2000 < bounded < 3600
