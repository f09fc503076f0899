"""Forecasts and samples against exact runs, and what they save."""

import time

import numpy as np
import pytest

import sim
from bench import laws
from bench.conftest import ROOT
from bench.measuring import command, interleaved, peak_anonymous_bytes, timed, warm_seconds
from tests.support.traces import EIGHT, start_of

GIB = 2**30


def outcomes(traces, part):
    """For each trace and size: the error with a forecast and without, a hit, and the width."""
    found = []
    for _, trace in traces:
        sizes = [trace.distinct_rows // n for n in (4, 2, 1)]
        start = start_of(trace, trace.steps // part)
        runs = (
            sim.simulate(each, cache=sizes, job_steps=steps).runs
            for each, steps in ((trace, None), (start, trace.steps), (start, None))
        )
        for truth, forecast, plain in zip(*runs, strict=True):
            rates = [
                run.totals.unique_misses / run.totals.steps for run in (truth, forecast, plain)
            ]
            low, high = (
                forecast.details.forecast[f"unique_misses_{end}"] for end in ("low", "high")
            )
            errors = [abs(rate / rates[0] - 1) for rate in rates[1:]]
            found.append([*errors, low <= truth.totals.unique_misses <= high, high / low])
    return np.array(found)


def test_forecast_accuracy(report, public_data):
    # Seeds that the method was not developed on.
    generated = np.vstack([outcomes(laws.generated(seed), 32) for seed in (101, 102)])
    real = outcomes(laws.real(public_data), 8)
    both, errors = np.vstack([generated, real]), generated[:, 0]
    for what, value, target in (
        ("generated, from 1/32: median error", np.median(errors), {"at_most": 0.1}),
        ("generated, from 1/32: worst error", errors.max(), {"at_most": 0.25}),
        ("generated: share of cases within 25%", np.mean(errors <= 0.25), {}),
        ("generated: median error without a forecast", np.median(generated[:, 1]), {}),
        (
            "real, from 1/8: median error",
            np.median(real[:, 0]),
            {"at_most": np.median(real[:, 1]) / 2},
        ),
        ("real, from 1/8: worst error", real[:, 0].max(), {"at_most": real[:, 1].max() / 2}),
        ("the range covers the truth", both[:, 2].mean(), {"at_least": 0.8}),
        ("the range covers the truth, real only", real[:, 2].mean(), {}),
        ("the range's median width", np.median(both[:, 3]), {"at_most": 2}),
    ):
        report(f"forecast, {what}", None, None, value, noise=0, **target)


@pytest.fixture(scope="module")
def minutes(tmp_path_factory):
    """Two minutes of MLPerf's shape, at 100 ms a step."""
    path = tmp_path_factory.mktemp("minutes") / "dlrm.parquet"
    sim.generate(path, steps=1200, batch_size=8192)
    return path


def test_a_day_of_dlrm(report, minutes, big_parquet):
    day = "--job-length", "24h", "--step-time", "100ms"
    for limit, name, *flags in (
        (60, "simulate", "--cache", "8GiB"),
        (
            60,
            "simulate",
            "--cache",
            "1GiB",
            "--l2",
            "4GiB",
            "--ranks",
            8,
            "--stack",
            "torchrec-ssd",
        ),
        (300, "tune", "--efficiency", 0.95, "--ssd-life", "2y"),
    ):
        command(name, big_parquet, *day, *flags)  # compiles
        started = time.perf_counter()
        peak = peak_anonymous_bytes(name, minutes, *day, *flags) / GIB
        seconds, what = time.perf_counter() - started, f"a day: {name} {' '.join(map(str, flags))}"
        report(what, seconds, limit, seconds / limit, at_most=1)
        report("its peak memory", peak, 4, peak / 4, at_most=1, unit="GiB")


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
    report("a sample of 1/64: worst error of rows read", None, None, reads, at_most=0.02, noise=0)
    report("a sample of 1/64: worst error of the hit rate", None, None, hits, at_most=0.01, noise=0)


@pytest.mark.long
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
        report(f"64 runs at 1/64, {name}", seconds[name], peer, peer / seconds[name], at_least=30)


@pytest.mark.parametrize("target", ["hit_rate=0.45", "efficiency=0.6", "ssd_life='150d'"])
def test_tune_against_the_release(benchmark, report, release, big_parquet, tmp_path, target):
    """With a profile, since the release models a class of drive differently."""
    (tmp_path / "drive.toml").write_text(
        'read_iops = 400_000\ncapacity = "7.68TB"\ndwpd = 1\nwarranty_years = 5\n'
        "write_amplification = 3\n"
    )
    setup = f"trace = sim.read_trace({str(big_parquet)!r})"
    options = f"{target}, step_time='60ms', device={str(tmp_path / 'drive.toml')!r}"
    statement = f"sim.tune(trace, {options}).recommendation.config"
    ours, theirs = (warm_seconds(source, setup, statement) for source in (ROOT, release))
    seconds = interleaved(benchmark, 3, ours=ours, release=theirs)
    report(f"tune {target}", *seconds.values(), seconds["release"] / seconds["ours"], at_least=3)
