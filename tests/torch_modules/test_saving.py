"""Checkpoints, state dicts, and tables on their way in and out."""

import json
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

from ssdcache import InputError, StateError, StoreError
from ssdcache.torch import EmbeddingBag
from tests.support.traces import FIXTURES
from tests.support.twins import DIM, HEIGHT, Twins, batches, loss_of, table


def opened(path, **options):
    torch.manual_seed(0)
    return EmbeddingBag(HEIGHT, DIM, path=path, **{"cache_rows": 32, "lr": 0.05} | options)


def train(bag, steps):
    for batch in bag.prefetched(list(batches(30))[steps], lambda batch: batch.ids):
        loss_of(bag(*batch)).backward()


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [("adam", "fp32"), ("partial_rowwise_adam", "fp32"), ("rowwise_adagrad", "fp16")],
)
def test_a_checkpoint_resumes_bit_for_bit(tmp_path, optimizer, dtype):
    def finished(bag, first=12):
        train(bag, slice(first, 30))
        return bag.cache.export_rows(range(HEIGHT), with_state=True).tobytes()

    options = {"optimizer": optimizer, "dtype": dtype}
    with opened(tmp_path / "unbroken", **options) as bag:
        unbroken = finished(bag, 0)
    with opened(tmp_path / "rows", **options) as bag:
        train(bag, slice(12))
        bag.checkpoint(tmp_path / "saved")
        torch.save(torch.nn.Sequential(bag).state_dict(), tmp_path / "model.pt")
        train(bag, slice(12, 20))
        bag.cache.abandon()
    for path in ("rows", "elsewhere"):
        with opened(tmp_path / path, cache_rows=64, **options) as bag:
            torch.nn.Sequential(bag).load_state_dict(torch.load(tmp_path / "model.pt"))
            assert finished(bag) == unbroken
    with opened(tmp_path / "saved", **options) as bag:
        assert finished(bag) == unbroken


@pytest.mark.parametrize("kind", ["checkpoint", "weights"])
def test_going_back_in_the_middle_of_a_prefetched_loop(tmp_path, kind):
    with Twins(tmp_path / "rows") as twins:
        twins.ours.checkpoint(tmp_path / "saved")
        start = {"weight": table()}
        state = twins.ours.state_dict() if kind == "checkpoint" else start
        seen = []
        for batch in twins.ours.prefetched(batches(9), lambda batch: batch.ids, lookahead=2):
            twins.train_on(batch)
            seen.append(batch.ids.tolist())
            if len(seen) in (2, 3, 8):
                twins.ours.load_state_dict(state)
                twins.theirs.load_state_dict(start)
        assert seen == [batch.ids.tolist() for batch in batches(9)]


def test_a_gradient_from_before_a_restore_is_refused(tmp_path):
    with Twins(tmp_path / "rows") as twins:
        twins.ours.checkpoint(tmp_path / "saved")
        out = twins.ours(*next(batches(1)))
        twins.ours.restore(tmp_path / "saved")
        with pytest.raises(InputError, match="before a restore"):
            out.sum().backward()


def test_a_state_dict_survives_a_cast_and_fits_only_a_table_of_its_shape(tmp_path):
    with opened(tmp_path / "rows") as bag, EmbeddingBag(9, DIM, path=tmp_path / "short") as short:
        bag.checkpoint(tmp_path / "saved")
        bag.load_state_dict({key: value.bfloat16() for key, value in bag.state_dict().items()})
        with pytest.raises(InputError, match="shape"):
            short.load_state_dict(bag.state_dict())


def test_the_state_dict_of_a_closed_or_read_only_module_outlasts_its_store(tmp_path):
    with opened(tmp_path / "rows") as bag:
        train(bag, slice(3))
        trained = bag.export_weights()
    states = [bag.state_dict()]
    with opened(tmp_path / "rows", read_only=True) as bag:
        bag.load_state_dict(states[0])
        states.append(bag.state_dict())
    shutil.rmtree(tmp_path / "rows")
    for state in states:
        with opened(tmp_path / "rows") as bag:
            bag.load_state_dict(state)
            assert torch.equal(bag.export_weights(), trained)
            train(bag, slice(3, 4))
    with opened(tmp_path / "rows", read_only=True) as bag, pytest.raises(StateError, match="other"):
        bag.load_state_dict(state)


