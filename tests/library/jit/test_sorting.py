"""The vector instructions of the default policy, beside plain Python."""

import numba
import numpy as np
import pytest

from ssdcache.jit.sorting import LANES, WAY_BITS, WAYS, insert_in_order, rank_ways
from tests.reference.policies import network_order


@pytest.mark.parametrize(("dtype", "first_step"), [(np.int32, 0), (np.int64, 2**40)])
def test_ways_are_ranked_as_by_fbgemms_network(dtype, first_step):
    rank = numba.njit(lambda stamps, above, then, out: rank_ways(stamps, above, then, out))
    random, ranking = np.random.default_rng(0), np.zeros(WAYS, dtype)
    above, then = first_step + 6, first_step + 9
    for _ in range(300):
        stamps = (first_step + random.integers(0, 9, WAYS)) * random.choice([1, 1, -1, 0], WAYS)
        costs = [then if stamp > above else abs(stamp) for stamp in stamps.tolist()]
        rank(stamps.astype(dtype), dtype(above), dtype(then), ranking)
        assert (ranking % WAYS).tolist() == network_order(costs)
        assert (ranking >> (WAY_BITS + 1)).tolist() == sorted(costs)


def test_an_insertion_keeps_the_lowest_keys_in_order():
    insert = numba.njit(
        lambda keys, rows, held, key, row: insert_in_order(keys, rows, held, key, row)
    )
    given = np.random.default_rng(0).integers(0, 2**63, 40)
    keys, rows = np.zeros(LANES, np.int64), np.zeros(LANES, np.uint32)
    kept = []
    for row, key in enumerate(given.tolist()):
        fallen = insert(keys, rows, len(kept), key, np.uint32(row))
        kept = sorted([*kept, (key, row)])
        if len(kept) > LANES:
            assert fallen == kept.pop()
        assert list(zip(keys, rows, strict=True))[: len(kept)] == kept
