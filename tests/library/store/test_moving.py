"""A store whose folder is renamed or removed while it is open."""

import shutil

import numpy as np
import pytest

from ssdcache import StateError, StoreError, StoreSettings, WriteError
from tests.support.stores import ROWS, filled, opened, subtract_one

SMALL_FILES = StoreSettings(write_buffer_bytes=2**16)


def stored(folder):
    with opened(folder) as cache:
        return cache.export_rows(range(2000))


@pytest.mark.parametrize(("moved", "now"), [("run", "other/rows"), ("run/rows", "other")])
def test_everything_goes_on_in_the_renamed_folder(tmp_path, moved, now):
    with opened(filled(tmp_path / "run/rows"), store=SMALL_FILES) as cache:
        subtract_one(cache, range(2000))
        (tmp_path / moved).rename(tmp_path / "other")
        with opened(tmp_path / "run/rows") as successor:
            cache.checkpoint(tmp_path / "saved")
            cache.import_rows([0], np.zeros((1, 4)))
            cache.restore(tmp_path / "saved")
            for _ in range(10):
                subtract_one(cache, range(2000))
            assert not list(successor.export_all())
    assert np.array_equal(stored(tmp_path / now), ROWS - 11)


def test_a_reader_follows_too_and_errors_name_the_new_place(tmp_path):
    with opened(filled(tmp_path / "rows"), read_only=True) as cache:
        (tmp_path / "rows").rename(tmp_path / "other")
        assert np.array_equal(cache.export_rows(range(2000)), ROWS)
        [table] = (tmp_path / "other").rglob("*.sst")
        table.write_bytes(bytes(table.stat().st_size))
        with pytest.raises(StoreError, match=str(table)):
            cache.export_rows(range(2000))


def test_where_a_folder_cannot_be_followed_it_can_be_moved_back(tmp_path, monkeypatch):
    monkeypatch.setattr("ssdcache.store.folder.DESCRIPTORS", "/no/such/folder")
    cache = opened(filled(tmp_path / "rows"))
    subtract_one(cache, range(2000))
    (tmp_path / "rows").rename(tmp_path / "other")
    for _ in range(2):
        with pytest.raises(WriteError, match="moved"):
            cache.close()
    (tmp_path / "other").rename(tmp_path / "rows")
    cache.close()
    assert np.array_equal(stored(tmp_path / "rows"), ROWS - 1)


def move_to_another_file_system(folder, target):
    shutil.copytree(folder, target)
    shutil.rmtree(folder)


def test_a_store_that_moved_to_another_file_system_goes_on_behind_a_link(tmp_path):
    cache = opened(filled(tmp_path / "rows"), l2_rows=50)
    subtract_one(cache, range(2000))
    cache._engine.run(int)
    move_to_another_file_system(tmp_path / "rows", tmp_path / "other")
    with pytest.raises(WriteError, match="symbolic link"):
        cache.close()
    (tmp_path / "rows").symlink_to(tmp_path / "other")
    cache.flush()
    subtract_one(cache, range(2000))
    cache.close()
    assert np.array_equal(stored(tmp_path / "other"), ROWS - 2)


def test_a_copy_that_lacks_rows_is_not_taken_and_a_checkpoint_saves_them(tmp_path):
    cache = opened(filled(tmp_path / "rows"), l2_rows=50)
    shutil.copytree(tmp_path / "rows", tmp_path / "too early")
    subtract_one(cache, range(2000))
    cache._engine.run(int)
    shutil.rmtree(tmp_path / "rows")
    with pytest.raises(WriteError, match="removed"):
        cache.close()
    (tmp_path / "too early").rename(tmp_path / "rows")
    with pytest.raises(WriteError, match="lacks rows"):
        cache.close()
    cache.checkpoint(tmp_path / "saved")
    cache.close()
    assert np.array_equal(stored(tmp_path / "saved"), ROWS - 1)


def test_a_removed_store_with_nothing_unsaved_just_closes(tmp_path):
    cache = opened(filled(tmp_path / "rows"))
    subtract_one(cache, [1])
    cache.flush()
    shutil.rmtree(tmp_path / "rows")
    cache.close()
    with pytest.raises(StateError, match="closed"):
        cache.flush()
    assert not list(tmp_path.iterdir())
