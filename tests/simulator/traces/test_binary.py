"""Arrow, ORC, saved jagged tensors, and the files that are refused by name."""

import gzip
import io
import json
import pickle
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import orc

import sim
from ssdcache import InputError
from tests.support.traces import contents, counts_by_table, keys_by_step

TABLE = pa.table(
    {
        "user_id": ["u1", "u2", None, "u1"],
        "price": [0.5, 1.5, 2.5, 0.25],
        "events": [[{"aid": 4}, {"aid": 6}], [], None, [{"aid": 4}]],
    }
)


def arrow_bytes(new_writer, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(sink := io.BytesIO(), TABLE.schema, options=options) as writer:
        writer.write_table(TABLE, max_chunksize=3)
    return sink.getvalue()


def orc_bytes():
    orc.write_table(TABLE, sink := io.BytesIO())
    return sink.getvalue()


FORMS = {
    "file": lambda: arrow_bytes(pa.ipc.new_file),
    "feather": lambda: arrow_bytes(pa.ipc.new_file, "lz4"),
    "stream": lambda: arrow_bytes(pa.ipc.new_stream),
    "zipped stream": lambda: gzip.compress(arrow_bytes(pa.ipc.new_stream)),
    "orc": orc_bytes,
    "json array": lambda: json.dumps(TABLE.to_pylist(), indent=2).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_tables_are_read_whole_or_not_at_all(read, form):
    data = FORMS[form]()
    assert keys_by_step(read(data, "part")) == [[0, 1, 6, 8], [0, 6]]
    assert keys_by_step(read(data, "part", columns="events.aid,user_id")) == [[4, 6, 7, 8], [4, 7]]
    with pytest.raises(InputError, match="part"):
        read(data[:-30], "part")


def test_text_that_begins_like_orc_is_text(read):
    assert read("ORC\tuser_id\n1\t2\n").lookups == 2


def tar_bytes():
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("day_0"))
    return sink.getvalue()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"c" * 64 + b"\nsize 9\n"
RECORD = struct.pack("<QI", 4, 0xA1B2C3D4) + b"\n\x02\n\0" + b"\x91\x92\x93\x94"


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        *((name, POINTER, "git lfs pull") for name in ("a.csv", "a.pt.gz", "a.zip", "a.parquet")),
        ("part-0", RECORD, "TFRecord"),
        ("a.tfrecord.gz", gzip.compress(RECORD, mtime=0), "TFRecord"),
        ("a.bin", b"\x89HDF\r\n\x1a\n" + bytes(16), "HDF5"),
        ("a.pkl", pickle.dumps([1, 2]), "pickle"),
        ("a.tar.gz", tar_bytes(), "tar archive"),
        ("a.dat", np.arange(100).tobytes(), "binary data"),
        ("a.dat", np.random.default_rng(0).bytes(999), "binary data"),
        ("a.json", b"[1, 2, 3]", "JSON object"),
        ("a.json", b'{\n "a": 1\n}\n', "one whole object"),
        ("a.jsonl", b'{"a":1}\n\n{"a":1,}x\n{"a":2}\n', "line 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named(read, name, data, words):
    with pytest.raises(InputError, match=words) as refusal:
        read(data, name)
    assert "--encoding" not in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_is_told_its_encoding(read, encoding):
    data = "item_id\n7\n".encode(encoding)
    with pytest.raises(InputError, match=f"--encoding {encoding}$"):
        read(data)
    assert keys_by_step(read(data, encoding=encoding)) == [[7]]


@pytest.mark.parametrize(
    "strides",
    [
        {"stride_per_key_per_rank": [[1, 1], [3, 1]]},
        {"stride_per_key": [2, 4]},
        {"_stride_per_key_per_rank": torch.tensor([[2], [4]])},
    ],
)
def test_variable_batches(tmp_path, strides):
    values, lengths = torch.tensor([3, 4, 3, 0, 1, 2, 1]), torch.tensor([2, 1, 1, 1, 0, 2])
    batch = {"keys": ["user", "item"], "values": values, "lengths": lengths, **strides}
    torch.save(batch, tmp_path / "x.pt")
    np.savez(
        tmp_path / "x.npz",
        weights=None,
        **{k: np.array(v if isinstance(v, list) else v.numpy()) for k, v in batch.items()},
    )
    for path in tmp_path.iterdir():
        assert counts_by_table(sim.read_trace(path)) == {"user": (3, 2), "item": (4, 3)}
        assert keys_by_step(sim.read_trace(path, batch_size=2)) == [[3, 4, 5, 6], [3, 7, 6]]


def test_the_fields_of_a_real_keyed_jagged_tensor(tmp_path):
    from torchrec import KeyedJaggedTensor

    batch = KeyedJaggedTensor(
        ["user", "item"],
        torch.tensor([3, 3, 4, 5]),
        lengths=torch.ones(4, dtype=torch.int32),
        stride_per_key_per_rank=[[1], [3]],
    )
    torch.save(vars(batch), tmp_path / "x.pt")
    assert counts_by_table(sim.read_trace(tmp_path / "x.pt")) == {"user": (1, 1), "item": (3, 3)}
    torch.save(batch, tmp_path / "x.pt")
    with pytest.raises(InputError, match="Save a dict of tensors"):
        sim.read_trace(tmp_path / "x.pt")


@pytest.mark.parametrize("lengths", [[2, 1, 0, 2], [2, 1, 2, 0]])
@pytest.mark.parametrize("told", [{"keys": ["a", "b"]}, {"stride": 2}])
def test_offsets_without_their_closing_entry(tmp_path, lengths, told):
    arrays, offsets = {"indices": [1, 2, 3, 1, 5], **told}, np.cumsum([0, *lengths])
    np.savez(tmp_path / "whole.npz", offsets=offsets, **arrays)
    np.savez(tmp_path / "open.npz", offsets=offsets[:-1], **arrays)
    np.savez(tmp_path / "both.npz", offsets=offsets[:-1], lengths=lengths, **arrays)
    whole, open_, both = (
        sim.read_trace(tmp_path / f"{name}.npz", batch_size=1) for name in ("whole", "open", "both")
    )
    assert contents(whole) == contents(open_) == contents(both)
    assert "closing entry" in open_.reading.warnings[0] and not both.reading.warnings


def test_batch_sizes_that_miss_the_bags_are_refused(tmp_path):
    np.savez(tmp_path / "x.npz", values=[1, 2], lengths=[1, 1], stride_per_key=[1, 2])
    with pytest.raises(InputError, match="batch sizes add up to 3"):
        sim.read_trace(tmp_path / "x.npz")


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64, torch.bfloat16])
def test_torch_files_with_newer_types_and_dots_in_their_names(tmp_path, dtype):
    indices = torch.tensor([9, 200, 7, 200]).to(dtype)[1:]
    weights = torch.full((3,), 0.5, dtype=torch.bfloat16)
    torch.save((indices, torch.tensor([0, 2, 3]), weights), tmp_path / "batch.v1.5.pt")
    trace = sim.read_trace(tmp_path / "batch.v1.5.pt", num_tables=1, batch_size=1)
    assert (keys_by_step(trace), trace.reading.warnings) == ([[200, 7], [200]], [])


def test_indices_that_a_float_has_rounded_get_a_warning(tmp_path):
    torch.save((torch.tensor([1001.0]).bfloat16(), torch.tensor([0, 1])), tmp_path / "x.pt")
    assert "up to 256" in sim.read_trace(tmp_path / "x.pt", num_tables=1).reading.warnings[0]


def test_arrays_that_nobody_asked_for_do_not_stop_an_npz(tmp_path):
    np.savez(tmp_path / "x.npz", user_id=[1, 2], seed=7, dense=np.ones(5))
    np.savez(tmp_path / "y.npz", user_id=[1, 2], sizes=[3], notes={})
    assert sim.read_trace(tmp_path / "x.npz").lookups == 2
    assert sim.read_trace(tmp_path / "y.npz", columns="user_id").lookups == 2
