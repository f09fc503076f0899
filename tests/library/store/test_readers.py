"""Stores that are only read: by several processes, or to restore a checkpoint."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from ssdcache import EmbeddingCache, InputError, StateError, StoreError, StoreSettings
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


def test_a_restore_replaces_every_row_and_can_be_repeated(tmp_path):
    with opened(tmp_path / "other", store=StoreSettings(shards=3)) as cache:
        cache.import_rows(range(100), ROWS[:100])
        expected = cache.export_rows(range(200))
        cache.checkpoint(tmp_path / "saved")
    with opened(filled(tmp_path / "rows")) as cache:
        for _ in range(2):
            cache.lookup(range(200)).update(np.ones((200, 4)), lr=1)
            cache.restore(tmp_path / "saved")
            assert np.array_equal(cache.lookup(range(200)).values, expected)
    with opened(tmp_path / "rows") as cache:
        assert np.array_equal(cache.export_rows(range(200)), expected)


def test_a_restore_that_fails_changes_nothing(tmp_path):
    opened(tmp_path / "wider", dim=8).close()
    [table] = filled(tmp_path / "damaged").rglob("*.sst")
    table.unlink()
    with opened(filled(tmp_path / "rows")) as cache:
        cache.lookup([0]).update(np.ones((1, 4)), lr=1)
        for name, words in [("wider", "dim=8"), ("damaged", str(table)), ("rows", "own store")]:
            with pytest.raises((StoreError, InputError), match=words):
                cache.restore(tmp_path / name)
        assert np.array_equal(cache.lookup([0]).values, ROWS[:1] - 1)
    in_a_process(
        tmp_path / "full",
        f"""
        cache.checkpoint({str(tmp_path / "saved")!r})
        add_one([5])
        with full_disk(10), pytest.raises(StoreError):
            cache.restore({str(tmp_path / "saved")!r})
        assert (cache.export_rows([5]) > 0.9).all()
        """,
    )
