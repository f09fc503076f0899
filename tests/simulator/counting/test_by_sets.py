import numpy as np
import pytest

import sim
from sim.counting import by_sets, driver
from tests.support.traces import zipf_ids


@pytest.mark.parametrize(
    "options",
    [
        {"cache": 640},  # too small for the steps in flight
        {"cache": 96, "prefetch": "none"},
        {"cache": 6400, "prefetch": "lookahead:5", "admit_after": 2, "frozen": "1"},
        {"cache": 10**6, "place": "dram:0-3MiB:inf", "details": True},
    ],
)
def test_counters_are_the_same_on_any_number_of_cores(monkeypatch, options):
    heights = [30_000, 5000, 40]
    trace = sim.read_trace(zipf_ids(0, 30_000, heights), batch_size=400, table_rows=heights)
    [alone] = sim.simulate(trace, jobs=1, **options).runs
    groups, number = [], by_sets._number
    monkeypatch.setattr(by_sets, "_number", lambda *a: groups.append(len(a[2])) or number(*a))
    monkeypatch.setattr(by_sets, "_FEWEST_ENTRIES", 1)
    monkeypatch.setattr(by_sets, "_FEWEST_IN_A_STEP", 1)
    monkeypatch.setattr(driver, "_ROWS_PER_CALL", 3000)
    for jobs in (2, 3):
        [spread] = sim.simulate(trace, jobs=jobs, **options).runs
        assert np.array_equal(spread.steps, alone.steps) and spread.to_dict() == alone.to_dict()
    assert groups == [2, 3]
