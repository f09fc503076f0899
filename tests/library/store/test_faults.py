"""What happens to a store when things go wrong."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ssdcache import (
    EmbeddingCache,
    InputError,
    StoreError,
    StoreSettings,
    WriteError,
)
from tests.support import bulk_faults
from tests.support.exhaustive import all_in_ci
from tests.support.faults import fill_the_disk_and_check, in_a_process, kill_and_check
from tests.support.stores import ROWS, filled, opened


def snapshot(folder, pattern="*"):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


@pytest.mark.parametrize("delay", [0, 0.07, 0.31])
def test_a_kill_loses_nothing_that_was_flushed(tmp_path, delay):
    kill_and_check(tmp_path, delay)


def test_a_failed_write_stays_pending_until_a_flush_succeeds(tmp_path):
    fill_the_disk_and_check(tmp_path, 300_000)


@pytest.mark.parametrize("l2_rows", [0, 50])
def test_a_corrupt_block_is_reported_and_earlier_updates_are_saved(tmp_path, l2_rows):
    [table] = filled(tmp_path).rglob("*.sst")
    with table.open("r+b") as file:
        file.seek(30_000)
        file.write(b"damage")
    cache = opened(tmp_path, l2_rows=l2_rows)
    with pytest.raises(StoreError, match="Corruption"):
        list(cache.export_all())
    with cache.prefetch([0]) as step:
        step.update(np.ones((1, 4)), lr=1)
    for call in (
        lambda: cache.prefetch(range(1, 2000)).__enter__(),
        lambda: cache.prefetch([0]),
        cache.close,
    ):
        with pytest.raises(StoreError, match="Corruption"):
            call()
    with opened(tmp_path) as cache:
        assert np.array_equal(cache.export_rows([0]), ROWS[:1] - 1)


@pytest.mark.parametrize("lost", ["*.sst", "CURRENT", "MANIFEST-*", "ssdcache.json"])
def test_a_missing_file_is_refused_by_name_every_time(tmp_path, lost):
    victim = next(filled(tmp_path).rglob(lost))
    victim.unlink()
    tables = snapshot(tmp_path, "*.sst")
    for _ in range(2):
        with pytest.raises(StoreError, match=victim.name):
            opened(tmp_path)
    assert snapshot(tmp_path, "*.sst") == tables


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dim": 8}, "dim=4.*dim=8"),
        ({"dtype": "fp16"}, "fp32.*fp16"),
        ({"seed": 3}, "seed=0.*seed=3"),
        ({"optimizer": "rowwise_adagrad"}, "sgd.*adagrad"),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(tmp_path, options, words):
    before = snapshot(filled(tmp_path))
    with pytest.raises(StoreError, match=words):
        opened(tmp_path, **options)
    assert snapshot(tmp_path) == before


def test_a_newer_format_is_refused(tmp_path):
    (filled(tmp_path) / "ssdcache.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(StoreError, match=r"format 99.*upgrade"):
        opened(tmp_path)


def test_a_store_opens_once_at_a_time(tmp_path):
    with opened(tmp_path), pytest.raises(StoreError, match="already open"):
        opened(tmp_path)


def test_an_interrupted_import_reruns_cleanly(tmp_path):
    (filled(tmp_path) / "shard-0" / "import.tmp").write_bytes(b"half a table")
    with opened(tmp_path) as cache:
        cache.import_rows(range(2000), -ROWS)
        assert np.array_equal(cache.export_rows(range(2000)), -ROWS)


def test_settings_apply_to_a_store_that_exists(tmp_path):
    with opened(filled(tmp_path), store=StoreSettings(block_cache_bytes=2**20)) as cache:
        cache.import_rows(range(3000, 9000, 2), np.zeros((3000, 4)))
        stats = list(cache.steps([range(0, 2000, 2), range(1, 2000, 2), range(3001, 9000, 2)], 0))
        assert stats[1].stats.block_cache_hits and stats[2].stats.bloom_useful > 2900


def test_a_checkpoint_has_the_updates_so_far_and_no_later_ones(tmp_path):
    with opened(tmp_path / "live", l2_rows=20, store=StoreSettings(shards=2)) as cache:
        cache.import_rows(range(2000), ROWS)
        for step in cache.steps([range(100)] * 5, 2):
            step.update(np.ones((100, 4)), lr=1)
            if step.number == 2:
                cache.checkpoint(tmp_path / "saved")
        with pytest.raises(InputError, match="exists"):
            cache.checkpoint(tmp_path / "saved")
    shutil.rmtree(tmp_path / "live")
    with opened(tmp_path / "saved") as cache:
        assert np.array_equal(cache.export_rows(range(101)), [*(ROWS[:100] - 3), ROWS[100]])


def test_a_close_that_fails_leaves_the_cache_open_with_its_rows(tmp_path):
    in_a_process(
        tmp_path,
        """
        add_one(range(60))
        with full_disk(1000):
            for _ in range(2):
                with pytest.raises(WriteError):
                    cache.close()
        cache.close()
        """,
    )
    with opened(tmp_path, dim=64) as cache:
        assert (cache.export_rows(range(60)) > 0.9).all()


def test_abandoning_releases_the_store_and_keeps_what_was_flushed(tmp_path):
    in_a_process(
        tmp_path,
        """
        add_one(range(60))
        cache.flush()
        add_one(range(60))
        with full_disk(1000):
            with pytest.raises(WriteError):
                cache.close()
            cache.abandon()
        cache.close()
        with EmbeddingCache(sys.argv[1], dim=64, cache_rows=1) as cache:
            assert np.allclose(cache.export_rows(range(60)), 1, atol=0.1)
        """,
    )


def test_an_import_that_runs_out_of_space_changes_no_row(tmp_path):
    in_a_process(
        tmp_path / "unused",
        """
        from pathlib import Path
        folder = Path(sys.argv[1]).with_name("two")
        cache = EmbeddingCache(folder, dim=64, cache_rows=64, store=StoreSettings(shards=2))
        (_, first), (_, second) = cache._store.generation.split(np.arange(8000))
        few = first[:10]
        keys = np.concatenate([few, second])
        cache.import_rows(few, np.ones((10, 64)))
        add_one(few)
        with full_disk(300_000), pytest.raises(WriteError):
            cache.import_rows(keys, np.zeros((len(keys), 64)))
        assert (cache.export_rows(few) == 2).all() and not list(folder.rglob("*.tmp"))
        with cache.prefetch(few) as step:
            assert (step.lookup() == 2).all()
        """,
    )


@pytest.mark.parametrize("way_out", ["flush", "close"])
def test_updates_are_saved_after_compaction_meets_a_damaged_block(tmp_path, caplog, way_out):
    settings = {"store": StoreSettings(write_buffer_bytes=2**16), "cache_rows": 640}
    [table] = filled(tmp_path).rglob("*.sst")
    whole = table.read_bytes()
    table.write_bytes(whole[:100] + b"damage" + whole[106:])
    cache, truth, random = opened(tmp_path, **settings), ROWS.copy(), np.random.default_rng(0)
    with pytest.raises(WriteError, match=f"{table.name}.*flush"):
        for _ in range(5000):
            keys = random.choice(np.arange(500, 2000), 300, replace=False)
            with cache.prefetch(keys) as step:
                step.update(np.ones((300, 4)), lr=1)
                truth[keys] -= 1
    getattr(cache, way_out)()
    if way_out == "flush":
        with pytest.raises(StoreError, match=table.name):
            cache.checkpoint(tmp_path / "could not be restored")
    cache.close()
    assert "damaged table file" in caplog.text
    table.write_bytes(whole)
    with opened(tmp_path) as cache:
        assert np.array_equal(cache.export_rows(range(2000)), truth)


def test_a_checkpoint_that_fails_or_was_killed_leaves_nothing_behind(tmp_path):
    dead = subprocess.Popen([sys.executable, "-c", ""])
    dead.wait()
    (tmp_path / f".saved.{dead.pid}.part" / "shard-0").mkdir(parents=True)
    in_a_process(
        tmp_path / "live",
        """
        add_one(range(60))
        cache.flush()
        folder = os.path.dirname(sys.argv[1])
        in_use, limits = len(os.listdir("/dev/fd")) - 1, resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 2, limits[1]))
        with pytest.raises(StoreError):
            cache.checkpoint(folder + "/saved")
        """,
    )
    assert [path.name for path in tmp_path.iterdir()] == ["live"]


def test_settings_take_numpy_integers(tmp_path):
    settings = StoreSettings(shards=np.int64(2), block_bytes=np.int32(512), direct_io=np.False_)
    opened(tmp_path, store=settings).close()
    assert (tmp_path / "shard-1").is_dir()


def test_a_store_in_use_is_never_called_damaged(tmp_path):
    with opened(filled(tmp_path)):
        next(tmp_path.rglob("*.sst")).rename(tmp_path / "as if compacted just now")
        with pytest.raises(StoreError, match="already open"):
            opened(tmp_path)


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize("work", bulk_faults.WORKS)
def test_a_fault_inside_bulk_work_leaves_the_old_rows_or_the_new(tmp_path, program, work):
    trials = all_in_ci(12, otherwise=2)
    endings = bulk_faults.strike(tmp_path, work, bulk_faults.FAULTS[1:], trials, program("cc"))
    assert sum(endings.values()) == len(bulk_faults.FAULTS[1:]) * trials
    assert {"killed", "interrupted", "failed"} <= {each.split()[-2][:-1] for each in endings}


def test_a_flush_is_durable_after_the_log_files_were_cleared_out(tmp_path):
    in_a_process(
        tmp_path,
        """
        import glob
        for _ in range(2):
            add_one(range(500))
            cache.flush()
            for log in glob.glob(sys.argv[1] + "/*/*.log"):
                os.remove(log)
        os._exit(0)
        """,
    )
    with opened(tmp_path, dim=64) as cache:
        assert (cache.export_rows(range(500)) > 1.9).all()


def test_a_users_own_files_in_a_store_are_left_alone(tmp_path):
    names = {"probe-accuracy", "shard-0.bak", "notes.tmp"}
    filled(tmp_path)
    for name in names:
        (tmp_path / name).mkdir()
    filled(tmp_path)
    assert names < {path.name for path in tmp_path.iterdir()}


def test_an_existing_store_supplies_what_is_left_out(tmp_path):
    given = {"dim": 3, "dtype": "bf16", "optimizer": "adagrad", "seed": 5}
    with EmbeddingCache(tmp_path / "rows", cache_rows=32, **given) as cache:
        rows = cache.lookup(range(9)).values
    for options in ({}, {"read_only": True}, {"dim": 3}, {"dtype": "BF16", "seed": 5}):
        with EmbeddingCache(tmp_path / "rows", cache_rows=32, **options) as cache:
            assert {name: getattr(cache, name) for name in given} == given
            assert np.array_equal(cache.lookup(range(9)).values, rows)
    for default in ({"dtype": "fp32"}, {"optimizer": "sgd"}, {"seed": 0}):
        with pytest.raises(StoreError, match="cannot be opened with"):
            EmbeddingCache(tmp_path / "rows", cache_rows=32, **default)
    with pytest.raises(InputError, match="needs a dim"):
        EmbeddingCache(tmp_path / "new", cache_rows=32)
    assert not (tmp_path / "new").exists()
