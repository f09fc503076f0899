"""A calibrated profile against replays that calibration never saw. Nothing is fitted to them."""

import statistics

import sim
from bench.measuring import dlrm_ids, interleaved, timed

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
    report("calibrate", seconds["calibrate"], 60, seconds["calibrate"] / 60, at_most=1)
    trace = sim.read_trace(dlrm_ids(100, 256)[0], batch_size=256)
    errors = {"prefetch_duration_ms": [], "offload_efficiency": []}
    noise = {name: [] for name in errors}
    for options in CONFIGURATIONS:
        first, second = (
            sim.replay(trace, device=profile, store_dir=tmp_path, **options)
            .runs[0]
            .details.prediction
            for _ in range(2)
        )
        for name in errors:
            errors[name] += [first[name]["error"], second[name]["error"]]
            one, other = first[name]["measured"], second[name]["measured"]
            noise[name].append(abs(one - other) / (one if name.endswith("_ms") else 1))
    for name, target in (("prefetch_duration_ms", 0.2), ("offload_efficiency", 0.05)):
        sizes = [abs(error) for error in errors[name]]
        report(f"median error of {name}", None, None, statistics.median(sizes), at_most=target)
        for what, value in (
            ("the worst", max(sizes)),
            ("the median with its sign", statistics.median(errors[name])),
            ("between two replays of one setup", statistics.median(noise[name])),
        ):
            report(f"  {what}", None, None, value)
