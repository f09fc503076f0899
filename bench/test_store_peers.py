"""A table of 1 GiB with nothing cached, against the memory map that a user would try instead."""

import mmap
import os
import time

import numpy as np
import pytest

from bench.measuring import figure, interleaved, timed
from ssdcache import EmbeddingCache

HEIGHT, DIM, KEYS, STEPS, PAGE_BYTES = 2**21, 128, 5000, 8, 4096
ROW_BYTES = 4 * DIM


def new_batches(random, steps=STEPS):
    return [np.unique(random.integers(0, HEIGHT, KEYS)) for _ in range(steps)]


def through_a_map(file, batches, tuned, trains):
    """The page cache is emptied after every step, as a table far larger than memory would."""
    with file.open("r+b") as opened:
        for keys in batches:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with mmap.mmap(opened.fileno(), 0) as mapped:
                if tuned:
                    mapped.madvise(mmap.MADV_RANDOM)
                    for at in (keys * ROW_BYTES // PAGE_BYTES * PAGE_BYTES).tolist():
                        mapped.madvise(mmap.MADV_WILLNEED, at, PAGE_BYTES)
                table = np.frombuffer(mapped, np.float32).reshape(HEIGHT, DIM)
                rows = table[keys]
                if trains:
                    table[keys] = rows - 0.1 * rows
                    mapped.flush()
                del table


def through_the_cache(cache, batches, trains, lookahead=1, idle_seconds=0):
    for step in cache.steps(batches, lookahead):
        rows = step.lookup()
        time.sleep(idle_seconds)
        if trains:
            step.update(rows, lr=0.1)
    cache.flush()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    with EmbeddingCache(folder, dim=DIM, cache_rows=4 * KEYS, store_metrics=False) as cache:
        for start in range(0, HEIGHT, 2**18):
            cache.import_rows(np.arange(start, start + 2**18), np.ones((2**18, DIM), np.float32))
        through_the_cache(cache, new_batches(np.random.default_rng(1)), trains=True)
        yield cache


def test_against_a_memory_map(benchmark, compare, cache, tmp_path):
    random, file = np.random.default_rng(0), tmp_path / "table.bin"
    with file.open("wb") as opened:
        for _ in range(HEIGHT // 2**16):
            np.ones((2**16, DIM), np.float32).tofile(opened)
        os.fsync(opened.fileno())

    def us_for_a_row(run, steps=STEPS):
        def measure():
            batches = new_batches(random, steps)
            return 1e6 * timed(lambda: run(batches))() / sum(map(len, batches))

        return measure

    works = {"Reading": False, "Training": True}
    contestants = {}
    for work, trains in works.items():
        contestants |= {
            f"{work} ours": us_for_a_row(lambda b, t=trains: through_the_cache(cache, b, t)),
            f"{work} plain": us_for_a_row(lambda b, t=trains: through_a_map(file, b, False, t), 1),
            f"{work} tuned": us_for_a_row(lambda b, t=trains: through_a_map(file, b, True, t)),
        }
    us = interleaved(benchmark, 3, **contestants)
    for work in works:
        for peer in ("plain", "tuned"):
            compare(
                f"{work}, against a {peer} memory map",
                us[f"{work} ours"],
                us[f"{work} {peer}"],
                "us",
            )


def test_lookahead_beside_a_step_that_leaves_the_cpu_idle(benchmark, report, cache):
    random, steps = np.random.default_rng(2), 2 * STEPS
    io_seconds = timed(lambda: through_the_cache(cache, new_batches(random, steps), True))() / steps

    def with_lookahead(depth):
        return timed(
            lambda: through_the_cache(cache, new_batches(random, steps), True, depth, io_seconds)
        )

    seconds = interleaved(benchmark, 3, none=with_lookahead(0), one=with_lookahead(1))
    cells = (figure(1e3 * seconds[name] / steps, "ms") for name in ("one", "none"))
    what = "A training step that sleeps as long as its IO takes, with `lookahead=1` against 0"
    report(what, *cells, figure(seconds["none"] / seconds["one"]))
