"""A damaged store gives the right rows, or an error that names the file."""

import json
import os
import shutil

import numpy as np
import pytest

from ssdcache import EmbeddingCache, StoreError
from tests.support import faults
from tests.support.traces import FIXTURES

KEYS = [0, 1, 2, 256, 2**40, 2**63 - 1]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    made = faults.stores_to_damage(tmp_path_factory.mktemp("stores"), 0.05)
    return {store.name: (store, bounds) for store, bounds in made.items()}


@pytest.mark.exhaustive(every=4)
@pytest.mark.parametrize("damage", faults.DAMAGES)
@pytest.mark.parametrize("kind", ["killed", "closed", "checkpoint"])
def test_every_file(stores, tmp_path, kind, damage):
    store, bounds = stores[kind]
    random = np.random.default_rng(0)
    refused = [
        file.name
        for file in faults.files_of(store)
        if faults.damage_and_check(store, bounds, tmp_path / "copy", file, damage, random)
    ]
    assert "CURRENT" in refused


def killed_after_a_flush(folder):
    """Its log holds the flushed update of rows 0 to 59, and then ones that were not flushed."""
    faults.in_a_process(
        folder,
        """
        add_one(range(60))
        cache.flush()
        for start in range(100, 1000, 60):
            add_one(range(start, start + 60))
        cache._engine.run(int)
        os._exit(0)
        """,
    )
    [log] = folder.rglob("*.log")
    return log, json.loads((folder / "ssdcache.json").read_text())["flushed"][0][log.name][0]


def test_a_log_may_lose_only_what_was_not_flushed(tmp_path):
    log, flushed = killed_after_a_flush(tmp_path / "killed")
    whole = log.read_bytes()
    assert len(whole) > flushed + 50_000
    for at, kept in enumerate([flushed - 1, flushed, flushed + 3, flushed + 20_000]):
        for zeroes in (0, len(whole) - kept):
            copy = shutil.copytree(tmp_path / "killed", tmp_path / f"{at}-{zeroes}")
            (copy / "shard-0" / log.name).write_bytes(whole[:kept] + b"\0" * zeroes)
            if kept < flushed:
                with pytest.raises(StoreError, match=log.name):
                    EmbeddingCache(copy, dim=64, cache_rows=1)
                continue
            with EmbeddingCache(copy, dim=64, cache_rows=1) as cache:
                assert (cache.export_rows(range(60)) > 0.9).all()


def stored(folder, version):
    shutil.unpack_archive(FIXTURES / f"store-format-{version}.zip", folder)
    return folder


def opened(folder):
    shape = {"dim": 3, "dtype": "fp16", "optimizer": "rowwise_adagrad"}
    return EmbeddingCache(folder, cache_rows=32, seed=7, **shape)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_store_of_each_format_opens_whole(tmp_path, version):
    stored(tmp_path, version)
    for _ in range(2):
        with opened(tmp_path) as cache:
            rows = cache.export_rows(KEYS, with_state=True)
            assert np.array_equal(rows, np.arange(24).reshape(6, 4))
            assert cache.export_rows([5]).tolist() == [
                [0.006412506103515625, -0.0095977783203125, 0.00852203369140625]
            ]


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("shards", [0, 1, 3])
def test_a_wrong_count_of_shards_is_refused(tmp_path, version, shards):
    file = stored(tmp_path, version) / "ssdcache.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"shards": shards}))
    with pytest.raises(StoreError, match=r"ssdcache\.json"):
        opened(tmp_path)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_short_manifest_is_refused_before_its_tables_are_deleted(tmp_path, version):
    [manifest] = stored(tmp_path, version).glob("shard-1*/MANIFEST-*")
    os.truncate(manifest, manifest.stat().st_size - 40)
    with pytest.raises(StoreError, match=f"{manifest.name} is cut short"):
        opened(tmp_path)
    assert len(list(tmp_path.rglob("*.sst"))) == 2
