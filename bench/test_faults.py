"""The long form of the fault tests."""

import shutil

import numpy as np
import pytest

from tests.library.crashing import kill_and_check
from tests.library.test_faults import damage_and_check, fill_the_disk_and_check

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("what", "times", "trial"),
    [
        (
            "kills at a random moment",
            200,
            lambda folder, random: kill_and_check(folder, 0.3 * random.random()),
        ),
        (
            "file-size limits of a random size",
            30,
            lambda folder, random: fill_the_disk_and_check(
                folder, int(random.integers(20_000, 900_000))
            ),
        ),
        ("stores with a random byte damaged", 300, damage_and_check),
    ],
    ids=["kill", "full", "damage"],
)
def test_many_faults(benchmark, report, tmp_path, what, times, trial):
    random = np.random.default_rng(0)

    def once():
        trial(tmp_path / "store", random)
        shutil.rmtree(tmp_path / "store")

    benchmark.pedantic(once, rounds=times)
    report(f"{what}, with no wrong row", times, None, None, unit="trials")
