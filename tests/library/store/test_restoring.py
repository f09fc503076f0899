"""A restore ends with the checkpoint's rows, or changes nothing."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from ssdcache import InputError, StateError, StoreError, StoreSettings
from ssdcache.store.folder import StoreFolder
from tests.support.exhaustive import all_in_ci
from tests.support.faults import in_a_process
from tests.support.stores import ROWS, filled, opened, subtract_one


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


def test_a_byte_changed_anywhere_in_a_table_file_is_refused_or_harmless(tmp_path):
    [table] = filled(tmp_path / "saved").rglob("*.sst")
    whole, refused = table.read_bytes(), 0
    # Its filter, index and footer are in the last few thousand bytes.
    places = [*range(0, len(whole), 4000), *range(len(whole) - 4000, len(whole), 40)]
    for at in all_in_ci(places, otherwise=places[::6]):
        table.unlink()
        table.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with opened(tmp_path / str(at)) as cache:
            subtract_one(cache, [0])
            expected = cache.lookup(range(2000)).values
            try:
                cache.restore(tmp_path / "saved")
                expected = ROWS
            except StoreError as error:
                assert str(tmp_path / "saved") in str(error)
                refused += 1
            assert np.array_equal(cache.lookup(range(2000)).values, expected)
    assert refused >= 3


def overwrite_a_block(folder):
    with next(folder.rglob("*.sst")).open("r+b") as file:
        file.seek(30_000)
        file.write(b"damage")


@pytest.mark.parametrize(
    "damage",
    [
        overwrite_a_block,
        lambda folder: (folder / "shard-0/CURRENT").unlink(),
        lambda folder: shutil.rmtree(folder / "shard-0"),
        shutil.rmtree,
    ],
    ids=["block", "file", "shard", "folder"],
)
def test_a_cache_whose_store_is_damaged_can_be_restored(tmp_path, damage):
    filled(tmp_path / "saved")
    with opened(filled(tmp_path / "rows"), l2_rows=9) as cache:
        subtract_one(cache, [0])
        damage(tmp_path / "rows")
        with pytest.raises(StoreError):
            cache.lookup(range(2000))
            cache.flush()
        cache.restore(tmp_path / "saved")
        assert np.array_equal(cache.lookup(range(2000)).values, ROWS)
        subtract_one(cache, range(2000))
    with opened(tmp_path / "rows") as cache:
        assert np.array_equal(cache.export_rows(range(2000)), ROWS - 1)


def test_no_reader_gets_in_during_a_restore(tmp_path):
    stop = threading.Event()

    def knock():
        while not stop.wait(0.0005):
            with pytest.raises(StoreError, match="already open"):
                StoreFolder(tmp_path / "rows", shared=True)

    with opened(filled(tmp_path / "rows")) as cache, ThreadPoolExecutor(1) as thread:
        cache.checkpoint(tmp_path / "saved")
        knocking = thread.submit(knock)
        try:
            for _ in range(3):
                cache.restore(tmp_path / "saved")
        finally:
            stop.set()
        knocking.result()


def test_restores_take_no_more_memory_files_or_threads(tmp_path):
    process, used = psutil.Process(), []
    with opened(tmp_path / "rows", dim=1024, cache_rows=8192) as cache:
        cache.checkpoint(tmp_path / "saved")
        for _ in range(6):
            list(cache.steps(np.arange(8192).reshape(-1, 512)))
            cache.restore(tmp_path / "saved")
            files = len(list((tmp_path / "rows").iterdir())), process.num_fds()
            used.append((process.memory_info().rss, (*files, threading.active_count())))
    assert used[-1][0] - used[1][0] < 8192 * 4096 and used[-1][1] == used[1][1]


def test_what_began_before_a_restore_cannot_mix_with_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("ssdcache.store.store._PIECE_BYTES", 5000)
    with opened(filled(tmp_path / "rows")) as cache:
        cache.checkpoint(tmp_path / "saved")
        lookup, export = cache.lookup([1]), cache.export_all()
        next(export)
        cache.restore(tmp_path / "saved")
        with pytest.raises(InputError, match="before a restore"):
            lookup.update(np.ones((1, 4)), lr=1)
        with pytest.raises(StateError, match="restored"):
            next(export)


def test_checkpoints_are_whole_while_compactions_end(tmp_path):
    settings = StoreSettings(write_buffer_bytes=2**16, shards=2)
    with opened(filled(tmp_path / "rows"), store=settings) as cache:
        for number in range(1, all_in_ci(60, otherwise=20)):
            subtract_one(cache, range(2000))
            cache.checkpoint(tmp_path / "saved")
            with opened(tmp_path / "saved", read_only=True) as saved:
                assert np.array_equal(saved.export_rows(range(2000)), ROWS - number)
            shutil.rmtree(tmp_path / "saved")


def test_a_checkpoint_is_as_private_as_its_store(tmp_path):
    (tmp_path / "rows").mkdir(0o700)
    with opened(tmp_path / "rows") as cache:
        cache.checkpoint(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_mode & 0o777 == 0o700
