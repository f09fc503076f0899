"""`EmbeddingBagCollection` against TorchRec's, and its recording against the simulator."""

import copy

import pytest
import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper

import sim
from ssdcache import InputError, StateError, StoreError
from ssdcache.stats.metrics import COUNTERS
from ssdcache.torch import Embedding, EmbeddingBag, EmbeddingBagCollection
from tests.support import twins
from tests.support.twins import Windows, assert_close, loss_of

FEATURES = ["item", "unused", "history", "user"]


def config(name="t", dim=4, height=90, **fields):
    return EmbeddingBagConfig(name=name, embedding_dim=dim, num_embeddings=height, **fields)


def configs(pooling=PoolingType.MEAN):
    """Three dims, a table of two features, and a feature of two tables."""
    return [
        config("user", 8, 300),
        config("goods", 20, 200, feature_names=["history", "item"], pooling=pooling),
        config("bias", 4, 100, feature_names=["item"], weight_init_min=1, weight_init_max=2),
    ]


def batches(count, weighted=False):
    random = torch.Generator().manual_seed(0)
    for _ in range(count):
        lengths = torch.randint(0, 4, (6 * len(FEATURES),), generator=random, dtype=torch.int32)
        ids, weights = torch.rand(2, int(lengths.sum()), generator=random)
        yield KeyedJaggedTensor(
            FEATURES, (ids**2 * 100).long(), weights if weighted else None, lengths
        )


@pytest.mark.parametrize(("optimizer", "weighted"), [("sgd", True), ("adagrad", False)])
def test_hundreds_of_steps_equal_torchrec(tmp_path, optimizer, weighted):
    torch.manual_seed(0)
    tables = configs(PoolingType.SUM if weighted else PoolingType.MEAN)
    theirs = torchrec.EmbeddingBagCollection(tables, weighted)
    stepper = twins.OPTIMIZERS[optimizer](theirs.parameters(), lr=0.05)
    options = {"path": tmp_path, "cache_rows": 32, "optimizer": optimizer, "lr": 0.05}
    with EmbeddingBagCollection(tables, weighted, **options) as ours:
        ours.load_state_dict(theirs.state_dict())
        for batch in ours.prefetched(batches(200, weighted)):
            if weighted:
                batch.weights().requires_grad_()
            outs, grads = [ours(batch), theirs(batch)], []
            assert isinstance(outs[0], torchrec.KeyedTensor) and outs[0].keys() == outs[1].keys()
            assert_close(outs[0].to_dict(), outs[1].to_dict())
            for out in outs:
                loss_of(out.values()).backward()
                if weighted:
                    grads.append(batch.weights().grad)
                    batch.weights().grad = None
            assert_close(grads[:1], grads[1:])
            stepper.step()
            stepper.zero_grad()
        expected = {name: bag.weight for name, bag in theirs.embedding_bags.items()}
        assert_close(ours.export_weights(), expected)


def one_optimizer(module):
    return [torch.optim.Adagrad(module.parameters(), lr=0.1)]


def a_group_for_each_table(module):
    groups = [
        {"params": bag.parameters(), "lr": 0.1 * at, "weight_decay": 0.2 * (at % 2)}
        for at, bag in enumerate(module.embedding_bags.values(), 1)
    ]
    return [torch.optim.SGD(groups)]


def two_optimizers_and_a_frozen_table(module):
    user, goods, bias = module.parameters()
    bias.requires_grad = False
    return [torch.optim.Adagrad([user], lr=0.1), torch.optim.Adagrad([goods], lr=0.3)]


def in_backward(module):
    _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 0.1})
    return []


def torchrecs_wrappers(module):
    keyed = KeyedOptimizerWrapper(dict(module.named_parameters()), torch.optim.Adagrad)
    return [CombinedOptimizer([keyed])]


@pytest.mark.parametrize(
    "optimizers",
    [
        one_optimizer,
        a_group_for_each_table,
        two_optimizers_and_a_frozen_table,
        in_backward,
        torchrecs_wrappers,
    ],
)
def test_its_tables_follow_the_optimizers_that_hold_them(optimizers):
    theirs, ours = torchrec.EmbeddingBagCollection(configs()), EmbeddingBagCollection(configs())
    assert isinstance(ours, torchrec.EmbeddingBagCollection)
    assert (
        list(ours.state_dict()) == list(dict(ours.named_parameters())) == list(theirs.state_dict())
    )
    ours.load_state_dict(theirs.state_dict())
    for module in (theirs, ours):
        steppers = optimizers(module)
        for batch in batches(15):
            loss_of(module(batch).values()).backward()
            if steppers:
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
            for stepper in steppers:
                stepper.step()
                stepper.zero_grad()
    expected = {name: bag.weight for name, bag in theirs.embedding_bags.items()}
    loaded = EmbeddingBagCollection(configs())
    for state in (torchrec.EmbeddingBagCollection(configs()).state_dict(), ours.state_dict()):
        loaded.load_state_dict(state)
    for module in (ours, loaded, copy.deepcopy(ours)):
        assert_close(module.export_weights(), expected)


