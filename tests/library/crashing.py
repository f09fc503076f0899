"""A trainer to kill, and the check of what it leaves. Run as a script, it is the trainer."""

import os
import subprocess
import sys
import time

import numpy as np

from ssdcache import EmbeddingCache, StoreSettings

KEYS = 2000


def opened(folder):
    settings = StoreSettings(shards=2, write_buffer_bytes=2**18)
    return EmbeddingCache(folder, dim=64, cache_rows=128, l2_rows=100, store=settings)


def batch(number):
    return np.random.default_rng(number).choice(KEYS, 100, replace=False)


def train(folder):
    """Every step adds 1 to its rows. It prints how many have started, and been flushed."""
    with opened(folder) as cache:
        cache.import_rows(range(KEYS), np.zeros((KEYS, 64)))
        for step in cache.steps(map(batch, range(10**6)), 2):
            os.write(1, f"started {step.number + 1}\n".encode())
            step.update(np.full((100, 64), -1.0), lr=1)
            if step.number % 7 == 0:
                cache.flush()
                os.write(1, f"flushed {step.number + 1}\n".encode())


def kill_and_check(folder, delay_seconds):
    """Returns how many steps had been flushed."""
    with subprocess.Popen(
        [sys.executable, __file__, folder], stdout=subprocess.PIPE, text=True
    ) as trainer:
        lines = [trainer.stdout.readline(), trainer.stdout.readline()]
        time.sleep(delay_seconds)
        trainer.kill()
        done = dict(line.split() for line in lines + trainer.stdout.readlines())
    oldest, newest = (
        np.bincount(
            np.concatenate([batch(number) for number in range(int(done[name]))]), minlength=KEYS
        )
        for name in ("flushed", "started")
    )
    with opened(folder) as cache:
        rows = cache.export_rows(range(KEYS))
    assert (rows == rows[:, :1]).all(), "a row is torn"
    assert ((oldest <= rows[:, 0]) & (rows[:, 0] <= newest)).all()
    return int(done["flushed"])


if __name__ == "__main__":
    train(sys.argv[1])
