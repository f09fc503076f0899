"""Folders as Spark, Hive, NVTabular and Hugging Face leave them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sim
from ssdcache import InputError
from tests.support.traces import contents, counts_by_table, keys_by_step

LOG = pa.table(
    {
        "step": [9, 9, 10, 10, 10],
        "table": list("ababb"),
        "id": [1, 1, 2, 1, 3],
        "rank": [1, 0] * 2 + [0],
    }
)


@pytest.mark.parametrize(
    "by", [["step"], ["table"], ["step", "table"], ["table", "step"], ["rank", "table", "step"]]
)
def test_partitions_are_columns(tmp_path, by):
    pq.write_to_dataset(LOG, tmp_path / "run=4", by)
    for source in (tmp_path / "run=4", tmp_path / "run=4/**/*.parquet"):
        trace = sim.read_trace(source)
        assert counts_by_table(trace) == {"a": (2, 2), "b": (3, 2)}
        assert (trace.step_lookups().tolist(), trace.reading.warnings) == ([2, 3], [])
    assert sim.read_trace(tmp_path / "run=4", max_steps=1).lookups == 2


def test_a_partition_may_be_a_feature(tmp_path):
    table = pa.table({"item_id": [1, 2, 2], "shop_id": ["a/b", None, "c"], "day": [0, 0, 1]})
    pq.write_to_dataset(
        table.append_column("split", [["train"] * 3]), tmp_path, ["split", "day", "shop_id"]
    )
    trace = sim.read_trace(tmp_path)
    assert counts_by_table(trace) == {"item_id": (3, 2), "shop_id": (2, 2)}
    assert list(trace.reading.left_out) == ["split", "day"]
    assert sim.read_trace(tmp_path, columns="shop_id", step_column="day").steps == 2


def test_folders_above_the_trace_are_no_columns(tmp_path):
    (folder := tmp_path / "shop=4").mkdir()
    for name in "ab":
        (folder / f"{name}.csv").write_text("item_id\n7\n")
    for source in (folder, folder / "a.csv", folder / "*.csv", sorted(folder.iterdir())):
        assert list(counts_by_table(sim.read_trace(source))) == ["item_id"]


def test_tables_in_folders_without_steps_get_a_warning(tmp_path):
    for table in "ab":
        (tmp_path / f"table={table}").mkdir()
        np.save(tmp_path / f"table={table}/ids.npy", [4, 5])
    trace = sim.read_trace(tmp_path)
    assert counts_by_table(trace) == {"a": (2, 2), "b": (2, 2)}
    assert "one after another" in trace.reading.warnings[0]


def test_steps_that_restart_in_each_epoch_are_not_merged(tmp_path):
    table = pa.table({"epoch": [0, 0, 1, 1], "step": [0, 1, 0, 1], "item_id": [1, 2, 3, 4]})
    pq.write_to_dataset(table, tmp_path, ["epoch", "step"])
    with pytest.raises(InputError, match="--order-by step"):
        sim.read_trace(tmp_path)


def test_side_files_are_no_data(tmp_path):
    pq.write_table(LOG, tmp_path / "part_0.parquet")
    for name in ("schema.pbtxt", "_SUCCESS", "_file_list.txt", ".part_0.parquet.crc", "vocab.json"):
        (tmp_path / name).write_text("{}")
    for source in (tmp_path, sorted(tmp_path.iterdir())):
        trace = sim.read_trace(source)
        assert contents(trace) == contents(sim.read_trace(LOG))
        assert len(trace.reading.files) == 1 and "passed over" in trace.reading.notes[0]
    (tmp_path / "more.csv").write_text("id\n1\n")
    with pytest.raises(InputError, match=r"more\.csv is csv"):
        sim.read_trace(tmp_path)


def test_empty_parts_and_schemas_beside_text(tmp_path):
    for name, text in {"part-0": "", "part-1.txt": "7\n", "schema.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    assert keys_by_step(sim.read_trace(tmp_path)) == [[7]]
