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


def test_the_rows_of_a_removed_store_can_still_be_saved(tmp_path):
    """Moving it to another file system removes it too."""
    cache = opened(filled(tmp_path / "rows"), l2_rows=50)
    subtract_one(cache, range(2000))
    shutil.rmtree(tmp_path / "rows")
    subtract_one(cache, range(1000))
    with pytest.raises(WriteError, match=r"removed.*checkpoint"):
        cache.close()
    cache.checkpoint(tmp_path / "saved")
    cache.close()
    assert np.array_equal(stored(tmp_path / "saved"), ROWS - 1 - (ROWS[:, :1] < 4000))


def test_a_removed_store_with_nothing_unsaved_just_closes(tmp_path):
    cache = opened(filled(tmp_path / "rows"))
    subtract_one(cache, [1])
    cache.flush()
    shutil.rmtree(tmp_path / "rows")
    cache.close()
    with pytest.raises(StateError, match="closed"):
        cache.flush()
    assert not list(tmp_path.iterdir())
