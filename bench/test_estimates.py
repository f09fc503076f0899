"""Forecasts and samples against exact runs, and what they save."""

import time

import numpy as np
import pytest

import sim
from bench import laws
from bench.measuring import command, figure, interleaved, peak_anonymous_bytes, timed
from tests.support.traces import EIGHT, start_of

pytestmark = pytest.mark.long
GIB = 2**30


def outcomes(traces, part, shares=(1 / 4, 1 / 2, 1)):
    """For each trace and size: the error with a forecast and without, a hit, and the width."""
    found = []
    for _, trace in traces:
        sizes = [int(trace.distinct_rows * share) for share in shares]
        start = start_of(trace, int(trace.steps / part))
        runs = (
            sim.simulate(each, cache=sizes, job_steps=steps).runs
            for each, steps in ((trace, None), (start, trace.steps), (start, None))
        )
        for truth, forecast, plain in zip(*runs, strict=True):
            rates = [
                run.totals.unique_misses / run.totals.steps for run in (truth, forecast, plain)
            ]
            low, high = (
                forecast.to_dict()["forecast"][f"unique_misses_{end}"] for end in ("low", "high")
            )
            errors = [abs(rate / rates[0] - 1) for rate in rates[1:]]
            found.append([*errors, low <= truth.totals.unique_misses <= high, high / low])
    return np.array(found)


def test_forecast_accuracy(report, public_data):
    # Seeds that the method was not developed on.
    generated = np.vstack([outcomes(laws.generated(seed), 32) for seed in (101, 102)])
    real = outcomes(laws.real(public_data), 8)
    repeated = list(laws.repeated(101, public_data))
    early, late = (outcomes(repeated, 32 / n, (1 / 4, 1 / 2, 1, 1.4)) for n in (1.25, 3))
    for what, cases in (
        (f"{len(generated)} generated cases, from the first 1/32", generated),
        (f"{len(real)} real cases, from the first 1/8", real),
        (f"{len(early)} cases of 32 epochs, from the first 1.25", early),
        (f"{len(late)} cases of 32 epochs, from the first 3", late),
    ):
        errors, without = cases.T[:2]
        shares = np.median(without), np.mean(errors <= 0.25), errors.max(), np.median(errors)
        report(what, *(f"{share:.1%}" if share < 0.1 else f"{share:.0%}" for share in shares))
    both = np.vstack([generated, real])
    report("Cases in which the range held the truth", f"{both[:, 2].mean():.0%}")
    report("Real cases in which it did", f"{real[:, 2].mean():.0%}")
    report("Cases of epochs in which it did", f"{np.vstack([early, late])[:, 2].mean():.0%}")
    report("The range's high end over its low end, as a median", figure(np.median(both[:, 3])))


@pytest.fixture(scope="module")
def minutes(tmp_path_factory):
    """Two minutes of MLPerf's shape, at 100 ms a step."""
    path = tmp_path_factory.mktemp("minutes") / "dlrm.parquet"
    sim.generate(path, steps=1200, batch_size=8192)
    return path


def test_a_day_of_dlrm(report, minutes, big_parquet):
    day = "--job-length", "24h", "--step-time", "100ms"
    for what, line in {
        "A day in `simulate`": "simulate --cache 8GiB",
        "A day on `torchrec-ssd`, with 8 ranks and an L2": "simulate --cache 1GiB --l2 4GiB "
        "--ranks 8 --stack torchrec-ssd",
        "A day in `tune`": "tune --efficiency 0.95 --ssd-life 2y",
    }.items():
        name, *flags = line.split()
        command(name, big_parquet, *day, *flags)  # compiles
        started = time.perf_counter()
        peak = peak_anonymous_bytes(name, minutes, *day, *flags) / GIB
        report(what, f"{time.perf_counter() - started:.0f} s, {peak:.1f} GiB")


def test_sample_accuracy(report, minutes):
    whole, sample = (sim.read_trace(minutes, sample=rate) for rate in (None, "1/64"))
    sweep = {
        "policy": "fbgemm,lru,s3fifo",
        "cache": [120_000, 10**6, 4 * 10**6],
        "l2": [0, 2 * 10**6],
    }
    pairs = list(
        zip(*(sim.simulate(trace, **sweep).runs for trace in (whole, sample)), strict=True)
    )
    reads = max(abs(run.totals.rows_read / truth.totals.rows_read - 1) for truth, run in pairs)
    hits = max(abs(run.totals.hit_rate - truth.totals.hit_rate) for truth, run in pairs)
    report("The worst error of the rows read", f"{reads:.1%}")
    report("The worst error of the hit rate", f"{hits:.3f}")


def test_sample_speed(benchmark, report, minutes, tmp_path):
    sizes = ",".join(str(n * 200_000) for n in (1, 2, 3, 5, 8, 13, 21, 34))
    sweep = "--policy", ",".join(EIGHT), "--cache", sizes
    sim.convert(minutes, tmp_path / "sample", sample="1/64")
    sim.convert(minutes, tmp_path / "whole")
    command("simulate", tmp_path / "sample", *sweep)  # compiles
    sources = {
        "whole, from Parquet": [minutes],
        "from Parquet": [minutes, "--sample", "1/64"],
        "whole, prepared": [tmp_path / "whole"],
        "from the prepared trace": [tmp_path / "whole", "--sample", "1/64"],
        "from a prepared sample": [tmp_path / "sample"],
    }
    contestants = {
        name: timed(lambda s=source: command("simulate", *s, *sweep))
        for name, source in sources.items()
    }
    seconds = interleaved(benchmark, 1, **contestants)
    for name in (name for name in sources if "whole" not in name):
        peer = seconds["whole, from Parquet" if "Parquet" in name else "whole, prepared"]
        report(f"A sweep of 64 runs, {name}", f"{peer / seconds[name]:.0f} times as fast")
