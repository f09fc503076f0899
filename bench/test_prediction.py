"""A calibrated profile against replays that nothing was fitted to: no profile, model or range."""

import math
import statistics

import numpy as np
import pytest

import sim
from bench.measuring import dlrm_ids, interleaved, timed

pytestmark = pytest.mark.long
# Calibration sees uniform keys, lru, lookahead:1, dims 128 and 32, and a 25 ms step.
SETUPS = [
    ("dlrm", {"cache": "8%", "prefetch": "lookahead:1", "step_time": "70ms"}),
    ("dlrm", {"cache": "25%", "prefetch": "none", "step_time": "25ms", "dim": 96}),
    ("dlrm", {"cache": "20%", "prefetch": "lookahead:3", "step_time": "20ms", "dim": 32}),
    ("dlrm", {"cache": "12%", "prefetch": "lookahead:2", "step_time": "35ms", "dim": 320}),
    ("dlrm", {"cache": "15%", "prefetch": "none", "step_time": "20ms", "mode": "infer"}),
    ("dlrm", {"cache": "15%", "step_time": "30ms", "stack": "torchrec-ssd"}),
    ("zipf", {"cache": "10%", "step_time": "15ms", "dim": 64, "optimizer": "adagrad"}),
    ("zipf", {"cache": "20%", "step_time": "40ms", "store_size": "256MiB"}),
    ("zipf", {"cache": "10%", "step_time": "10ms", "mode": "infer", "dim": 512}),
    ("zipf", {"cache": "30%", "prefetch": "lookahead:2", "step_time": "10ms", "mode": "infer"}),
]


def traces():
    random, height = np.random.default_rng(0), 2**19
    weights = np.arange(1, height + 1) ** -0.8
    ids = random.permutation(height)[random.choice(height, 120_000, p=weights / weights.sum())]
    return {
        "dlrm": sim.read_trace(dlrm_ids(100, 192)[0], batch_size=192),
        "zipf": sim.read_trace(ids, batch_size=800),
    }


def test_prediction_error(benchmark, report, tmp_path):
    profile, read = tmp_path / "drive.toml", traces()
    seconds = interleaved(
        benchmark, 1, calibrate=timed(lambda: sim.calibrate(profile, store_dir=tmp_path))
    )
    report("`calibrate`", f"{seconds['calibrate']:.0f} s")
    # A setup's two replays are over a minute apart, so that the disk has time to drift.
    rounds = [
        [
            sim.replay(read[name], device=profile, store_dir=tmp_path, **options).runs[0]
            for name, options in SETUPS
        ]
        for _ in range(2)
    ]
    for name, what, style in (
        ("offload_efficiency", "The efficiency", ".3f"),
        ("prefetch_duration_ms", "The mean duration of a prefetch", ".0%"),
    ):
        pairs = [[run.replay.prediction[name] for run in two] for two in zip(*rounds, strict=True)]
        errors = [each.error for pair in pairs for each in pair]
        apart = [
            abs(one.measured - other.measured) / (one.measured if name.endswith("_ms") else 1)
            for one, other in pairs
        ]
        sizes = list(map(abs, errors))
        report(
            what,
            format(statistics.median(apart), style),
            format(statistics.median(errors), f"+{style}"),
            format(max(sizes), style),
            format(statistics.median(sizes), style),
        )
    # Each of two replays has its own drift, and independent errors add as squares.
    drift = statistics.median(apart) / math.sqrt(2)
    report("The drift: the error that a perfect prediction would still have", f"{drift:.0%}")
    rest = [abs(2 * one.predicted / (one.measured + other.measured) - 1) for one, other in pairs]
    report("The prediction against the mean of both replays", f"{statistics.median(rest):.0%}")
    held = sum(each.low <= each.measured <= each.high for pair in pairs for each in pair)
    report("Replays within the predicted range", f"{held} of {len(errors)}")
    busy = sum(bool(run.totals.busy_cores) for runs in rounds for run in runs)
    report("Replays that warned of a busy machine", f"{busy} of {len(errors)}")
