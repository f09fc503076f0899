"""Faults on real RocksDB, each with the check of what it leaves. Tests run a few, bench/ many."""

import multiprocessing
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

from ssdcache import EmbeddingCache, StoreError, StoreSettings

KEYS = 2000
PRELUDE = """
import contextlib, os, resource, signal, sys, threading, time, numpy as np, pytest
from ssdcache import *
cache = EmbeddingCache(sys.argv[1], dim=64, cache_rows=64, policy="lru")
def add_one(keys):
    with cache.prefetch(keys) as step:
        step.update(np.full((len(keys), 64), -1.0), lr=1)
@contextlib.contextmanager
def full_disk(limit):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
"""


def in_a_process(folder, code):
    """Returns what it wrote to standard error."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), folder]
    root = Path(__file__).parents[2]
    ended = subprocess.run(command, timeout=120, cwd=root, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stderr


def opened(folder):
    settings = StoreSettings(shards=2, write_buffer_bytes=2**18)
    return EmbeddingCache(folder, dim=64, cache_rows=128, l2_rows=100, store=settings)


def batch(number):
    return np.random.default_rng(number).choice(KEYS, 100, replace=False)


def _train(folder, pipe):
    """Every step adds 1 to its rows. It tells how many have started, and been flushed."""
    with opened(folder) as cache:
        cache.import_rows(range(KEYS), np.zeros((KEYS, 64)))
        for step in cache.steps(map(batch, range(10**6)), 2):
            pipe.send(("started", step.number + 1))
            step.update(np.full((100, 64), -1.0), lr=1)
            if step.number % 7 == 0:
                cache.flush()
                pipe.send(("flushed", step.number + 1))


def kill_a_trainer(folder, delay_seconds):
    """Returns the least and the most that each row may now hold."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.warm"])
    ours, theirs = context.Pipe(False)
    trainer = context.Process(target=_train, args=(folder, theirs))
    trainer.start()
    theirs.close()
    done = dict([ours.recv(), ours.recv()])
    time.sleep(delay_seconds)
    trainer.kill()
    trainer.join()
    try:
        while True:
            done.update([ours.recv()])
    except EOFError:
        return [
            np.bincount(np.concatenate(list(map(batch, range(done[name])))), minlength=KEYS)
            for name in ("flushed", "started")
        ]


def check_rows(rows, least, most):
    assert (rows == rows[:, :1]).all(), "a row is torn"
    assert ((least <= rows[:, 0]) & (rows[:, 0] <= most)).all(), "a row is too old or too new"


def kill_and_check(folder, delay_seconds):
    least, most = kill_a_trainer(folder, delay_seconds)
    with opened(folder) as cache:
        check_rows(cache.export_rows(range(KEYS)), least, most)


def stores_to_damage(folder, delay_seconds):
    """A store that was killed, the same once it was closed, and its checkpoint."""
    bounds = kill_a_trainer(folder / "killed", delay_seconds)
    shutil.copytree(folder / "killed", folder / "closed")
    with opened(folder / "closed") as cache:
        for step in cache.steps(map(batch, range(30))):
            step.update(np.full((100, 64), -1.0), lr=1)
        rows = cache.export_rows(range(KEYS))[:, 0]
        cache.checkpoint(folder / "checkpoint")
    return {
        folder / "killed": bounds,
        folder / "closed": (rows, rows),
        folder / "checkpoint": (rows, rows),
    }


def _change_a_byte(file, random):
    content = bytearray(file.read_bytes() or b"\0")
    content[random.integers(len(content))] ^= int(random.integers(1, 256))
    file.write_bytes(content)


def _cut_short(file, random):
    content = file.read_bytes()
    # As often near the end, where a cut looks most like a crash, as anywhere.
    lost = 1 + random.integers(min(len(content), random.choice([100, 2**30])) + 1)
    file.write_bytes(content[: max(len(content) - lost, 0)])


DAMAGES = {
    "changed": _change_a_byte,
    "short": _cut_short,
    "missing": lambda file, random: file.unlink(),
}


def files_of(store):
    return sorted(path.relative_to(store) for path in store.rglob("*") if path.is_file())


