"""Binary formats, several files, and the preparing pass."""

import gzip
import json
import pickle
import signal
import threading
import time
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sim
from sim.traces.formats.sheet import Batch, Sheet
from ssdcache import InputError
from tests.support.traces import FIXTURES, contents, keys_by_step, zipf_ids

TORCH = FIXTURES / "torch"
IDS = zipf_ids(0, 500, [10_000, 50, 3])


@pytest.mark.parametrize("batch_size", [1, 7, 64, 1000])
def test_preparing_equals_plain_python_across_batch_boundaries(batch_size, monkeypatch):
    monkeypatch.setattr("sim.traces.formats.sheet.BATCH_CELLS", 200)
    bases = np.cumsum([0, *(IDS.max(0) + 1)[:-1]])
    steps = [
        Counter((IDS[at : at + batch_size] + bases).T.ravel().tolist())
        for at in range(0, 500, batch_size)
    ]
    trace = sim.read_trace(IDS, batch_size=batch_size)
    assert keys_by_step(trace) == [list(step) for step in steps]
    assert trace.counts.tolist() == [count for step in steps for count in step.values()]
    assert sim.read_trace(IDS, batch_size=batch_size, max_steps=1).lookups == 3 * min(
        batch_size, 500
    )


def test_every_format_gives_the_same_trace(tmp_path):
    frame = pd.DataFrame(IDS, columns=["a", "b", "c"], index=np.arange(500)[::-1] ** 2)
    np.save(tmp_path / "day_0_sparse.npy", IDS)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(IDS.astype(">i4")))
    np.savez(tmp_path / "features.npz", **{"2": IDS[:, 2:], "0": IDS[:, :1], "1": IDS[:, 1]})
    np.savez_compressed(
        tmp_path / "offsets.npz",
        indices=IDS.T.ravel(),
        offsets=np.arange(1501),
        keys=["a", "b", "c"],
    )
    np.savez(
        tmp_path / "lengths.npz",
        values=IDS.T.ravel().astype(np.float32),
        lengths=np.ones((3, 500), np.int32),
    )
    frame.astype({"a": float, "b": np.uint8, "c": "category"}).to_parquet(
        tmp_path / "x.parquet.brotli", compression="brotli"
    )
    frame.astype(str).to_parquet(tmp_path / "text.parquet")
    frame.to_csv(tmp_path / "it's [a] *.csv")
    frame.to_json(tmp_path / "x.jsonl.gz", orient="records", lines=True)
    (tmp_path / "x.npy.gz").write_bytes(gzip.compress((tmp_path / "fortran.npy").read_bytes()))
    expected = contents(sim.read_trace(IDS, batch_size=32))
    for source in [*tmp_path.iterdir(), frame, IDS.tolist(), frame.to_dict("list")]:
        assert contents(sim.read_trace(source, batch_size=32)) == expected, source


def test_nested_parquet(tmp_path):
    table = pa.table(
        {
            "small": pa.array([[1, 2], None, [], [None, 2]], pa.list_(pa.uint16())),
            "large": pa.array([["x"], ["y", "x"], None, []], pa.large_list(pa.string())),
            "events": [[{"aid": 3, "ts": 1}], None, [None, {"aid": 4, "ts": 2}], []],
            "hashed": pa.array([2**63 + 1, None, 2**63 + 2, 5], pa.uint64()),
            "dense": [0.5, 0.25, 1.0, 0.1],
        }
    )
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=3)
    trace = sim.read_trace(tmp_path / "x.parquet", batch_size=1)
    assert keys_by_step(trace) == [[1, 2, 3, 8, 10], [4, 3], [9, 11], [2, 12]]
    assert trace.reading.left_out == {"events.ts": "times", "dense": "dense features"}


def test_files_are_one_trace_in_natural_order(tmp_path):
    for day in (10, 2, 1):
        np.save(tmp_path / f"day_{day}.npy", [day] * 3)
    (tmp_path / "_SUCCESS").touch()
    for source in (tmp_path, tmp_path / "day_*.npy", sorted(tmp_path.glob("*.npy"))):
        assert keys_by_step(sim.read_trace(source, batch_size=4)) == [[1, 2], [2, 10], [10]]


def test_steps_that_restart_in_each_file_are_not_guessed_at(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("step,item_id\n0,1\n1,2\n")
    with pytest.raises(InputError, match="--order-by step"):
        sim.read_trace(tmp_path)
    assert sim.read_trace(tmp_path, order_by="step").steps == 2


def test_ctrl_c_does_not_wait_for_a_sort_to_read_the_whole_trace():
    drawn = []

    def read(positions):
        for at in range(300):
            drawn.append(at)
            if at == 20:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.005)
            yield Batch(5000, [np.arange(5000)] * len(positions))

    sheet = Sheet(names=["time", "item_id"], read=read)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sim.read_trace(sheet, columns="item_id", order_by="time")
    finally:
        signal.signal(signal.SIGINT, before)
    assert 20 <= drawn[-1] < 299


