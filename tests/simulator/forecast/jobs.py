"""Seeded jobs of many kinds, as arrays with a column for each table."""

import numpy as np

from tests.support.traces import zipf_ids

BATCH = 128
HEIGHT = 10**6
KINDS = ["zipf", "distinct", "uniform", "drifting", "quiet", "waking", "bursts", "hot"]


def samples(kind, random, count):
    at = np.arange(count)
    if kind == "zipf":
        return zipf_ids(random.integers(2**32), count, [HEIGHT, 2000, 20])
    columns = {
        "distinct": lambda: [random.permutation(count)],
        "uniform": lambda: [random.integers(0, count // random.integers(1, 12), count)],
        "drifting": lambda: [(800 * random.random(count) ** 3).astype(int) + at // 4],
        "quiet": lambda: [np.where(at < count // 6, 50 + at, random.integers(0, 50, count))],
        "waking": lambda: [np.where(at > count * 0.8, 50 + at, random.integers(0, 50, count))],
        "bursts": lambda: [np.where(at // 900 % 3, random.integers(0, 300, count), 300 + at)],
        "hot": lambda: [random.integers(0, 400, count), at // BATCH % 7],
    }
    return np.stack(columns[kind](), 1)


def epochs_of(epoch, count, order, random):
    """In the `same` order, `shuffled`, or shuffled with the last short batch `dropped`."""
    kept = len(epoch) // BATCH * BATCH if order == "dropped" else len(epoch)
    each = (epoch if order == "same" else random.permutation(epoch) for _ in range(count))
    return np.concatenate([ids[:kept] for ids in each])
