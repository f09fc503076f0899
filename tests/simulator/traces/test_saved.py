"""Traces that we write: prepared, exported, generated and recorded."""

import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import sim
from ssdcache import InputError, StateError, TraceRecorder
from tests.support.traces import FIXTURES, contents, keys_by_step, zipf_ids


def test_a_prepared_trace_is_the_same_and_is_fixed(tmp_path):
    original = sim.convert(
        zipf_ids(0, 900, [500, 9]), tmp_path / "t", batch_size=50, table_rows=[500, 9]
    )
    opened = sim.read_trace(tmp_path / "t")
    assert contents(opened) == contents(original) and opened.tables == original.tables
    assert opened.rows.ctypes.data % 64 == 0 and not opened.rows.flags.owndata
    assert np.array_equal(np.load(tmp_path / "t")["keys"], original.keys)
    with pytest.raises(InputError, match="--max-steps cannot apply"):
        sim.simulate(tmp_path / "t", max_steps=10)
    with pytest.raises(InputError, match="one of the inputs"):
        sim.convert(tmp_path / "t", tmp_path / "t")
    damaged = bytearray((tmp_path / "t").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    (tmp_path / "t").write_bytes(damaged)
    with pytest.raises(InputError, match="checksum"):
        sim.read_trace(tmp_path / "t")


@pytest.mark.parametrize("name", ["trace-format-1.npz", "recording-format-1"])
def test_format_1_opens_whole(name):
    trace = sim.read_trace(FIXTURES / name)
    assert contents(trace) == ([[1, 2, 15], [2, 3, 15, 16]], [1, 1, 2, 1, 1, 1, 1], [4, 4])
    assert [(t.name, t.height, t.dim) for t in trace.tables] == [("user", 10, 8), ("item", 20, 16)]
    assert (trace.step_time_ms, trace.samples) == (40, 4)


def test_oracle_general_out_and_in(tmp_path):
    sim.convert(
        np.array([1, 2, 3, 1, 2, 3]),
        tmp_path / "t.oracleGeneral",
        to="oracle-general",
        batch_size=1,
    )
    records = np.fromfile(tmp_path / "t.oracleGeneral", "<u4, <u8, <u4, <i8").tolist()
    assert records == [
        (0, 1, 1, 4),
        (1, 2, 1, 5),
        (2, 3, 1, 6),
        (3, 1, 1, -1),
        (4, 2, 1, -1),
        (5, 3, 1, -1),
    ]
    assert keys_by_step(sim.read_trace(tmp_path / "t.oracleGeneral", batch_size=2)) == [
        [1, 2],
        [3, 1],
        [2, 3],
    ]


@pytest.fixture
def generated(tmp_path):
    def run(**options):
        sim.generate(tmp_path / "made.parquet", **options)
        return tmp_path / "made.parquet"

    return run


@pytest.mark.parametrize("skew", [0, 1, 1.05, 2.5])
def test_generated_ids_follow_zipfs_law(generated, skew):
    ids = pq.read_table(generated(table_rows=20, skew=skew, steps=100, batch_size=2000))[
        "C1"
    ].to_numpy()
    expected = np.arange(1, 21) ** -float(skew)
    assert np.sort(np.bincount(ids))[::-1] / len(ids) == pytest.approx(
        expected / expected.sum(), abs=0.003
    )


def test_generation_is_seeded_and_has_the_presets(generated):
    one, again, other = (
        contents(sim.read_trace(generated(steps=2, batch_size=8, seed=seed))) for seed in (1, 1, 2)
    )
    assert one == again != other
    trace = sim.read_trace(generated(preset="mlperf-multi-hot", steps=3, batch_size=8))
    assert (trace.steps, trace.lookups, trace.declared_rows) == (3, 3 * 8 * 214, 204_184_588)


def test_inspect_sees_drift_and_a_shift(generated):
    still, drifting, shifted = (
        sim.inspect(generated(table_rows=10**6, skew=1.2, steps=80, **options)).tables[0][
            "hot_set_drift"
        ]
        for options in ({}, {"drift": 1}, {"shift_at": 40})
    )
    assert still < 0.02 and drifting > 0.5 and shifted > 0.99


def test_inspect_figures():
    found = sim.inspect({"item_id": [[1, 1], [1, 2], [1], [1, 3, 4]]}, batch_size=1)
    names = (
        "pooling_factor",
        "distinct_rows_per_step",
        "hottest_1pct_share",
        "rows_seen_once",
        "new_row_rate",
    )
    assert [found.tables[0][name] for name in names] == [2, 7 / 4, 5 / 8, 3, 2 / 3]
    assert "Too short" in found.verdict and "runs" not in found.to_dict()
    assert sim.inspect(np.arange(1000), batch_size=10).totals["sizable_cache_rows"] == 400


def test_generation_from_a_tbe_data_config(generated, tmp_path):
    config = {
        "T": 2,
        "E": 1000,
        "D": 32,
        "Es": [1000, 70],
        "mixed_dim": False,
        "weighted": False,
        "batch_params": {"B": 500},
    }
    config["indices_params"] = {"heavy_hitters": [0.3, 0.1], "zipf_q": 0.5, "zipf_s": 1.1}
    config["pooling_params"] = {"L": 4, "sigma_L": 1, "length_distribution": "normal", "Ls": None}
    (tmp_path / "tbe.json").write_text(json.dumps(config))
    path = generated(config=tmp_path / "tbe.json", steps=40)
    tables = sim.inspect(path).tables
    assert [(t["height"], t["dim"], round(t["pooling_factor"], 1)) for t in tables] == [
        (1000, 32, 3.5),
        (70, 32, 3.5),
    ]
    ids = pq.read_table(path)["T0"].combine_chunks().flatten().to_numpy()
    tail = (np.arange(2, 1000) + 0.5) ** -1.1
    assert np.bincount(ids)[:3] / len(ids) == pytest.approx(
        [0.3, 0.1, 0.6 * tail[0] / tail.sum()], abs=0.005
    )


@pytest.mark.parametrize(
    ("pooling", "lengths"),
    [
        ({"L": 2, "sigma_L": 5, "length_distribution": "uniform"}, {2, 3, 4, 5}),
        ({"L": 1, "sigma_L": 1, "length_distribution": "uniform"}, {1}),
        ({"L": 3, "sigma_L": None, "length_distribution": "uniform"}, {3}),
        ({"L": 9, "sigma_L": 4, "length_distribution": "normal", "Ls": [2.9]}, {2}),
        ({"L": 5, "sigma_L": 0.01, "length_distribution": "normal"}, {4, 5}),
    ],
)
def test_a_tbe_data_config_gives_the_lengths_that_fbgemm_draws(
    generated, tmp_path, pooling, lengths
):
    config = {"T": 1, "E": 100, "D": 4, "batch_params": {"B": 200}, "pooling_params": pooling}
    config["indices_params"] = {"heavy_hitters": [], "zipf_q": 1, "zipf_s": 1}
    (tmp_path / "tbe.json").write_text(json.dumps(config))
    bags = pq.read_table(generated(config=tmp_path / "tbe.json", steps=1))["T0"].to_pylist()
    assert set(map(len, bags)) == lengths


class Jagged:
    """What a KeyedJaggedTensor offers."""

    def keys(self):
        return ["user", "item"]

    def values(self):
        return np.array([1, 2, 5, 5, 6], np.int32)

    def lengths(self):
        return np.array([1, 1, 2, 1])


def test_every_kind_of_batch_is_recorded_and_copied(tmp_path):
    matrix = np.array([[1, 5], [2, 6]])
    with TraceRecorder(tmp_path, heights={"user": 10, "item": 10}) as recorder:
        recorder.record(Jagged())
        recorder.record({"item": [5, 6], "user": [[1], [2]]})
        recorder.record([1, 2, 5, 6], [0, 1, 2, 2, 4])
        recorder.record(matrix)
        matrix[:] = 0
        for bad in ({"user": [0.5]}, np.zeros((2, 3), int)):
            with pytest.raises(InputError):
                recorder.record(bad)
    with pytest.raises(StateError):
        recorder.record(matrix)
    with pytest.raises(InputError, match="exists"):
        TraceRecorder(tmp_path)
    trace = sim.read_trace(tmp_path)
    assert keys_by_step(trace) == [[1, 2, 15, 16]] * 4
    assert sim.simulate(trace).runs[0].config.step_time_basis == "recorded"


def test_ranks_merge_by_step_and_a_missing_one_is_refused(tmp_path):
    for rank in range(3):
        with TraceRecorder(tmp_path, rank=rank, world_size=3) as recorder:
            for step in range(2):
                recorder.record(
                    {"item": [10 * step + rank]}, step=100 + step, step_time_ms=5 + rank
                )
    trace = sim.read_trace(tmp_path)
    assert (keys_by_step(trace), trace.step_time_ms) == ([[0, 1, 2], [10, 11, 12]], 7)
    (tmp_path / "rank-1.arrows").unlink()
    with pytest.raises(InputError, match="rank 1"):
        sim.read_trace(tmp_path)


def test_a_job_that_dies_leaves_its_steps(tmp_path):
    code = (
        "import os, sys, ssdcache; r = ssdcache.TraceRecorder(sys.argv[1])\n"
        "for step in range(5): r.record({'item': [step] * 100})\n"
        "assert 'pandas' not in sys.modules; os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -9
    assert sim.read_trace(tmp_path).steps == 5
    file = tmp_path / "rank-0.arrows"
    file.write_bytes(file.read_bytes()[:-100])
    trace = sim.read_trace(tmp_path)
    assert trace.steps == 4 and "unfinished" in trace.reading.warnings[0]
