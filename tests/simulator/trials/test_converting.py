"""`convert --cluster` writes the very file that a local `convert` does."""

import gzip
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sim
from sim.support.cluster import connected
from ssdcache import Error, InputError, TraceRecorder
from tests.support.traces import zipf_ids

IDS = zipf_ids(0, 3000, [50_000, 900, 7, 2**45, 300])
NAMES = [f"f{at}_id" for at in range(5)]


def parquet(folder):
    """With steps that run on from one file into the next, and a column of lists."""
    columns = {"step": np.arange(3000) // 70, **dict(zip(NAMES, IDS.T, strict=True))}
    table = pa.table(columns | {"tag_id": [list(range(n % 4)) for n in IDS[:, 0]]})
    for at in range(3):
        pq.write_table(table.slice(1000 * at, 1000), folder / f"{at}.parquet")
    return {}


def text(folder):
    """The last column turns out to hold no IDs, in the last file."""
    for at, part in enumerate(np.split(IDS, 3)):
        lines = [f"u{a},{b}|{c},{-d},{e}" for a, b, c, d, e in part]
        lines[-1] += ".5" * (at == 2)
        content = "\n".join(["user_id,item_ids,shop_id,shelf", *lines])
        (folder / f"{at}.csv.gz").write_bytes(gzip.compress(content.encode()))
    return {"batch_size": 64}


def sorted_with_a_shared_table(folder):
    parquet(folder)
    tables = folder.parent / "tables.toml"
    tables.write_text('[a]\nfeatures = ["f1_id", "f0_id"]\nheight = 999\n[f2_id]\n[tag_id]\n')
    return {"tables": tables, "order_by": "f4_id", "step_column": "f4_id"}


def long_log(folder):
    for at, part in enumerate(np.split(IDS, 2)):
        lines = [f"{50 * at + n // 30},t{c + at},{a}" for n, (a, _, c, _, _) in enumerate(part)]
        (folder / f"{at}.csv").write_text("\n".join(["step,table,id", *lines]))
    return {}


def criteo(folder):
    lines = ["\t".join(["1"] * 14 + [f"a{n * t:07x}" for t in range(26)]) for n in IDS[:300, 0]]
    for at in range(2):
        (folder / f"day_{at}").write_text("\n".join(lines[at::2]))
    return {"model": "mlperf-dlrm-v2", "batch_size": 40}


def multi_hot(folder):
    """Its one-hot columns must not be expanded, even by a worker that sees no other."""
    np.savez(folder / "day_0.npz", **{str(at): IDS[:, : 1 + (at == 5)] for at in range(26)})
    return {"model": "mlperf-dlrm-v2", "batch_size": 400, "columns": list(map(str, range(26)))}


def recording(folder):
    with TraceRecorder(folder) as recorder:
        for step in np.split(IDS, 30):
            recorder.record(dict(zip(NAMES, step.T, strict=True)))
    return {}


@pytest.fixture
def convert(cluster, tmp_path, monkeypatch):
    """Of a trace at a relative path, which the workers' own directory does not lead to."""
    monkeypatch.chdir(tmp_path)
    for name in ("trace", "out"):
        (tmp_path / name).mkdir()

    def both(source="trace", progress=None, **options):
        address, out = cluster.scheduler_address, tmp_path / "out" / "remote.npz"
        trace = sim.convert(source, out, cluster=address, progress=progress, **options)
        with monkeypatch.context() as patch:
            patch.setattr("sim.traces.formats.sheet.BATCH_CELLS", 2000)
            sim.convert(source, "local.npz", **options)
        assert out.read_bytes() == (tmp_path / "local.npz").read_bytes()
        assert list(out.parent.iterdir()) == [out]
        return trace

    return both


@pytest.mark.parametrize(
    "write", [parquet, text, sorted_with_a_shared_table, long_log, criteo, multi_hot, recording]
)
def test_the_file_is_the_same(convert, tmp_path, write):
    assert convert(**write(tmp_path / "trace")).steps > 1


@pytest.mark.parametrize("options", [{"sample": 0.25}, {"max_steps": 20}, {"batch_size": 140}])
def test_with_options(convert, tmp_path, options):
    parquet(tmp_path / "trace")
    convert(**options)


def test_arrays_in_memory(convert):
    convert(IDS, batch_size=100)


def test_shares_that_are_read_in_batches_of_different_sizes(convert, tmp_path):
    wide = pa.FixedSizeListArray.from_arrays(np.arange(3000 * 1000) % 5003, 1000)
    pq.write_table(pa.table({"a_id": IDS[:, 0], "b_id": wide}), tmp_path / "trace" / "0.parquet")
    convert(batch_size=100)


def test_faults_are_named(convert, cluster, tmp_path):
    options = text(tmp_path / "trace")
    with pytest.raises(InputError, match=r"2\.csv\.gz: data row 1,000, column 'shelf'"):
        convert(columns="user_id,shelf", **options)
    assert not list((tmp_path / "out").iterdir())
    with pytest.raises(InputError, match="already prepared"):
        convert(sim.read_trace(IDS))
    with pytest.raises(InputError, match="--shared-dir is for a --cluster"):
        sim.convert(IDS, "local.npz", shared_dir=tmp_path)


@pytest.mark.parametrize(
    "stage", ["Reading files", pytest.param("Preparing tables", marks=pytest.mark.exhaustive)]
)
def test_with_a_worker_killed_on_the_way(convert, cluster, tmp_path, stage):
    cluster.wait_for_workers(2)
    victim = cluster.workers[0].process.process

    def kill(task, done, total):
        if task == stage and done == 1 and victim.is_alive():
            victim.kill()

    convert(progress=kill, **text(tmp_path / "trace"))
    assert not victim.is_alive()


def test_with_a_worker_that_is_paused_for_memory(convert, pause, tmp_path):
    convert(progress=lambda *_: pause(1), **text(tmp_path / "trace"))


def test_a_task_that_a_paused_worker_holds_goes_to_another(cluster, pause):
    def nap(first):
        if first:
            from distributed import get_worker

            get_worker().memory_manager.memory_pause_fraction = 1e-6
        time.sleep(0.3)
        return first

    with connected(cluster.scheduler_address) as workers:
        calls = [partial(nap, at == 0) for at in range(4)]
        assert workers.run(calls, lambda *_: None) == [True, False, False, False]


def test_with_every_worker_paused(convert, pause, tmp_path, monkeypatch):
    monkeypatch.setattr("sim.support.cluster._WORKER_SECONDS", 0.5)
    with pytest.raises(Error, match="paused for lack of memory"):
        convert(progress=lambda *_: pause(2), **text(tmp_path / "trace"))
    assert not list((tmp_path / "out").iterdir())