def test_a_state_dict_of_format_2_loads_and_the_rows_that_it_refers_to_are_kept(tmp_path):
    shutil.unpack_archive(FIXTURES / "module-store-format-2.zip", tmp_path / "rows")
    revision = json.loads((tmp_path / "rows/ssdcache.json").read_text())["revision"]
    text = json.dumps({"folder": str(tmp_path / "rows"), "revision": revision, "shapes": [[9, 3]]})
    old = {"rows": torch.tensor(list(text.encode()), dtype=torch.uint8)}
    with EmbeddingBag(9, 3) as bag:
        other = bag.state_dict()
        bag.load_state_dict(old)
        rows = bag.export_weights()
        assert rows[:, 0].tolist() == [0, -1, 0, 0, 0, 0, 0, 0, 0]
    with EmbeddingBag(9, 3, path=tmp_path / "rows") as bag:
        bag.load_state_dict(other)
        bag.load_state_dict(old)
        assert torch.equal(bag.export_weights(), rows)


def test_a_checkpoint_that_was_moved_or_trained_on(tmp_path):
    with opened(tmp_path / "rows") as bag:
        bag.checkpoint(tmp_path / "saved")
        state, saved = bag.state_dict(), bag.export_weights()
        shutil.copytree(tmp_path / "saved", tmp_path / "moved")
        train(bag, slice(2))
        with opened(tmp_path / "saved") as other:
            train(other, slice(1))
        bag.load_state_dict(state)
        assert torch.equal(bag.export_weights(), saved)
        train(bag, slice(2))
        for folder in ("saved", "saved.snapshots"):
            shutil.rmtree(tmp_path / folder)
        with pytest.raises(StateError, match="restore"):
            bag.load_state_dict(state)
        bag.restore(tmp_path / "moved")
        bag.load_state_dict(state)
        assert torch.equal(bag.export_weights(), saved)


def test_the_state_dict_of_pytorchs_module_loads_and_a_wrong_one_does_not(tmp_path):
    with opened(tmp_path) as bag:
        bag.load_state_dict(torch.nn.EmbeddingBag.from_pretrained(table()).state_dict())
        with pytest.raises(InputError, match="shape"):
            bag.load_state_dict({"weight": torch.ones(3, DIM)})
        with pytest.raises(RuntimeError, match=r'(?s)Missing.*"weight".*Unexpected.*"bias"'):
            bag.load_state_dict({"bias": torch.ones(1)})
        assert torch.equal(bag.export_weights(), table())