def test_negative_hashed_ids_are_numbered_by_first_appearance():
    assert keys_by_step(sim.read_trace(np.array([9, -5, 9, -1], np.int32))) == [[0, 1, 2]]


def test_pruned_indices_are_skipped(tmp_path):
    np.savez(tmp_path / "x.npz", indices=[-1, 0, 5, -1], offsets=[0, 2, 4])
    trace = sim.read_trace(tmp_path / "x.npz", num_tables=1)
    assert (keys_by_step(trace), trace.skipped_lookups) == ([[0, 5]], 2)


@pytest.mark.parametrize("name", ["tiny_t3_bs4.pt", "tiny_t3_bs4.pt.gz", "extra_legacy.pt"])
def test_a_torch_tuple_is_sliced_into_steps(name):
    trace = sim.read_trace(TORCH / name, batch_size=2)
    assert keys_by_step(trace) == [[5, 9, 12_000_011, 13], [5, 0, 7, 9, 52, 13, 18]]
    assert trace.lookups == 12


def test_two_torch_files():
    files = [TORCH / "offsets.pt", TORCH / "indices.pt"]
    assert [t.lookups for t in sim.read_trace(files, num_tables=2).tables] == [4, 3]
    with pytest.raises(InputError, match="--num-tables"):
        sim.read_trace(files)


def test_torch_views_share_a_storage():
    from sim.traces.formats.torch_file import load_torch_file

    window, strided = load_torch_file(TORCH / "extra_views.pt")
    assert window.tolist() == list(range(102, 107))
    assert strided.tolist() == np.arange(100, 112).reshape(3, 4).T.tolist()


def test_a_torch_file_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps(Payload(), 2))
    with pytest.raises(InputError, match="no code is run"):
        sim.read_trace(tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"indices": [1, 2], "offsets": [0, 3]}, "do not add up"),
        ({"indices": [1, 2], "offsets": [0, 2, 1, 2]}, "negative length"),
        ({"indices": [1, 2], "offsets": [0, 1, 2], "lengths": [2, 0]}, "disagree"),
        ({"indices": [1.5], "lengths": [[1]]}, "fractional"),
        ({"a": [1, 2], "b": [1]}, "same number of samples"),
        ({"a": np.array([[1], [2, 3]], object)}, "pickled"),
        ({"a_id": [2.0**60]}, "too large"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, words):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(InputError, match=words):
        sim.read_trace(tmp_path / "x.npz")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.parquet", "prepared", "x.oracleGeneral"])
def test_a_file_cut_short_never_gives_a_result(tmp_path, name):
    path = tmp_path / name
    {
        "x.npy": lambda: np.save(path, IDS),
        "x.npz": lambda: np.savez(path, a=IDS),
        "x.parquet": lambda: pd.DataFrame(IDS).to_parquet(path),
        "prepared": lambda: sim.convert(IDS, path),
        "x.oracleGeneral": lambda: sim.convert(IDS, path, to="oracle-general"),
    }[name]()
    whole = path.read_bytes()
    for length in (5, 100, len(whole) // 48 * 24 + 1, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=name):
            sim.read_trace(path)


@pytest.mark.parametrize(
    "document",
    [
        "[items]\nfeatures = ['clicked', 'SEEN']\nheight = 100\ndim = "
        "16\n[user]\nheight = 10\ndim = 64\n",
        json.dumps(
            {
                "tables": [
                    {"name": "items", "features": ["clicked", "seen"], "height": 100, "dim": 16},
                    {"name": "user", "height": 10.0, "dim": 64},
                ]
            }
        ),
    ],
)
def test_features_share_a_table_and_mixed_dims_waste_padding(tmp_path, document):
    (tmp_path / "tables").write_text(document)
    trace = sim.read_trace(
        {"user": [1, 2], "seen": [[5, 6], [107]], "clicked": [6, 8]},
        tables=tmp_path / "tables",
        batch_size=1,
    )
    assert keys_by_step(trace) == [[6, 5, 101], [8, 7, 102]]
    [run] = sim.simulate(trace).runs
    assert (run.config.row_bytes, run.totals.padding_share) == (256, 0.5)


def test_a_file_larger_than_memory_streams(tmp_path):
    samples = 2 * psutil.virtual_memory().total // 8
    with (tmp_path / "sparse.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<i8", "fortran_order": False, "shape": (samples,)}
        )
        file.truncate(file.tell() + 8 * samples)
    assert sim.read_trace(tmp_path / "sparse.npy", max_steps=3).lookups == 3 * 1024
