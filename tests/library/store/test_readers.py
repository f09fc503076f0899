"""Stores that are only read: by several processes, or to restore a checkpoint."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from ssdcache import EmbeddingCache, StateError, StoreError
from tests.support.faults import in_a_process
from tests.support.stores import ROWS, filled, opened

ROOT = Path(__file__).parents[3]
READER = """
import sys
from tests.support.stores import ROWS, opened
with opened(sys.argv[1], read_only=True) as cache:
    print("open", flush=True)
    input()
    assert (cache.lookup(range(2000)).values == ROWS).all()
"""


def files(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.mark.exhaustive
def test_processes_read_at_once_and_touch_no_file(tmp_path):
    before = files(filled(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    command = [sys.executable, "-c", READER, tmp_path]
    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as two:
        assert one.stdout.readline() == two.stdout.readline() == "open\n"
        with pytest.raises(StoreError, match="already open"):
            opened(tmp_path)
        for reader in (one, two):
            reader.communicate("\n")
    assert one.returncode == two.returncode == 0 and files(tmp_path) == before
    with opened(tmp_path), pytest.raises(StoreError, match="open a checkpoint"):
        opened(tmp_path, read_only=True)


def test_a_reader_refuses_every_change_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ones = np.ones((1, 4))
    with opened(filled(tmp_path / "rows"), read_only=True, l2_rows=9) as cache:
        for change in (
            lambda: cache.lookup([1]).update(ones, 1),
            lambda: [step.update(ones, 1) for step in cache.steps([[1]])],
            lambda: cache.import_rows([1], ones),
            lambda: cache.checkpoint(tmp_path / "saved"),
            lambda: cache.restore(tmp_path / "saved"),
        ):
            with pytest.raises(StateError, match="read_only"):
                change()
        assert np.array_equal(cache.lookup(range(2000)).values, ROWS)
        assert np.array_equal(np.concatenate([rows for _, rows in cache.export_all()]), ROWS)
    for absent in (tmp_path / "nothing", tmp_path):
        with pytest.raises(StoreError, match=absent.name):
            opened(absent, read_only=True)
    assert [path.name for path in tmp_path.iterdir()] == ["rows"]


def test_a_reader_sees_what_a_killed_trainer_flushed(tmp_path):
    in_a_process(tmp_path, "add_one(range(500)); cache.flush(); os._exit(0)")
    with opened(tmp_path, dim=64, read_only=True) as cache:
        assert (cache.lookup(range(500)).values > 0.9).all()


def test_a_store_of_format_1_is_read_and_restored_as_it_is(tmp_path):
    old = tmp_path / "old"
    shutil.unpack_archive(ROOT / "tests/fixtures/store-format-1.zip", old)
    before = files(old)
    options = {"dim": 3, "dtype": "fp16", "optimizer": "rowwise_adagrad", "seed": 7}
    with (
        EmbeddingCache(old, cache_rows=32, read_only=True, **options) as reader,
        EmbeddingCache(tmp_path / "new", cache_rows=32, **options) as cache,
    ):
        cache.restore(old)
        for each in (reader, cache):
            rows = np.concatenate([rows for _, rows in each.export_all(with_state=True)])
            assert sorted(rows.ravel()) == list(range(24))
    assert files(old) == before


def test_what_a_killed_reader_leaves_is_cleared_away(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.setenv("TMPDIR", str(temporary))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
    with subprocess.Popen(
        [sys.executable, "-c", READER, filled(tmp_path / "a")], **pipes
    ) as reader:
        reader.stdout.readline()
        [left] = temporary.iterdir()
        opened(tmp_path / "a", read_only=True).close()
        assert left.exists()
        reader.kill()
    opened(tmp_path / "a", read_only=True).close()
    assert not list(temporary.iterdir())
