"""A calibrated profile against replays that calibration never saw. Nothing is fitted to them."""

import statistics

import pytest

import sim
from bench.measuring import dlrm_ids, interleaved, timed

pytestmark = pytest.mark.long
# Calibration sees uniform keys, lru, lookahead:1, dims 128 and 32, and a 25 ms step.
CONFIGURATIONS = [
    {"cache": "5%", "prefetch": "lookahead:1", "step_time": "60ms"},
    {"cache": "30%", "prefetch": "none", "step_time": "20ms"},
    {"cache": "15%", "prefetch": "lookahead:4", "step_time": "30ms", "dim": 64},
    {"cache": "10%", "prefetch": "lookahead:2", "step_time": "40ms", "dim": 256},
    {"cache": "10%", "prefetch": "none", "step_time": "50ms", "mode": "infer"},
    {"cache": "40%", "prefetch": "lookahead:2", "step_time": "15ms", "mode": "infer", "dim": 64},
]


def test_prediction_error(benchmark, report, tmp_path):
    profile = tmp_path / "drive.toml"
    seconds = interleaved(
        benchmark, 1, calibrate=timed(lambda: sim.calibrate(profile, store_dir=tmp_path))
    )
    report("`calibrate`", f"{seconds['calibrate']:.0f} s")
    trace = sim.read_trace(dlrm_ids(100, 256)[0], batch_size=256)
    errors = {"prefetch_duration_ms": [], "offload_efficiency": []}
    noise = {name: [] for name in errors}
    for options in CONFIGURATIONS:
        first, second = (
            sim.replay(trace, device=profile, store_dir=tmp_path, **options)
            .runs[0]
            .to_dict()["prediction"]
            for _ in range(2)
        )
        for name in errors:
            errors[name] += [first[name]["error"], second[name]["error"]]
            one, other = first[name]["measured"], second[name]["measured"]
            noise[name].append(abs(one - other) / (one if name.endswith("_ms") else 1))
    for name, what, style in (
        ("prefetch_duration_ms", "The mean duration of a prefetch", ".0%"),
        ("offload_efficiency", "The efficiency", ".3f"),
    ):
        sizes = [abs(error) for error in errors[name]]
        report(
            what,
            format(statistics.median(noise[name]), style),
            format(statistics.median(errors[name]), f"+{style}"),
            format(max(sizes), style),
            format(statistics.median(sizes), style),
        )
