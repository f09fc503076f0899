"""What a user of the first release would notice: reads from the drive, and first runs."""

import os
import tempfile

import pytest

import sim
from bench.conftest import ROOT
from bench.measuring import command, interleaved, printed_by, timed


@pytest.mark.quick
def test_a_row_read_from_the_drive(benchmark, report, release, tmp_path):
    """Steps of 4,096 uniform keys from 256 MiB, with direct IO and the default settings."""
    program = (
        "import sim, numpy as np; ids = np.random.default_rng(0).integers(0, 2**19, 120 * 4096); "
        "print(sim.replay(ids, batch_size=4096, cache=8192, mode='infer', step_time='0ms', "
        f"store_size='256MiB', store_dir={str(tmp_path)!r}).runs[0].totals.read_us_per_row)"
    )
    ours, theirs = (printed_by(source, program) for source in (ROOT, release))
    us = interleaved(benchmark, 3, ours=ours, release=theirs)
    ratio = us["ours"] / us["release"]
    report("a row read from the drive", *us.values(), ratio, at_most=0.75, unit="us")


@pytest.mark.parametrize("name", ["demo", "simulate"])
def test_a_first_run(benchmark, report, release, tmp_path, name):
    """Nothing is compiled, but Python's own bytecode is, as it is after an install."""
    sim.generate(tmp_path / "trace.parquet")
    arguments = [name] if name == "demo" else [name, tmp_path / "trace.parquet"]

    def first_run(source):
        def run():
            with tempfile.TemporaryDirectory() as kernels:
                command(*arguments, cwd=source, env=os.environ | {"NUMBA_CACHE_DIR": kernels})

        run()
        return timed(run)

    seconds = interleaved(benchmark, 3, ours=first_run(ROOT), release=first_run(release))
    report(
        f"the first {name}", *seconds.values(), seconds["ours"] / seconds["release"], at_most=0.6
    )