def damage_and_check(store, bounds, copy, file, damage, random):
    """The right rows, or an error that names the file with none deleted. Returns whether it was."""
    shutil.copytree(store, copy)
    DAMAGES[damage](copy / file, random)
    rows_files = {name for name in files_of(copy) if name.suffix in (".sst", ".log")}
    cache = None
    try:
        cache = opened(copy)
        check_rows(cache.export_rows(range(KEYS)), *bounds)
        return False
    except StoreError as error:
        assert Path(file).name in str(error), f"{file} was {damage}, and the error is: {error}"
        # A table file's blocks are checked only when they are read, after the logs are replaced.
        kept = {file} if file.suffix == ".sst" and cache else rows_files
        assert kept <= set(files_of(copy))
        return True
    finally:
        if cache:
            cache.abandon()
        shutil.rmtree(copy)


class Trainer:
    """Adds 1 to rows, and knows the least and the most that each may hold wherever it stops."""

    def __init__(self, cache, keys=60):
        self.cache = cache
        self.keys = np.arange(keys)
        self.least, self.most = np.zeros((2, keys))
        self._random = np.random.default_rng(0)
        cache.import_rows(self.keys, np.zeros((keys, 64)))

    def in_blocks(self):
        for keys in self._batches():
            with self.cache.prefetch(keys) as step:
                self.add_one(step, keys)

    def in_a_loop(self):
        batches = self._batches()
        for keys, step in zip(batches, self.cache.steps(batches, 1), strict=True):
            self.add_one(step, keys)

    def in_lookups(self):
        batches = self._batches()
        lookups = [self.cache.lookup(keys) for keys in batches]
        added = np.bincount(np.concatenate(batches), minlength=len(self.keys))
        self.most += added
        self.cache.update({lookup: -np.ones_like(lookup.values) for lookup in lookups}, lr=1)
        self.least += added

    def saving(self):
        self.cache.export_rows(self.keys)
        with self.cache.prefetch(self.keys) as step:
            self.add_one(step, self.keys)
            self.cache.flush()

    def importing(self):
        self.cache.release_steps()
        value = self.most.max() + 1
        self.most[:] = value
        self.cache.import_rows(self.keys, np.full((len(self.keys), 64), value))
        self.least[:] = value

    def add_one(self, step, keys):
        rows = step.lookup()
        self.most[keys] += 1
        step.update(-np.ones_like(rows), lr=1)
        self.least[keys] += 1

    def check(self):
        """Every finished update can be flushed, and the cache goes on."""
        saved = self.cache.export_rows(self.keys)
        check_rows(saved, self.least, self.most)
        with self.cache.prefetch(self.keys) as step:
            assert np.array_equal(step.lookup(), saved)
        assert step.stats.pinned_rows == len(self.keys)
        self.least, self.most = saved[:, 0].copy(), saved[:, 0].copy()

    def _batches(self):
        return [self._random.choice(self.keys, len(self.keys) // 2, False) for _ in range(2)]


def interrupt_and_check(trainer, work, delay_seconds):
    """A real signal, on the main thread."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    # Python swallows an interrupt that lands in a destructor, so the signal is repeated.
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: signal.setitimer(0, 1e-4)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay_seconds)
        while True:
            work()
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGALRM, before)
        sys.unraisablehook = hook
    trainer.check()


def fill_the_disk_and_check(folder, limit):
    in_a_process(
        folder,
        f"""
        cache.import_rows(range(5000), np.zeros((5000, 64)))
        truth = np.zeros(5000)
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, -1))
        with pytest.raises(WriteError):
            batches = np.arange(50_000).reshape(-1, 50) % 5000
            for keys, step in zip(batches, cache.steps(batches, 2)):
                step.update(np.full((50, 64), -1.0), lr=1)
                truth[keys] += 1
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, -1))
        for call in (lambda: cache.prefetch([1]), cache.flush, lambda: cache.prefetch([1])):
            with pytest.raises(WriteError):
                call()
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        with pytest.raises(WriteError):
            cache.prefetch([1])
        cache.flush()
        add_one(np.arange(200))
        truth[:200] += 1
        cache.close()
        with EmbeddingCache(sys.argv[1], dim=64, cache_rows=1) as cache:
            assert (cache.export_rows(range(5000)) == truth[:, None]).all()
        """,
    )
