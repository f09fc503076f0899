"""Real jobs that are starved in one way each: does `diagnose` name it, and does its remedy help?"""

import numpy as np
import pytest

from bench.measuring import interleaved
from ssdcache import StoreSettings
from ssdcache.store.settings import MIN_WRITE_BUFFER_BYTES
from tests.support.starved import diagnosed_job

ROWS = 40_000
USUAL = {"steps": 120, "rows": ROWS, "cache_rows": 30_000, "stored": ROWS, "step_ms": 3, "dim": 128}
# Rows that were never stored cost no read, and each has to be written.
NEW_ROWS = {"rows": 10**9, "stored": 0, "cache_rows": 8000, "steps": 60, "dim": 512}
# Each with its cause, what starves the job, and the remedy.
CASES = {
    "An L1 of a tenth of the rows": ("too_small", {"cache_rows": 4000}, {"cache_rows": 48_000}),
    "An L1 below a step's rows": ("conflict_misses", {"cache_rows": 512, "rows": 5000}, {}),
    "A cold start": ("not_yet_full", {"cache_rows": 48_000, "steps": 30}, {"steps": 300}),
    "Reads of 1 MiB for each row": (
        "reads",
        {"store": StoreSettings(block_bytes=2**20), "steps": 300, "dim": 512},
        {"l2_rows": ROWS},
    ),
    "The smallest memtables": (
        "write_backs",
        {"store": StoreSettings(write_buffer_bytes=MIN_WRITE_BUFFER_BYTES)} | NEW_ROWS,
        {"store": StoreSettings()},
    ),
}


@pytest.mark.parametrize("what", CASES)
def test_a_starved_job(benchmark, report, tmp_path, what):
    cause, starving, remedy = CASES[what]
    found = {}

    def run(name, steps, rows, **options):
        batches = np.random.default_rng(0).integers(0, rows, (steps, 1000))
        found[name] = diagnosed_job(tmp_path / name, batches, policy="fbgemm", **options)
        return found[name].recent.stall_ms

    def cured():
        words = found["starved"].remedies[0].replace(",", "").split()
        named = {"cache_rows": int(words[-2])} if cause == "conflict_misses" else {}
        return run("cured", **USUAL | starving | remedy | named)

    waits = interleaved(
        benchmark, 1, starved=lambda: run("starved", **USUAL | starving), cured=cured
    )
    report(what, f"`{found['starved'].cause}`", *(f"{waits[name]:.2f}" for name in found))
    assert found["starved"].cause == cause and waits["cured"] < waits["starved"]