def test_its_tables_are_initialised_one_by_one():
    ours = EmbeddingBagCollection([config("a", init_fn=torch.nn.init.ones_), config("b")])
    assert (ours.export_weights()["a"] == 1).all()
    ours.import_weights({name: torch.full((90, 4), 5.0) for name in "ab"})
    torch.nn.init.zeros_(ours.embedding_bags["b"].weight)
    assert [rows.unique().tolist() for rows in ours.export_weights().values()] == [[5], [0]]
    assert (ours.embedding_bags["a"](torch.tensor([[1, 2]])) == 10).all()
    ours.embedding_bags["b"].load_state_dict({"weight": torch.full((90, 4), 3.0)})
    assert [rows.unique().tolist() for rows in ours.export_weights().values()] == [[5], [3]]
    ours.reset_parameters()
    first, second = ours.export_weights().values()
    assert (first == 1).all() and 0 < second.abs().max() <= 90**-0.5


def test_what_its_tables_cannot_do_apart_is_refused():
    ours = EmbeddingBagCollection(configs())
    with pytest.raises(InputError, match="all or none"):
        ours.load_state_dict(dict([next(iter(ours.state_dict().items()))]), strict=False)
    key, entry = next(iter(ours.state_dict().items()))
    ours.state_dict()[key].copy_(entry)
    with pytest.raises(StateError, match="all or none"):
        ours(next(batches(1)))
    user, goods, _ = ours.parameters()
    first, second = torch.optim.Adagrad([user]), torch.optim.SparseAdam([goods])
    ours(next(batches(1))).values().sum().backward()
    first.step()
    with pytest.raises(InputError, match="a collection for each optimizer"):
        second.step()


def test_a_narrow_table_has_the_rowwise_state_of_its_own_dim(tmp_path):
    options = {"optimizer": "rowwise_adagrad", "lr": 0.5, "init_range": (0, 0)}
    with EmbeddingBagCollection(
        [config("a", 4), config("b", 64)], path=tmp_path, **options
    ) as ours:
        batch = KeyedJaggedTensor(["a", "b"], torch.tensor([7, 7]), lengths=torch.tensor([1, 1]))
        (3 * ours(batch).values()).sum().backward()
        for rows in ours.export_weights().values():
            assert_close(rows[7], torch.full_like(rows[7], -0.5))


def test_each_table_starts_in_its_own_range_and_the_store_knows_its_tables(tmp_path):
    with EmbeddingBagCollection(configs(), path=tmp_path) as ours:
        for table, rows in zip(configs(), ours.export_weights().values(), strict=True):
            low, high = table.get_weight_init_min(), table.get_weight_init_max()
            assert low <= rows.min() < rows.max() <= high
            assert rows.max() - rows.min() > 0.95 * (high - low)
    for other in (configs()[::-1], configs()[:2], [config("user", 8, 301), *configs()[1:]]):
        with pytest.raises(StoreError, match=r"'user'|'bias'"):
            EmbeddingBagCollection(other, path=tmp_path)


def test_it_serves_in_torchrecs_own_dlrm(tmp_path):
    tables = [config(name, 8, 100) for name in ("user", "item")]
    with EmbeddingBagCollection(tables, path=tmp_path) as ours:
        # Ours first, since TorchRec's fills in the configs' features.
        models = [DLRM(ours, 3, [8], [4, 1])]
        models.append(DLRM(torchrec.EmbeddingBagCollection(tables), 3, [8], [4, 1]))
        models[0].load_state_dict(models[1].state_dict())
        inputs = torch.rand(6, 3), next(batches(1))
        assert_close(models[0](*inputs), models[1](*inputs))


@pytest.mark.parametrize(
    ("words", "tables", "weighted"),
    [
        ("INT8", [config(data_type=DataType.INT8)], False),
        ("NONE", [config(pooling=PoolingType.NONE)], False),
        ("MEAN", [config(pooling=PoolingType.MEAN)], True),
        ("use_virtual_table", [config(use_virtual_table=True)], False),
        ("same name", [config(), config()], False),
        ("at least one", [], False),
    ],
)
def test_the_rest_is_refused_by_name(tmp_path, words, tables, weighted):
    with pytest.raises(InputError, match=words):
        EmbeddingBagCollection(tables, weighted, path=tmp_path / "rows")
    assert not list(tmp_path.iterdir())


