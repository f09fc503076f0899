"""`EmbeddingBag` and `Embedding` take what PyTorch's take, and give what those give."""

import subprocess
import sys

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from ssdcache import InputError
from ssdcache.torch import Embedding, EmbeddingBag
from tests.support.twins import (
    DIM,
    HEIGHT,
    OPTIMIZERS,
    Twins,
    assert_close,
    batches,
    loss_of,
    table,
)

T = torch.tensor


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("mode", "prefetch"), [("sum", True), ("mean", False)])
def test_hundreds_of_steps_equal_pytorch(tmp_path, optimizer, mode, prefetch):
    with Twins(tmp_path, optimizer=optimizer, mode=mode) as twins:
        loader = batches(300)
        for batch in twins.ours.prefetched(loader, lambda b: b.ids) if prefetch else loader:
            twins.train_on(batch)
        assert (twins.theirs.weight - table()).abs().max() > 0.5


def test_rowwise_adagrad_equals_fbgemm(tmp_path):
    theirs = SplitTableBatchedEmbeddingBagsCodegen(
        [(HEIGHT, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.05,
    )
    [weights], [[state]] = theirs.split_embedding_weights(), theirs.split_optimizer_states()
    weights.copy_(table())
    options = {"mode": "sum", "cache_rows": 32, "optimizer": "rowwise_adagrad", "lr": 0.05}
    with EmbeddingBag.from_pretrained(table(), path=tmp_path, **options) as ours:
        for ids, offsets in ours.prefetched(batches(300), lambda batch: batch.ids):
            outs = ours(ids, offsets), theirs(ids, torch.cat([offsets, T([len(ids)])]))
            assert_close(*outs)
            for out in outs:
                loss_of(out).backward()
        rows = torch.from_numpy(ours.cache.export_rows(range(HEIGHT), with_state=True))
    assert_close(rows, torch.column_stack([weights, state]))


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, 0, 1 - HEIGHT])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_every_form_of_input(tmp_path, mode, padding_idx, include_last_offset):
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": include_last_offset}
    with Twins(tmp_path, optimizer="adam", **options) as twins:
        for (ids, offsets), kind in zip(batches(4), [torch.int32, torch.int64] * 2, strict=True):
            if include_last_offset:
                offsets = torch.cat([offsets, T([len(ids)])])
            twins.train_on((ids.to(kind), offsets.to(kind)))
            twins.train_on([ids[:24].to(kind).view(4, 6).T])
        twins.train_on([T([[0, 0], [1, 1]])])
        twins.train_on((T([], dtype=torch.int64), T([0, 0])))


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("flat", [True, False])
def test_per_sample_weights_and_their_gradient(tmp_path, padding_idx, flat):
    torch.manual_seed(0)
    with Twins(tmp_path, optimizer="adagrad", padding_idx=padding_idx) as twins:
        for ids, offsets in batches(20):
            ids, offsets = (ids, offsets) if flat else (ids[:20].view(5, 4), None)
            start = torch.randn(ids.shape)
            weights = {each: start.clone().requires_grad_() for each in (twins.ours, twins.theirs)}
            twins.train(lambda module, i=ids, o=offsets, w=weights: module(i, o, w[module]).mul_(2))
            assert_close(weights[twins.ours].grad, weights[twins.theirs].grad)


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_embedding_takes_any_shape(tmp_path, padding_idx):
    with Twins(tmp_path, "Embedding", "adam", padding_idx=padding_idx) as twins:
        for ids in twins.ours.prefetched(batch.ids for batch in batches(30)):
            for shaped in (ids, ids[:12].int().view(2, 3, 2), ids[:0]):
                twins.train_on([shaped])
            assert_close(twins.ours(ids[0]), twins.theirs(ids[0]))


def test_a_padding_row_starts_at_zero_and_the_others_in_the_range(tmp_path):
    with Embedding(10**12, 64, -1, path=tmp_path, init_range=(1, 3)) as embedding:
        rows = embedding(torch.arange(10**12 - 500, 10**12)).detach()
    assert not rows[-1].any() and 1 <= rows[:-1].min() < 1.01 and 2.99 < rows.max() <= 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_rows(dtype):
    [(ids, offsets)], start = batches(1), table().to(dtype)
    theirs = torch.nn.EmbeddingBag.from_pretrained(start.float(), mode="sum")
    weights = [torch.ones(len(ids), requires_grad=True) for _ in range(2)]
    with EmbeddingBag.from_pretrained(start, mode="sum", lr=0.01) as ours:
        out, expected = ours(ids, offsets, weights[0]), theirs(ids, offsets, weights[1])
        torch.testing.assert_close(out, expected.to(dtype))
        (out.sum() + expected.sum()).backward()
        assert_close(weights[0].grad, weights[1].grad)
        moved = start.float() - 0.01 * ids.bincount(minlength=HEIGHT)[:, None]
        spacing = torch.finfo(dtype).eps
        torch.testing.assert_close(ours.export_weights(), moved, rtol=spacing, atol=1e-6)