@pytest.mark.exhaustive
def test_a_program_that_never_closes_its_module_keeps_its_updates(tmp_path):
    code = (
        "import sys, torch; from ssdcache.torch import EmbeddingBag; "
        f"bag = EmbeddingBag({HEIGHT}, {DIM}, path=sys.argv[1], lr=1, init_range=(0, 0)); "
        "bag(torch.tensor([[5]])).sum().backward()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    with opened(tmp_path) as bag:
        assert bag.export_weights().sum(1).tolist() == [-DIM * (row == 5) for row in range(HEIGHT)]


def test_a_module_takes_what_is_left_out_from_its_store(tmp_path):
    ids = torch.tensor([[1, 2], [3, 4]])
    with EmbeddingBag(HEIGHT, DIM, path=tmp_path, optimizer="adam", dtype="bf16", seed=3) as bag:
        bag(ids[:1]).sum().backward()
        trained = bag(ids)
    with EmbeddingBag(HEIGHT, DIM, path=tmp_path) as bag:
        assert torch.equal(bag(ids), trained) and bag.cache.optimizer == "adam"


def test_weights_that_fail_midway_replace_no_row(tmp_path, monkeypatch):
    class Truncated:
        shape, dtype = (HEIGHT, DIM), np.float32

        def __getitem__(self, rows):
            return np.ones((HEIGHT - 1, DIM))[rows]

    monkeypatch.setattr("ssdcache.store.store._PIECE_BYTES", 5000)
    with EmbeddingBag.from_pretrained(table(), path=tmp_path) as bag:
        bag(torch.arange(HEIGHT)[None])
        with pytest.raises(InputError, match="shape"):
            bag.load_state_dict({"weight": Truncated()})
        assert torch.equal(bag.export_weights(), table())
        assert torch.equal(bag(torch.arange(HEIGHT)[:, None]), table())


def test_a_dropped_module_gives_its_store_to_the_next(tmp_path):
    bag = opened(tmp_path)
    train(bag, slice(3))
    trained = bag(torch.arange(HEIGHT)[:, None]).detach()
    with pytest.raises(StoreError, match="already open"):
        opened(tmp_path)
    del bag
    with opened(tmp_path) as bag:
        assert torch.equal(bag.export_weights(), trained)


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_only_a_private_memory_map_stays_in_memory(tmp_path, mode):
    def resident_bytes():
        maps = psutil.Process().memory_maps()
        return sum(each.rss for each in maps if each.path == str(tmp_path / "table.npy"))

    np.save(tmp_path / "table.npy", table())
    mapped = np.load(tmp_path / "table.npy", mmap_mode=mode)[1:]
    mapped += 1
    with EmbeddingBag.from_pretrained(mapped, path=tmp_path / "rows") as bag:
        assert (resident_bytes() > 0) == (mode == "c")
        mapped[:] = 0
        bag.export_weights(mapped)
        assert (resident_bytes() > 0) == (mode == "c")
        assert np.array_equal(mapped, table()[1:] + 1)
        with pytest.raises(InputError, match="read-only"):
            bag.export_weights(np.load(tmp_path / "table.npy", mmap_mode="r")[1:])


def test_a_memory_map_streams_in_and_out(tmp_path, monkeypatch):
    monkeypatch.setattr("ssdcache.store.store._PIECE_BYTES", 2**19)
    source, out = (
        np.lib.format.open_memmap(tmp_path / name, "w+", np.float32, (2**14, 256)) for name in "ab"
    )
    source[:] = np.random.default_rng(0).random(source.shape)
    source = np.load(tmp_path / "a", mmap_mode="r")
    with EmbeddingBag.from_pretrained(source[:9], path=tmp_path / "compiles") as bag:
        bag.export_weights()
    tracemalloc.start()
    try:
        with EmbeddingBag.from_pretrained(source, path=tmp_path / "rows", cache_rows=32) as bag:
            assert bag.export_weights(out) is out
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The cache's first block is a quarter by itself.
    assert np.array_equal(out, source) and peak < source.nbytes / 2


def test_a_table_too_large_for_memory_is_not_exported_into_it(tmp_path):
    with EmbeddingBag(10**12, 64, path=tmp_path) as bag, pytest.raises(InputError, match="map"):
        bag.export_weights()


def test_pretrained_rows_are_frozen_unless_told_otherwise_and_never_replace_trained_ones(tmp_path):
    for options, trains in [({}, False), ({"lr": 1, "freeze": True}, False), ({"lr": 1}, True)]:
        with EmbeddingBag.from_pretrained(table(), path=tmp_path, **options) as bag:
            assert bag(torch.tensor([[1]])).requires_grad == trains
    with Twins(tmp_path) as twins:
        twins.train_on(next(batches(1)))
        trained = twins.ours.export_weights()
    with pytest.raises(InputError, match="trained rows"):
        EmbeddingBag.from_pretrained(table(), path=tmp_path)
    with opened(tmp_path, read_only=True) as one, opened(tmp_path, read_only=True) as two:
        assert torch.equal(one.export_weights(), trained)
        assert torch.equal(two(torch.arange(HEIGHT)[:, None]), trained)