def test_torchrecs_way_to_choose_an_optimizer_is_warned_of_beside_a_fused_update(tmp_path):
    with EmbeddingBagCollection(configs(), path=tmp_path, lr=1) as ours:
        _apply_optimizer_in_backward(torch.optim.SGD, ours.parameters(), {"lr": 1})
        with pytest.warns(UserWarning, match="optimizer= and lr="):
            ours(next(batches(1)))


def test_mixed_types_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="held as fp32"):
        EmbeddingBagCollection(
            [config(), config("u", data_type=DataType.FP16)], path=tmp_path
        ).close()


def test_bad_batches_are_refused(tmp_path):
    def batch(keys, ids, **more):
        ids = torch.tensor(ids)
        return KeyedJaggedTensor(keys, ids, lengths=torch.ones_like(ids), **more)

    weights = torch.ones(3)
    with EmbeddingBagCollection([config("a"), config("b")], True, path=tmp_path) as ours:
        for words, features in [
            ("KeyedJaggedTensor", {"a": torch.tensor([1])}),
            ("lacks the feature 'b'", batch(["a"], [1])),
            ("a weight for each", batch(["a", "b"], [1, 1])),
            ("ID 90 is outside 'a'", batch(["a", "b"], [90, 1], weights=weights[:2])),
            ("variable", batch(["a", "b"], [1, 1, 1], stride_per_key_per_rank=[[1], [2]])),
        ]:
            with pytest.raises(InputError, match=words):
                ours(features)


@pytest.mark.parametrize("kind", ["collection", "bag", "embedding"])
@pytest.mark.parametrize(("policy", "lookahead"), [("fbgemm", 1), ("lru", 2), ("lru", None)])
def test_simulating_the_recording_gives_the_counters_of_the_run(tmp_path, kind, policy, lookahead):
    windows = Windows()
    options = {"path": tmp_path / "rows", "record": tmp_path / "trace", "policy": policy}
    options |= {"cache_rows": 64, "l2_rows": 20, "reporters": [windows], "report_every": 1}
    options |= {"optimizer": "adagrad"} if policy == "fbgemm" else {}
    if kind == "collection":
        module, loader = EmbeddingBagCollection(configs(), **options), zip(batches(40))
    elif kind == "bag":
        module, loader = EmbeddingBag(400, 20, padding_idx=0, **options), twins.batches(40)
    else:
        module, loader = Embedding(400, 20, **options), zip(b.ids for b in twins.batches(40))
    stepper = torch.optim.Adagrad(module.parameters())
    with module:
        for batch in module.prefetched(loader, lambda b: b[0], lookahead) if lookahead else loader:
            out = module(*batch)
            loss_of(out if torch.is_tensor(out) else out.values()).backward()
            stepper.step()
            stepper.zero_grad()
    prefetch = f"lookahead:{lookahead}" if lookahead else "none"
    setup = {"policy": policy, "cache": 64, "l2": 20, "prefetch": prefetch}
    [run] = sim.simulate(tmp_path / "trace", warmup=0, **setup).runs
    assert run.config.optimizer == "adagrad"
    for name in {*COUNTERS.names, "written_bytes"} - {"cold_misses", "unwritten_reads"}:
        assert windows.column(name) == run.steps[name].tolist(), name
    assert sum(windows.column("rows_written")) > 100 and "rss_bytes" in windows[0].averages
    if kind != "embedding":
        assert sim.read_trace(tmp_path / "trace").samples == 40 * (12 if kind == "bag" else 6)


@pytest.mark.filterwarnings("ignore:.*moves only the rows")
@pytest.mark.parametrize(
    ("kind", "options", "every", "floats"),
    [("Adam", {}, 4, 60), ("SGD", {"momentum": 0.9}, 1, 40), ("SGD", {}, 99, 20)],
)
def test_a_recording_has_the_optimizer_s_state_in_its_rows(tmp_path, kind, options, every, floats):
    with EmbeddingBag(400, 20, path=tmp_path / "rows", record=tmp_path / "trace") as module:
        stepper = getattr(torch.optim, kind)(module.parameters(), **options)
        for number, batch in enumerate(twins.batches(70), 1):
            with torch.set_grad_enabled(every < 70):
                out = module(*batch)
            if out.requires_grad:
                out.sum().backward()
            if number % every == 0:
                stepper.step()
                stepper.zero_grad()
        stepper.step()
    result = sim.simulate(tmp_path / "trace")
    assert (result.trace.steps, result.runs[0].config.row_bytes) == (70, 4 * floats)
