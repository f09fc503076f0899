"""Vectors that were taken from FBGEMM's own kernels."""

import numpy as np
import pytest

from ssdcache.planner.planner import Planner
from ssdcache.planner.policies import POLICIES
from ssdcache.planner.policies.fbgemm import set_of
from ssdcache.stats.metrics import COUNTERS
from tests.reference.policies import finalise, network_order
from tests.support.traces import run_of


def span(first, last):
    return list(range(first, last + 1))


def planned(steps, sets, depth):
    """The planner after those steps, and each step's victims. A row is its own key."""
    planner, victims = Planner(POLICIES["fbgemm"], 32 * sets, np.arange(600)), []
    records, rows = np.zeros(len(steps), COUNTERS), [np.unique(s).astype(np.uint32) for s in steps]
    for at, step in enumerate(rows):
        if at > depth:
            planner.end(rows[at - depth - 1], records[at - depth - 1])
        victims.append(
            sorted(planner.plan(step, np.ones_like(step), records[at]).dropped.listed().tolist())
        )
    return planner, victims


@pytest.mark.parametrize(
    ("key", "sets", "expected"),
    [
        (0, 1000, 0),
        (1, 1000, 604),
        (2, 7, 5),
        (12345, 1024, 761),
        (2**32, 1000003, 487422),
        (204184587, 1276153, 1140535),
        (2**63 - 1, 65536, 60906),
    ],
)
def test_the_set_of_a_key(key, sets, expected):
    with np.errstate(over="ignore"):
        assert set_of(key, sets) == finalise(key) % sets == expected


def test_ties_fall_as_the_network_leaves_them():
    order = [
        *span(24, 27),
        31,
        30,
        29,
        28,
        *span(20, 23),
        *span(0, 3),
        *span(4, 15)[::-1],
        *span(16, 19),
    ]
    assert network_order([1] * 20 + [0] * 12) == order
    tags = planned([span(0, 19), span(100, 131)], 1, 0)[0].state.policy.tags[1]
    assert [tags[way] for way in order] == span(100, 131)


WORKED = [
    [*span(0, 19), 0, 0],
    span(10, 31),
    span(10, 41),
    [0, 1, 2, 2, *span(11, 41)],
    [1, 2],
    [0, 11, 12, 40, 41],
]


@pytest.mark.parametrize(
    ("depth", "misses", "conflicts", "reads", "pad_writes", "victims"),
    [
        (
            0,
            [20, 12, 10, 3, 2, 0],
            [0, 0, 0, 3, 0, 0],
            [20, 12, 10, 3, 2, 0],
            [0, 0, 0, 2, 0, 0],
            [[10], [32, 33], []],
        ),
        (
            1,
            [20, 12, 10, 3, 2, 1],
            [0, 0, 0, 4, 1, 0],
            [20, 12, 10, 3, 0, 1],
            [0, 0, 0, 1, 1, 0],
            [[], [10], [32]],
        ),
    ],
)
def test_the_worked_example(depth, misses, conflicts, reads, pad_writes, victims):
    steps = run_of(WORKED, cache=32, prefetch=f"lookahead:{depth}").steps
    assert steps["requested_indices"].tolist() == [22, 22, 32, 35, 2, 5]
    assert steps["unique_indices"].tolist() == [20, 22, 32, 34, 2, 5]
    names = "unique_misses", "conflict_misses", "rows_read", "rows_written_at_end"
    assert [steps[name].tolist() for name in names] == [misses, conflicts, reads, pad_writes]
    assert planned(WORKED, 1, depth)[1] == [[], [], span(0, 9), *victims]


GOLDEN = {
    0: (
        "85 63 61 59 63 60 63 65 60 62",
        "1 7 0 0 1 3 1 2 0 4",
        "1 7 0 0 1 3 1 2 0 4",
        "0 44 61 59 62 57 62 63 60 58",
        678706,
    ),
    1: (
        "85 63 61 51 56 53 59 54 51 59",
        "1 58 19 35 23 38 29 32 28 32",
        "1 51 19 31 22 36 29 30 27 28",
        "0 0 42 20 34 17 30 24 24 31",
        543342,
    ),
}


@pytest.mark.parametrize("depth", GOLDEN)
def test_the_golden_trace(depth):
    states = [[finalise(100 * step + entry + 1) for entry in range(100)] for step in range(10)]
    batches = [[m % 600 * ((m >> 32) % 600) // 600 for m in step] for step in states]
    steps = run_of(batches, cache=96, prefetch=f"lookahead:{depth}").steps
    names = "unique_misses", "conflict_misses", "conflict_unique_misses", "evictions"
    policy = planned(batches, 3, depth)[0].state.policy
    checksum = int(policy.tags[policy.blocks].ravel() @ np.arange(1, 97))
    assert (*(" ".join(map(str, steps[name])) for name in names), checksum) == GOLDEN[depth]


@pytest.mark.parametrize(("ids", "conflicts"), [(32, (0, 0)), (33, (1, 17)), (42, (10, 170))])
def test_one_set_overflows_alike_on_every_repetition(ids, conflicts):
    steps = run_of([list(range(ids)) * 17] * 3, cache=32).steps
    assert steps[["conflict_unique_misses", "conflict_misses"]].tolist() == [conflicts] * 3


def test_a_crowded_set_conflicts_in_a_nearly_empty_cache():
    run = run_of([[key for key in range(5000) if finalise(key) % 32 == 0][:64]], cache=1024)
    assert (run.totals.conflict_unique_misses, run.totals.resident_rows) == (32, 32)
