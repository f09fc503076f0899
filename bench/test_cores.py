"""How whole commands spread over cores, and what that implies for more of them."""

import os
from functools import partial

import pytest

import sim
from bench.measuring import command, figure, interleaved, on_one_core, timed

pytestmark = pytest.mark.long
PROJECTED_CORES = 16
TUNE = "--stack torchrec-ssd --ranks 8 --efficiency 0.95 --job-length 24h --step-time 20ms"
COMMANDS = {
    "`convert`, from Parquet": "convert {0}/trace.parquet --out {0}/whole.npz",
    "`convert --sample 1/64`": "convert {0}/trace.parquet --out {0}/some.npz --sample 1/64",
    "`simulate`, from Parquet": "simulate {0}/trace.parquet",
    "`tune` for a day on `torchrec-ssd` and 8 ranks": "tune {0}/trace.parquet " + TUNE,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cores")
    sim.generate(folder / "trace.parquet", steps=400, batch_size=8192)
    return folder


@pytest.mark.parametrize("what", COMMANDS)
def test_the_serial_share(benchmark, report, folder, what):
    cores, busy = len(os.sched_getaffinity(0)), []
    if cores == 1:
        pytest.skip("it takes two cores to find a serial share")
    run = timed(partial(command, *(word.format(folder) for word in COMMANDS[what].split())))

    def on_all():
        before, seconds = os.times(), run()
        busy.append((sum(os.times()[2:4]) - sum(before[2:4])) / seconds)  # of child processes
        return seconds

    run()
    seconds = interleaved(benchmark, 2, one=on_one_core(run), all=on_all)
    # Amdahl's law, through these two points.
    serial = min(max((cores * seconds["all"] / seconds["one"] - 1) / (cores - 1), 0), 1)
    projected = seconds["one"] * (serial + (1 - serial) / PROJECTED_CORES)
    times = (figure(each, "s") for each in seconds.values())
    report(what, *times, f"{sum(busy) / len(busy):.1f}", f"{serial:.0%}", figure(projected, "s"))
