"""MLPerf's DLRM v2: its tables, and how its multi-hot data is made from one-hot Criteo."""

import numpy as np

from sim.traces.prepare.block import Feature
from ssdcache.jit.hashing import mix

NAME = "mlperf-dlrm-v2"
DIM = 128
BATCH_SIZE = 65_536
# fmt: off
HEIGHTS = (
    40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282,
    10, 2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973,
    108, 36,
)
MULTI_HOT_SIZES = (
    3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1,
)
# fmt: on


def expand(feature: Feature, samples: int, table: int) -> Feature:
    """One row a sample, with row 0 for an empty cell, then others that depend only on that row.

    MLPerf draws the others from a seeded table as large as the model; these come from a hash.
    """
    rows = np.zeros(samples, np.uint64)
    rows[feature.each_sample()] = feature.ids
    size = MULTI_HOT_SIZES[table]
    salts = np.arange(size, dtype=np.uint64) + np.uint64(table << 8)
    bags = mix(rows[:, None] << np.uint64(16) | salts) % np.uint64(HEIGHTS[table])
    bags[:, 0] = rows
    return Feature(bags.reshape(-1).view(np.int64), np.repeat(np.arange(samples), size))
