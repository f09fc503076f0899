"""The long form of the fault tests."""

import ctypes
import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest

from bench.measuring import figure, interleaved, timed
from ssdcache import EmbeddingCache
from tests.support import bulk_faults, faults

pytestmark = pytest.mark.long
TRIALS = 1000


def test_kills(benchmark, report, tmp_path):
    random = np.random.default_rng(0)

    def once():
        faults.kill_and_check(tmp_path / "store", 0.15 * random.random())
        shutil.rmtree(tmp_path / "store")

    benchmark.pedantic(once, rounds=TRIALS)
    report("The trainer is killed at a random moment", f"{TRIALS:,}")


def test_interrupts(benchmark, report, tmp_path):
    random = np.random.default_rng(0)
    with faults.opened(tmp_path) as cache:
        trainer = faults.Trainer(cache, 1000)
        trainer.saving()
        works = [trainer.in_blocks, trainer.in_a_loop, trainer.saving]
        benchmark.pedantic(
            lambda: faults.interrupt_and_check(
                trainer, random.choice(works), random.uniform(1e-5, 0.02)
            ),
            rounds=TRIALS,
        )
    report("It is interrupted at a random moment, as by Ctrl-C", f"{TRIALS:,}")


def test_damaged_files(benchmark, report, tmp_path):
    random, stores, refused = np.random.default_rng(0), {}, []
    for number in range(10):
        stores |= faults.stores_to_damage(tmp_path / str(number), 0.3 * random.random())

    def once():
        store = random.choice(list(stores))
        file, damage = random.choice(faults.files_of(store)), random.choice(list(faults.DAMAGES))
        refused.append(
            faults.damage_and_check(store, stores[store], tmp_path / "copy", file, damage, random)
        )

    benchmark.pedantic(once, rounds=TRIALS)
    what = "A random file of the store is changed, cut short or removed"
    report(what, f"{TRIALS:,}, of which {sum(refused)} were refused")


def test_full_disks(benchmark, report, tmp_path):
    random = np.random.default_rng(0)

    def once():
        faults.fill_the_disk_and_check(tmp_path / "store", int(random.integers(20_000, 900_000)))
        shutil.rmtree(tmp_path / "store")

    benchmark.pedantic(once, rounds=30)
    report("Writes hit a file-size limit of a random size", "30")


def test_faults_inside_bulk_work(benchmark, report, tmp_path):
    kinds, endings = bulk_faults.FAULTS[1:], Counter()

    def strike_all():
        for work in bulk_faults.WORKS:
            (tmp_path / work).mkdir()
            endings.update(bulk_faults.strike(tmp_path / work, work, kinds, trials=75))

    benchmark.pedantic(strike_all, rounds=1)
    # The number of calls varies a little, so a fault may be aimed past the last.
    missed = sum(
        endings[f"{fault}: returned, new"] for fault in ("kill", "interrupt", "manifest error")
    )
    assert endings.total() - missed >= TRIALS
    what = "A kill, an interrupt or an IO error strikes a restore, a checkpoint or an import"
    report(what, f"{endings.total() - missed:,}")


def gibibyte(folder):
    cache = EmbeddingCache(folder, dim=128, cache_rows=32)
    for start in range(0, 2**21, 2**17):
        cache.import_rows(np.arange(start, start + 2**17), np.ones((2**17, 128), np.float32))
    return cache


def test_the_time_of_a_restore(benchmark, report, tmp_path):
    def from_the_drive(read):
        for file in (tmp_path / "saved").rglob("*.sst"):
            with file.open() as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return timed(read)()

    def cat():
        files = (tmp_path / "saved").rglob("*.sst")
        subprocess.run(["cat", *files], stdout=subprocess.DEVNULL, check=True)

    with gibibyte(tmp_path / "rows") as cache:
        cache.checkpoint(tmp_path / "saved")
        seconds = interleaved(
            benchmark,
            3,
            restore=lambda: from_the_drive(lambda: cache.restore(tmp_path / "saved")),
            export=timed(lambda: sum(1 for _ in cache.export_all())),
            cat=lambda: from_the_drive(cat),
        )
    report("Restoring it", figure(seconds["restore"], "s"))
    report("Reading it with `export_all`", figure(seconds["export"], "s"))
    report("Reading its files with `cat`", figure(seconds["cat"], "s"))


def print_the_longest_pause(folder):
    """Of another thread, where hard links are refused."""

    def tick():
        while not done.wait(0.001):
            ticks.append(time.perf_counter())

    ctypes.CDLL(None).refuse_links(errno.EPERM)
    done, ticks = threading.Event(), []
    threading.Thread(target=tick).start()
    try:
        with gibibyte(f"{folder}/rows") as cache:
            cache.checkpoint(f"{folder}/saved")
            cache.restore(f"{folder}/saved")
    finally:
        done.set()
    print(np.diff(ticks).max())


def test_long_copies_let_other_threads_run(benchmark, report, tmp_path):
    code = f"from bench.test_faults import *; print_the_longest_pause({str(tmp_path)!r})"
    options = {"env": bulk_faults.preloading(tmp_path)}
    out = benchmark.pedantic(subprocess.check_output, [[sys.executable, "-c", code]], options)
    what = "The longest pause of another thread while it is imported, saved and restored by copying"
    report(what, figure(1e3 * float(out), "ms"))
