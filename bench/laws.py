"""Whole jobs to hold forecasts against: generated under many laws, and real."""

import lzma
from pathlib import Path

import numpy as np

import sim
from bench.measuring import generated_file

STEPS, BATCH_SIZE = 2048, 1024
LOOKUPS = STEPS * BATCH_SIZE


def generated(seed=0):
    """Stationary laws come with their heights declared and without. Most are not fitted ones."""
    random = np.random.default_rng(seed)
    ranks = np.arange(1, 10**6 + 1)
    for name, weights in {
        "Zipf 0.7": ranks**-0.7,
        "Zipf 1.05": ranks**-1.05,
        "Zipf 1.3": ranks**-1.3,
        "Zipf-Mandelbrot": (ranks + 300) ** -1.4,
        "uniform": np.ones(300_000),
        "lognormal": random.lognormal(0, 2, len(ranks)),
        "exponential": np.exp(-ranks / 40_000),
        "Weibull": random.weibull(0.35, len(ranks)),
        "log-logistic": np.exp(random.logistic(0, 0.8, len(ranks))),
        "hot and cold": np.where(ranks <= 10_000, 400.0, 1),
        "three levels": np.select([ranks <= 1000, ranks <= 50_000], [2000, 50], 1.0),
    }.items():
        ids = random.choice(len(weights), LOOKUPS, p=weights / weights.sum())
        yield name, sim.read_trace(ids, batch_size=BATCH_SIZE, table_rows=[len(weights)])
        yield f"{name}, no height", sim.read_trace(ids * 7919 - 1, batch_size=BATCH_SIZE)
    for name, ids in {"Simon": _copying(random, 0.15), "sessions": _sessions(random)}.items():
        yield name, sim.read_trace(ids, batch_size=BATCH_SIZE)
    for name, options in {
        "MLPerf's tables": {"batch_size": 128},
        "drifting Zipf": {"table_rows": [10**7], "skew": 1.2, "drift": 20},
    }.items():
        with generated_file(steps=STEPS, seed=seed, **options) as path:
            yield name, sim.read_trace(path)


def real(folder):
    retail = Path(folder, "online-retail/online_retail_ids.csv.gz")
    for columns in ("CustomerID,StockCode,Country", "StockCode", "CustomerID"):
        yield f"Online Retail, {columns}", sim.read_trace(retail, columns=columns)
    for name, batch_size in {"orm-busy": 1024, "web07": 128}.items():
        yield name, sim.read_trace(Path(folder, f"cache2k/{name}.npy.xz"), batch_size=batch_size)


def repeated(seed, folder):
    """For each epoch, a job that has it 32 times in the same order, and one that reshuffles it."""
    random, count = np.random.default_rng(seed), LOOKUPS // 32 + 300
    for epoch in (
        random.zipf(1.1, count) % 10**9,
        random.integers(0, count // 2, count),
        _sessions(random)[:count],
        *(_keys(Path(folder, f"cache2k/{name}.npy.xz"))[:count] for name in ("orm-busy", "web07")),
    ):
        for order in (np.copy, random.permutation):
            ids = np.concatenate([order(epoch) for _ in range(32)])
            yield order.__name__, sim.read_trace(ids, batch_size=BATCH_SIZE // 4)


def _keys(path):
    with lzma.open(path) as file:
        return np.load(file)


def _copying(random, new_share):
    """A lookup is of a new row, or repeats one of the last lookups, at a heavy-tailed distance."""
    back = (random.pareto(0.35, 2 * LOOKUPS) * 50 + 1).clip(max=2**40).astype(np.int64)
    own = np.arange(2 * LOOKUPS)
    ids = np.where((random.random(len(own)) < new_share) | (back > own), own, own - back)
    while (ids != ids[ids]).any():
        ids = ids[ids]
    return ids[LOOKUPS:]


def _sessions(random):
    """Visitors, some far more loyal than others, each look up their row a few times in a row."""
    visits = LOOKUPS // 4
    visitors = random.zipf(1.15, visits) % 10**9
    times = np.repeat(np.arange(visits), 4) + random.exponential(1500, LOOKUPS)
    return np.repeat(visitors, 4)[np.argsort(times)]
