"""What must hold of any estimate, whatever the trace and however wrong the estimate is."""

from itertools import pairwise

import numpy as np
import pytest

import sim
from tests.simulator.forecast.jobs import BATCH, KINDS, epochs_of, samples
from tests.support.exhaustive import all_in_ci

SEEDS = all_in_ci(range(48), otherwise=range(8))
# Each counts some of what the next does.
CHAINS = [
    ("cold_misses", "unique_misses", "unique_indices", "requested_indices"),
    ("unwritten_reads", "rows_read", "unique_misses", "missed_indices", "requested_indices"),
    ("evictions", "insertions", "unique_misses"),
    ("l2_hits", "l2_lookups", "unique_misses"),
    ("rows_written", "unique_indices"),
]
pytestmark = pytest.mark.filterwarnings("error")


def estimate(seed):
    """A trace, the options that make its figures estimates, and sizes around its own."""
    random = np.random.default_rng(seed)
    ids = samples(KINDS[seed % len(KINDS)], random, random.integers(16 * BATCH, 90 * BATCH))
    if order := random.choice(["", "", "same", "shuffled"]):
        ids = epochs_of(ids, 4, order, random)[: int(len(ids) * random.uniform(1, 4))]
    heights = (ids.max(axis=0) + 1).tolist() if random.random() < 0.5 else None
    rate = random.choice([None, None, "1/2"])
    trace = sim.read_trace(ids, batch_size=BATCH, table_rows=heights, sample=rate)
    lengths = [trace.steps + 1, 3 * trace.steps, 10**5, 10**9, *([None] * 2 if rate else [])]
    shares = np.array([0.1, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99, 1, 1.05, 1.5, 4, 100])
    sizes = {*(shares * trace.distinct_rows).astype(int).tolist(), trace.declared_rows or 0}
    return trace, {"job_steps": random.choice(lengths)}, sorted({max(n, 600) for n in sizes})


def never_rise(counts):
    """But for rounding."""
    return all(larger <= smaller + 2 + 1e-9 * smaller for smaller, larger in pairwise(counts))


def check_possible(trace, run):
    totals, declared = run.totals, trace.declared_rows
    for chain in CHAINS:
        assert never_rise([totals[name] for name in reversed(chain)]), chain
    for name in ("unique_misses", "rows_read", "rows_written"):
        low, high = run.ranges[name]
        assert 0 <= low <= totals[name] <= high <= totals.unique_indices, name
    assert 0 <= run.ranges["hit_rate"].low <= totals.hit_rate <= run.ranges["hit_rate"].high <= 1
    assert run.ranges["rows_read"].high <= run.ranges["unique_misses"].high
    rows = run.forecast.distinct_rows if run.forecast else [trace.distinct_rows]
    assert max(rows) <= min(declared or np.inf, totals.unique_indices + 3 * BATCH)
    assert totals.cold_misses <= (declared or np.inf)
    assert max(totals.resident_rows, totals.closing_flush_rows) <= rows[0] * 1.001 + 2
    for own, table in zip(run.tables, trace.tables, strict=False):
        assert own.unique_misses <= 1.06 * table.lookups * (totals.steps + 1) / trace.steps
    holds_all = declared and run.config.cache_rows >= min(c.declared_rows for c in run.caches)
    if not holds_all:
        assert run.ranges["unique_misses"].low < run.ranges["unique_misses"].high
    elif run.config.policy == "lru" and len(run.caches) == 1:
        assert run.ranges["unique_misses"].high <= declared
    if run.forecast and not declared:
        assert rows.low < rows.high


@pytest.mark.parametrize("seed", SEEDS)
def test_a_larger_lru_never_misses_more(seed):
    trace, job, sizes = estimate(seed)
    runs = sim.simulate(trace, policy="lru", prefetch="none", cache=sizes, jobs=1, **job).runs
    for name in ("unique_misses", "rows_read"):
        assert never_rise([run.totals[name] for run in runs]), name
    for run in runs:
        check_possible(trace, run)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_miss_curve_rises(seed):
    trace, job, sizes = estimate(seed)
    curves = sim.mrc(trace, cache=sizes, **job)
    dense = np.unique(np.geomspace(1, 50 * trace.distinct_rows, 150).astype(int)).tolist()
    assert never_rise(map(curves.misses, dense))
    for curve in (curves.curve, *curves.table_curves.values()):
        assert never_rise([point["unique_misses"] for point in curve])
        assert all(0 <= (point["hit_rate"] or 0) <= 1 for point in curve)
    uses, declared = curves.totals["unique_indices"], trace.declared_rows or np.inf
    assert curves.totals["cold_misses"] <= declared
    for end in ("low", "high"):
        assert never_rise(point.get(f"unique_misses_{end}", 0) for point in curves.curve)
    for point in curves.curve if job["job_steps"] else ():
        low, high = point["unique_misses_low"], point["unique_misses_high"]
        assert 0 <= low <= point["unique_misses"] <= high <= uses
        assert high <= declared if point["cache_rows"] >= declared else low < high
        assert curves.forecast["distinct_rows_high"] <= min(declared, uses + 3 * BATCH)


@pytest.mark.parametrize("seed", SEEDS)
def test_figures_are_possible_with_sets_ranks_and_an_l2(seed):
    trace, job, sizes = estimate(seed + 96)
    setups = [
        {"cache": sizes[::4], "prefetch": "lookahead:3"},
        {"cache": sizes[::4], "ranks": 3, "sharding": "row", "l2": sizes[len(sizes) // 2]},
        {"cache": sizes[0], "policy": "lru", "l2": [0, *sizes[::2]]},
    ]
    runs = sim.simulate(trace, jobs=1, details=True, **job, **setups[seed % len(setups)]).runs
    for run in runs:
        check_possible(trace, run)
    if runs[0].config.policy == "lru":
        assert never_rise([run.totals.rows_read for run in runs])


def test_a_trace_that_went_quiet_is_forecast_to_stay_so_but_may_wake():
    ids = samples("quiet", np.random.default_rng(0), 60 * BATCH)
    for point in sim.mrc(ids, batch_size=BATCH, cache=[100, 1000, 10**4], job_steps=10**6).curve:
        assert point["unique_misses"] < len(ids) and point["unique_misses_high"] > 10**6


def test_searches_keep_to_sizes_that_a_cache_can_have():
    job = {"batch_size": BATCH, "job_steps": 10**9, "step_time": "1ms", "jobs": 1}
    ids = np.arange(20 * BATCH)
    assert sim.tune(ids, hit_rate=0.5, **job).recommendation is None
    roomy = sim.tune(ids, ssd_life="1d", dram_budget="1000TiB", drives=64, **job)
    assert roomy.recommendation.totals.hit_rate == 0
    assert not any(run.error for run in sim.simulate(ids, cache="auto", **job).runs)
