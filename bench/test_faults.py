"""The long form of the fault tests."""

import shutil

import numpy as np
import pytest

from tests.support import faults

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