def test_the_output_lands_on_the_device_of_the_input(tmp_path):
    from torch._lazy import ts_backend  # a device with data of its own, and no hardware

    ts_backend.init()
    [(ids, offsets)] = batches(1)
    weights = [torch.ones(len(ids), device=each, requires_grad=True) for each in ("lazy", "cpu")]
    with Twins(tmp_path) as twins:
        twins.train_on((ids, offsets))
        out = twins.ours.to("lazy")(ids.to("lazy"), offsets.to("lazy"), weights[0])
        assert out.device.type == "lazy"
        out.sum().backward()
        twins.theirs(ids, offsets, weights[1]).sum().backward()
        twins.step_theirs()
    assert_close(weights[0].grad.cpu(), weights[1].grad)


@pytest.mark.parametrize("fused", [{}, {"lr": 0.01}])
def test_the_output_follows_the_type_of_the_model(fused):
    model = torch.nn.Sequential(embedding := Embedding(9, 4, **fused), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(embedding.parameters(), lr=0.01)
    before = model.double()[0].export_weights()
    model(T([3])).sum().backward()
    optimizer.step()
    assert embedding.weight.dtype == torch.float64
    assert_close(embedding.export_weights()[3], (before[3] - 0.01 * model[1].weight[0]).float())


def test_ids_after_the_last_offset_are_in_no_bag(tmp_path):
    ids, offsets, weights = T([1, 2, 3, 0, 0]), T([0, 2, 3]), torch.rand(5)
    options = {"mode": "sum", "include_last_offset": True}
    theirs = torch.nn.EmbeddingBag.from_pretrained(table(), **options)
    ours = EmbeddingBag.from_pretrained(table(), **options)
    assert_close(ours(ids, offsets), theirs(ids, offsets))
    assert_close(ours(ids, offsets, weights), theirs(ids[:3], offsets, weights[:3]))


@pytest.mark.parametrize(
    "option",
    [
        {"max_norm": 1.0},
        {"scale_grad_by_freq": True},
        {"mode": "max"},
        {"_weight": torch.ones(8, 4)},
        {"learning_rate": 1},
        {"padding_idx": 9},
        {"dtype": torch.float64},
        {"optimizer": "lamb"},
        {"lr": -1},
        {"update_on": "never"},
        {"grad_scaler": 2.0},
        {"init_range": (1, 0)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_the_rest_is_refused_by_name_and_creates_nothing(tmp_path, option):
    with pytest.raises(InputError, match=next(iter(option))):
        EmbeddingBag(9, 4, path=tmp_path / "rows", **option)
    assert not list(tmp_path.iterdir())


def test_bad_input_changes_nothing(tmp_path):
    with Twins(tmp_path) as twins:
        for words, *arguments in [
            (f"ID {HEIGHT} is outside", T([[HEIGHT]])),
            ("-1", T([[-1]])),
            ("integers", T([[1.0]])),
            ("a tensor", [[1]]),
            ("meta", T([[1]], device="meta")),
            ("without offsets", T([1])),
            ("with offsets", T([[1]]), T([0])),
            ("it has 3", T([[[1]]])),
            ("start at 0", T([1, 2]), T([1])),
            ("end", T([1, 2]), T([0, 3])),
            ("decrease", T([1, 2]), T([0, 2, 1])),
            ("per_sample_weights", T([1, 2]), T([0]), T([1.0])),
            ("floating", T([1, 2]), T([0]), T([1, 1])),
        ]:
            with pytest.raises(InputError, match=words):
                twins.ours(*arguments)
        twins.train_on(next(batches(1)))
        for name in ("max_norm", "norm_type", "scale_grad_by_freq", "mode", "padding_idx"):
            assert getattr(twins.ours, name) == getattr(twins.theirs, name)


def test_without_pytorch_the_import_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import ssdcache.torch"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ImportError: torch is not installed" in error and "'.[torch]'" in error
