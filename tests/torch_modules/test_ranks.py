"""One table on several ranks, against PyTorch's modules under DistributedDataParallel.

The functions that tests hand to `on` run on every rank, in other processes.
"""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sim
import ssdcache.torch
from ssdcache import InputError, StateError, StoreError
from ssdcache.stats.metrics import COUNTERS
from ssdcache.torch import EmbeddingBag, list_snapshots, prune_snapshots
from tests.support.exhaustive import all_in_ci
from tests.support.ranks import TIMEOUT_SECONDS
from tests.support.twins import DIM, HEIGHT, Batch, Windows, assert_close, batches, table

ROOT = Path(__file__).parents[2]
EMPTY = Batch(torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.long))
EVERY_ROW = Batch(torch.arange(HEIGHT), torch.arange(HEIGHT))


class Model(nn.Module):
    def __init__(self, package, kind="bag", **options):
        super().__init__()
        self.kind = kind
        if package is not nn:
            options = {"cache_rows": 32} | options
        if kind == "collection":
            self.table = collection(package, options)
        elif kind == "embedding":
            self.table = package.Embedding(HEIGHT, DIM, padding_idx=1, **options)
        else:
            mode = "mean" if kind == "mean" else "sum"
            self.table = package.EmbeddingBag(HEIGHT, DIM, mode=mode, **options)
        self.top = nn.Linear(2 * DIM + 8 if kind == "collection" else DIM, 1)

    def inputs(self, batch):
        if self.kind != "collection":
            return batch.ids
        import torchrec

        ids, lengths = batch.ids, batch.offsets.diff(append=torch.tensor([len(batch.ids)]))
        if not len(lengths):  # TorchRec's own collection fails without a sample
            lengths = torch.tensor([0])
        values = torch.cat([ids % 101, (7 * ids) % 101, ids])
        return torchrec.KeyedJaggedTensor(["a", "b", "c"], values, lengths=lengths.repeat(3))

    def forward(self, batch):
        if self.kind == "collection":
            out = self.table(self.inputs(batch)).values()
        elif self.kind == "embedding":
            out = self.table(batch.ids)
        elif self.kind == "weighted":
            out = self.table(*batch, per_sample_weights=self.top.bias * batch.ids.cos())
        elif self.kind == "checkpointed":
            look_up = lambda bias: self.table(*batch) + bias  # noqa: E731
            out = checkpoint(look_up, self.top.bias, use_reentrant=True)
        elif self.kind == "skipping" and not len(batch.ids):
            out = torch.zeros(1, DIM)
        elif self.kind == "tied":
            out = (self.table(*batch) @ self.table.weight.T)[:, :DIM] / 4
        else:
            out = self.table(*batch)
        return (self.top(out) - 1).square().sum() / 64


def collection(package, options):
    import torchrec

    config = torchrec.EmbeddingBagConfig
    tables = [
        config(101, DIM, "odd", feature_names=["a", "b"]),
        config(HEIGHT, 8, "narrow", feature_names=["c"]),
    ]
    return (torchrec if package is nn else package).EmbeddingBagCollection(tables, **options)


def twins(kind="bag", wrapper=None, **options):
    """Each rank has other weights, of which rank 0's count."""
    torch.manual_seed(dist.get_rank())
    theirs, ours = Model(nn, kind), Model(ssdcache.torch, kind, **options)
    ours.load_state_dict(theirs.state_dict())
    return [DistributedDataParallel(model, **wrapper or {}) for model in (theirs, ours)]


def data(steps=6):
    """Of another size on each rank, and now and then empty on the last."""
    rank = dist.get_rank()
    own = list(batches(steps, seed=rank, bags=12 - 3 * rank))
    return [EMPTY if at % 4 == 2 and rank == dist.get_world_size() - 1 else each
            for at, each in enumerate(own)]  # fmt: skip


def train(model, optimizer=None, loader=None, *, every=1, before_step=None, scaler=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    scaler, seen = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for at, batch in enumerate(loader or data(), 1):
        with model.no_sync() if at % every else nullcontext():
            scaler.scale(loss := model(batch)).backward()
        seen.append(loss.detach())
        if not at % every:
            scaler.unscale_(optimizer)
            seen += [before_step(model)] if before_step else []
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return seen


def weights(model):
    module = getattr(model, "module", model).table
    if not hasattr(module, "export_weights"):
        return [weight.detach() for weight in module.parameters()]
    exported = module.export_weights()
    return list(exported.values()) if isinstance(exported, dict) else [exported]


def assert_alike(theirs, ours):
    assert_close(weights(ours), weights(theirs))
    assert_close(*(getattr(model, "module", model).top.weight for model in (ours, theirs)))


def prefetched(model, loader):
    if not hasattr(model.module.table, "prefetched"):
        return loader
    return model.module.table.prefetched(loader, model.module.inputs)


def clipped(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.3)


def clipped_by_value(model):
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    return model.module.table.weight.grad.to_dense()[:]


def overflowing(model):
    """Only one rank's rows overflow, in one step, and every rank must skip that."""

    def spoil(module, _, out):
        if next(steps) == 3 and dist.get_rank() == 1:
            out.register_hook(lambda grad: grad * torch.inf)

    steps = iter(range(100))
    model.module.table.register_forward_hook(spoil)
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    train(model, scaler=scaler, before_step=clipped)
    return scaler.get_scale()


def twice_averaged(model):
    def once_more(model):
        model.module.table.weight.grad.mul_(0.5)
        if dist.get_rank() == 0:
            model.module.table.weight.grad.sum()  # which fetches the others' rows
        model(data()[0]).backward()
        return clipped(model)

    return train(model, before_step=once_more)


def by_hand(model):
    for batch in data():
        model(batch).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad(set_to_none=False)


def edited(model):
    weight = model.module.table.weight
    view = weight.data[3:5]
    train(model)
    weight.data[7] = 2
    weight.data.mul_(0.5)
    train(model)
    return view.clone(), weight[torch.tensor([7, 8, 9])].detach()


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), lr=0.05, eps=1e-3)


SCRIPTS = {
    "plain": train,
    "adagrad": lambda m: train(m, adagrad(m), prefetched(m, data())),
    "decay": lambda m: train(m, torch.optim.SGD(m.parameters(), lr=0.1, weight_decay=0.2)),
    "clipped": lambda m: train(m, before_step=clipped),
    "by value": lambda m: train(m, before_step=clipped_by_value),
    "scaled": overflowing,
    "no_sync": lambda m: train(m, loader=prefetched(m, iter(data())), every=3, before_step=clipped),
    "twice averaged": twice_averaged,
    "by hand": by_hand,
    "edited": edited,
}


def follow(kind, script, options, wrapper=None):
    theirs, ours = twins(kind, wrapper, **options)
    with ours.module.table:
        assert_close(SCRIPTS[script](ours), SCRIPTS[script](theirs))
        assert_alike(theirs, ours)


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_gives_pytorchs_result(on, script):
    on(2, follow, "bag", script, {"path": "rows"} if script in ("adagrad", "edited") else {})


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("kind", ["embedding", "mean", "weighted", "checkpointed", "tied"])
def test_so_does_every_way_to_look_up(on, kind):
    on(2, follow, kind, "clipped", {"l2_rows": 40})


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["bag", "embedding", "collection"])
def test_on_three_ranks(on, kind):
    for script in ("adagrad", "no_sync", "clipped" if kind == "collection" else "scaled"):
        on(3, follow, kind, script, {"path": script})
    on(3, fuse, kind, "sgd", "backward", 2)


@pytest.mark.parametrize(
    ("kind", "option"), [("skipping", "find_unused_parameters"), ("bag", "static_graph")]
)
def test_under_the_wrappers_options(on, kind, option):
    on(2, follow, kind, "clipped", {}, {option: True})


def fuse(kind, optimizer, update_on, every):
    theirs, ours = twins(kind, optimizer=optimizer, lr=0.1, update_on=update_on, path=every * "r")
    rows = theirs.module.table.parameters()
    stepper = torch.optim.SGD(rows, 0.1) if optimizer == "sgd" else torch.optim.Adagrad(rows, 0.1)
    for model, own in ((theirs, stepper), (ours, ours.module.table.fused_optimizer)):
        scaler = torch.amp.GradScaler("cpu", init_scale=8)

        def step(model, own=own, scaler=scaler):
            scaler.step(own)
            own.zero_grad()

        dense = torch.optim.SGD(model.module.top.parameters(), lr=0.1)
        train(model, dense, prefetched(model, data()), every=every, before_step=step, scaler=scaler)
    with ours.module.table:
        assert_alike(theirs, ours)


@pytest.mark.parametrize(
    ("ranks", "optimizer", "update_on", "every"),
    [(2, "sgd", "backward", 1), (2, "adagrad", "backward", 2), (2, "adagrad", "step", 3),
     (1, "adagrad", "backward", 2)],
)  # fmt: skip
def test_a_fused_update_takes_the_mean_gradient(on, ranks, optimizer, update_on, every):
    on(ranks, fuse, "bag", optimizer, update_on, every)


def nothing_dense():
    ends = []
    for package in (nn, ssdcache.torch):
        model = DistributedDataParallel(package.Embedding.from_pretrained(table(), freeze=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in data():
            optimizer.zero_grad()
            model(batch.ids).square().sum().backward()
            optimizer.step()
        ends.append(model.module.weight.detach()[:].clone())
        assert list(model.state_dict()) == ["module.weight"]
    assert_close(*ends)


def test_a_model_may_be_one_table_and_nothing_else(on):
    on(2, nothing_dense)


class Two(nn.Module):
    """A sparse table that is called twice, and one that is frozen."""

    def __init__(self, package):
        super().__init__()
        self.table = package.EmbeddingBag.from_pretrained(table(), freeze=False, sparse=True)
        self.frozen = package.Embedding.from_pretrained(table())
        torch.manual_seed(0)
        self.top = nn.Linear(DIM, 1)

    def forward(self, batch):
        out = self.table(*batch) * self.table(batch.ids // 2, batch.offsets)
        return self.top(out).square().sum() + self.frozen(batch.ids).sum()


def wrapped_again():
    ends = []
    for package in (nn, ssdcache.torch):
        model = pickle.loads(pickle.dumps(Two(package)))
        optimizer = torch.optim.SparseAdam(model.table.parameters(), lr=0.05, eps=1e-3)
        losses = train(DistributedDataParallel(model), optimizer)
        gc.collect()
        again = DistributedDataParallel(model)
        losses += train(torch.compile(again, backend="eager"), optimizer)
        twin = copy.deepcopy(again)
        losses += train(twin)
        ends.append([losses, weights(twin), weights(model)])
    assert_close(*ends)


@pytest.mark.exhaustive
def test_a_model_is_pickled_wrapped_again_compiled_and_copied(on):
    on(2, wrapped_again)


class Either(nn.Module):
    def __init__(self, package):
        super().__init__()
        self.tables = nn.ModuleList(
            package.EmbeddingBag.from_pretrained(table(), freeze=False) for _ in range(2)
        )
        self.calls = dist.get_rank()

    def forward(self, batch):
        self.calls += 1
        return self.tables[self.calls % 2](*batch).square().sum() / 64


def each_its_own_table():
    ends = []
    with patch("ssdcache.torch.owner._MEETING_SECONDS", 2 * TIMEOUT_SECONDS):
        for package in (nn, ssdcache.torch):
            model = DistributedDataParallel(Either(package), find_unused_parameters=True)
            ends.append([train(model), [each.detach()[:].clone() for each in model.parameters()]])
    assert_close(*ends)


def test_ranks_that_use_different_tables_do_not_wait_for_each_other(on):
    on(2, each_its_own_table)


def new_rows(path):
    torch.manual_seed(dist.get_rank())
    with EmbeddingBag(HEIGHT, DIM, path=path) as bag:
        DistributedDataParallel(bag)
        first = bag.export_weights()
        torch.manual_seed(10 + dist.get_rank())
        nn.init.uniform_(bag.weight)
        return first.numpy(), bag.export_weights().numpy()


def test_new_rows_are_those_of_one_process_with_rank_0s_seed(on):
    [alone], shared = on(1, new_rows, None), on(2, new_rows, None) + on(2, new_rows, "rows")
    assert all((own == one).all() for each in shared for own, one in zip(each, alone, strict=True))


def unwrapped():
    rank = dist.get_rank()
    theirs, ours = Model(nn), Model(ssdcache.torch, path=f"rows-{rank}", record=f"trace-{rank}")
    ours.load_state_dict(theirs.state_dict())
    for model in (theirs, ours):
        train(model, loader=data(3 + rank))
    assert_alike(theirs, ours)
    ours.table.close()
    for turn in range(2):
        if turn == rank:
            second = Model(ssdcache.torch, path="taken")
        dist.barrier()
    with pytest.raises(StoreError, match=r"already open.*wrap") if rank else nullcontext():
        train(second)
    second.table.close()
    return weights(theirs)[0].numpy()


@pytest.mark.exhaustive
def test_a_model_that_is_not_wrapped_stays_local(on):
    for rank, expected in enumerate(on(2, unwrapped)):
        with EmbeddingBag(HEIGHT, DIM, path=f"rows-{rank}") as bag:
            assert_close(bag.export_weights().numpy(), expected)
        assert sim.read_trace(f"trace-{rank}").steps == 3 + rank


def refusals():
    from torch.distributed._composable import replicate
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    mesh, cpu = dist.init_device_mesh("cpu", (2,)), torch.device("cpu")
    for options in ({}, {"lr": 0.1}):
        for wrap in (
            lambda model: fully_shard(model, mesh=mesh),
            lambda model: FullyShardedDataParallel(model, device_id=cpu),
            lambda model: replicate(model)(data()[0]),
        ):
            with pytest.raises(ssdcache.Error, match="FSDP"):
                wrap(Model(ssdcache.torch, **options))
        theirs, ours = twins(**options)
        with pytest.raises(StateError, match="wrapper itself"):
            train(ours.module)
        ours.zero_grad()
        if dist.get_rank() == 0:
            with pytest.raises(StateError, match="rank 1 has ended"):
                ours.module.load_state_dict(theirs.module.state_dict())
        else:
            ours.module.table._storage.ranks.close(0)
        ours.module.table.close()
    _, ours = twins()
    with pytest.raises(InputError, match="optimizer of its own"):
        train(ours, ZeroRedundancyOptimizer(ours.parameters(), torch.optim.SGD, lr=0.1))
    with pytest.raises(StateError, match=r"rank . is to .*, and rank . to "):
        [nn.init.zeros_, lambda weight: weight.mul_(2)][dist.get_rank()](ours.module.table.weight)
    _, ours = twins()
    with pytest.raises(StateError, match="empty batches"), ours.join():
        train(ours)


@pytest.mark.exhaustive
def test_what_would_train_different_tables_is_refused(on):
    on(2, refusals)


def on_rank_0_alone(others_wait):
    theirs, ours = twins(path=f"rows-{others_wait}")
    saved = []

    def look(model):
        """Between the backward pass and the step, to which the others have hurried on."""
        if dist.get_rank() == 0:
            with torch.no_grad():
                losses = [model(EVERY_ROW), *map(model.module, prefetched(model, data(2)))]
            saved.append((copy.deepcopy(model.module.state_dict()), model.module(EVERY_ROW)))
            losses += [weights(model)[0].clone(), copy.deepcopy(model.module)(EVERY_ROW).detach()]
        if others_wait:
            dist.barrier()
        return losses if dist.get_rank() == 0 else None

    seen = [train(m, loader=prefetched(m, data(2)), before_step=look) for m in (theirs, ours)]
    assert_close(*seen)
    if dist.get_rank() == 0:
        assert_close(ours(EVERY_ROW), theirs(EVERY_ROW))  # as if to train
    with ours.module.table:
        assert_alike(theirs, ours)
    for state, loss in saved[2:]:
        (alone := Model(ssdcache.torch)).load_state_dict(state)
        assert_close(alone(EVERY_ROW), loss)


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("others_wait", [False, True])
def test_rank_0_alone_can_evaluate_and_save(on, others_wait):
    on(2, on_rank_0_alone, others_wait)


def resume(name, first, before_wrapping, options):
    """Three more steps from the files of an earlier job, and files of its own."""
    for package, own in ((nn, {}), (ssdcache.torch, options)):
        torch.manual_seed(dist.get_rank())
        model, file = Model(package, **own), f"{package.__name__}-%s.pt"
        saved = torch.load(file % first if first else "start.pt")
        if before_wrapping:
            model.load_state_dict(saved["model"])
        wrapped = DistributedDataParallel(model)
        if not before_wrapping:
            model.load_state_dict(saved["model"])
        optimizer = adagrad(wrapped)
        if first:
            optimizer.load_state_dict(saved["optimizer"])
        train(wrapped, optimizer, data(3))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        if dist.get_rank() == dist.get_world_size() - 1:
            torch.save(state, file % name)
        train(wrapped, optimizer, data(1))
        if package is nn:
            theirs = model
    with model.table:
        assert_alike(theirs, model)


@pytest.mark.exhaustive(every=2)
@pytest.mark.parametrize("before_wrapping", [False, True])
def test_a_state_dict_loads_on_any_number_of_ranks(on, before_wrapping):
    torch.save({"model": Model(nn).state_dict()}, "start.pt")
    jobs = [(2, {"path": "rows"}), (2, {"path": "rows"}), (1, {}), (2, {})]
    for at, (ranks, options) in enumerate(jobs + all_in_ci([(3, {}), (2, {})], otherwise=[])):
        on(ranks, resume, at + 1, at, before_wrapping, options)
    assert sorted(os.listdir("rows")) == ["rank-0-of-2", "rank-1-of-2"]  # noqa: PTH208
    assert len(list_snapshots("rows.snapshots")) == 2
    [pruned] = prune_snapshots("rows.snapshots", keep=["ssdcache.torch-2.pt"])
    assert pruned.size_bytes > 0 and not pruned.path.exists()
    [kept] = list_snapshots("rows.snapshots")
    (kept.path / "rank-1-of-2").rename("elsewhere")
    with pytest.raises(StoreError, match=r"lacks rank-1-of-2.*shared file system"):
        Model(ssdcache.torch).load_state_dict(torch.load("ssdcache.torch-2.pt")["model"])


def save_twice_from_one_state():
    _, first = twins()
    start, ends = first.state_dict(), []
    for steps in (data(2)[:1], data(2)[1:]):
        _, model = twins()
        model.load_state_dict(start)
        train(model, loader=steps)
        ends.append((model.state_dict(), weights(model)))
    for state, expected in ends:
        first.load_state_dict(state)
        assert_close(weights(first), expected)


def test_jobs_that_resume_from_one_state_dict_have_snapshots_of_their_own(on):
    on(2, save_twice_from_one_state)


def through_a_distributed_checkpoint():
    import torch.distributed.checkpoint as dcp

    theirs, ours = twins()
    for model in (theirs, ours):
        train(model)
    dcp.save(ours.state_dict(), checkpoint_id="saved")
    ours.module.table.checkpoint("rows")
    train(ours)
    with pytest.raises(InputError, match="exists"):
        ours.module.table.checkpoint("rows")
    dcp.load(state := ours.state_dict(), checkpoint_id="saved")
    ours.load_state_dict(state)
    assert_alike(theirs, ours)
    train(ours)
    ours.module.table.restore("rows")
    assert_close(weights(ours), weights(theirs))


@pytest.mark.exhaustive
def test_checkpoints_of_pytorchs_and_of_our_own(on):
    on(2, through_a_distributed_checkpoint)


def go_on(path):
    with (model := Model(ssdcache.torch, path=path.format(dist.get_rank()), lr=0.1)).table as bag:
        if not bag.is_new and dist.get_world_size() > 1 and path != "alone":
            with pytest.raises(StateError, match="wrap the model"):
                bag.export_weights()
        wrapped = DistributedDataParallel(model)
        before = bag.export_weights().numpy()
        train(wrapped)
        return bag.is_new, before, bag.export_weights().numpy()


def refused(path, message):
    with pytest.raises(StoreError, match=message):
        DistributedDataParallel(Model(ssdcache.torch, path=path.format(dist.get_rank()), lr=0.1))


@pytest.mark.exhaustive
def test_a_named_store_goes_on_with_its_own_number_of_ranks(on):
    for path in ("rows-{}", "rows"):
        [_, (was_new, _, end)], [(is_new, start, last), _] = on(2, go_on, path), on(2, go_on, path)
        assert was_new and not is_new and (start == end).all() and (last != end).any()
    on(1, refused, "rows", r"for 2 ranks, and this job has 1.*restore")
    with EmbeddingBag(HEIGHT, DIM, lr=0.1) as bag:
        bag.restore("rows")
        assert (bag.export_weights().numpy() == last).all()
    Path("rows-0").rename("moved")
    on(2, refused, "rows-{}", "parts of one table")
    on(1, go_on, "alone")
    on(2, refused, "alone", r"for 1 rank, and this job has 2.*restore")


def record(kind, options, loop):
    windows = Windows()
    own = {"record": "trace", "reporters": [windows], "report_every": 1, "cache_rows": 64}
    _, model = twins(kind, **own, **options)

    def disturb(model):
        if dist.get_rank() == 0:
            with torch.no_grad():
                model(EVERY_ROW)
            time.sleep(next(delays, 0))

    delays = iter([0, 0.7])
    with model.module.table:
        loader, optimizer = data(24), torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in prefetched(model, loader) if loop else loader:
            train(model, optimizer, [batch])
            disturb(model)
    assert {window.rank for window in windows} == {dist.get_rank()}
    return [window.averages for window in windows]


@pytest.mark.parametrize(
    ("ranks", "kind", "policy", "prefetch"),
    [
        (2, "bag", "lrfu", "window:16"),
        pytest.param(3, "collection", "lru", "lookahead:2", marks=pytest.mark.exhaustive),
        pytest.param(3, "collection", "fbgemm", "none", marks=pytest.mark.exhaustive),
    ],
)
def test_the_simulator_gives_each_ranks_counters(on, ranks, kind, policy, prefetch):
    scheme = {"policy": policy, "prefetch": prefetch}
    live = on(ranks, record, kind, scheme, prefetch != "none")
    [run] = sim.simulate("trace", cache=64, warmup=0, **scheme).runs
    assert run.config.sharding == "hash"
    for name in {*COUNTERS.names} - {"cold_misses", "unwritten_reads"}:
        by_step = [sum(own[name] for own in step) for step in zip(*live, strict=True)]
        assert by_step == run.steps[name].tolist(), name
    for steps, simulated in zip(live, run.ranks, strict=True):
        for name in ("requested_indices", "unique_indices", "rows_read", "rows_written"):
            assert sum(step[name] for step in steps) == getattr(simulated, name) > 0, name
    with pytest.raises(InputError, match="no --sharding hash"):
        sim.simulate("trace", cache=64, sharding="hash", stack="torchrec-ssd")
    assert sim.simulate("trace", stack="torchrec-uvm").runs[0].config.sharding == "table"


def traffic():
    """The bytes that a rank sends for a step, and the reads that a loop has made before one."""
    _, model = twins(cache_rows=1024)
    link, sent = model.module.table._storage.ranks.link, []
    group = link._group

    class Counting:
        recv = group.recv

        def send(self, tensors, *more):
            sent.append(tensors[0].nbytes)
            return group.send(tensors, *more)

    link._group = Counting()
    train(model, loader=[Batch(torch.arange(100_000) % 10, torch.tensor([0]))])
    assert 10 * DIM * 4 < sum(sent) < 5000
    loader = [Batch(100 * at + torch.arange(50) + 50 * dist.get_rank(), torch.tensor([0]))
              for at in (1, 2, 3)]  # fmt: skip
    engine = model.module.table.cache.engine
    for batch in islice(prefetched(model, iter(loader)), 1):
        train(model, loader=[batch])
        held = engine.run(lambda: set(engine.planner.keys.tolist()))
    assert set(range(200 + dist.get_rank(), 300, 2)) <= held and not held & {300, 301}


def test_distinct_rows_are_sent_and_coming_ones_are_fetched_early(on):
    on(2, traffic)


def wait_in_vain():
    _, model = twins()
    train(model)
    if dist.get_rank() == 0:
        with pytest.raises(StateError, match="rank 1 did not come"):
            nn.init.zeros_(model.module.table.weight)
    dist.barrier()  # which would time out, if rank 0 had waited for as long
    train(model)
    assert weights(model)[0].abs().min() > 0
    time.sleep(2 * dist.get_rank())  # but a rank that is only late is waited for
    nn.init.zeros_(model.module.table.weight)
    assert not weights(model)[0].any()


@pytest.mark.exhaustive
def test_a_change_that_others_do_not_come_to_is_given_up(on):
    on(2, wait_in_vain)


def one_job_after_another():
    """Rank 1 builds the next model, while rank 0 still reads the last."""
    ends = []
    for _ in range(2):
        model = DistributedDataParallel(Model(ssdcache.torch, path="rows"))
        if dist.get_rank() == 0 and ends:
            assert_close(weights(model), ends[0])
        train(model, loader=data(2))
        if dist.get_rank() == 0:
            time.sleep(1)
            ends.append(weights(model))
        del model


@pytest.mark.exhaustive
def test_a_path_is_reopened_only_when_all_ranks_are_done_with_it(on):
    on(2, one_job_after_another)


def lose_a_rank():
    _, model = twins(path="rows")
    train(model)
    model.module.table.flush()
    end = weights(model)[0].numpy()
    torch.save(model.module.state_dict(), f"model-{dist.get_rank()}.pt")
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.2)
    began = time.monotonic()
    for use in (train, weights, nn.Module.state_dict):
        with pytest.raises(StateError, match=r"rank 1.* has died, or did not answer"):
            use(model)
    model.module.table.close()
    torch.save((torch.tensor(end), time.monotonic() - began), "end.pt")


def resume_after_the_loss():
    with (model := Model(ssdcache.torch, path="rows")).table:
        model.load_state_dict(torch.load("model-0.pt"))
        return weights(DistributedDataParallel(model))[0].numpy()


@pytest.mark.exhaustive
def test_the_others_hear_of_a_killed_rank_and_the_stores_open(on):
    with pytest.raises(EOFError):
        on(2, lose_a_rank)
    end, seconds = torch.load("end.pt")
    with EmbeddingBag(HEIGHT, DIM) as bag:
        bag.restore("rows")
        assert torch.equal(bag.export_weights(), end) and seconds < TIMEOUT_SECONDS
    assert all((own == end.numpy()).all() for own in on(2, resume_after_the_loss))


def torchrun(*arguments):
    command = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    address = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    return subprocess.run(
        [sys.executable, *command.split(), *address.split(), *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )


SAVES_LAST = """
import sys, time, torch, torch.distributed as dist
from ssdcache.torch import Embedding
table = Embedding(10, 2, path=sys.argv[1], init_range=(0, 0))  # before there is a group
dist.init_process_group("gloo")
model, rank = torch.nn.parallel.DistributedDataParallel(table), dist.get_rank()
model(torch.tensor([rank, 5])).sum().backward()
torch.optim.SGD(model.parameters(), lr=1).step()
if sys.argv[1] == "fails":
    assert rank == 0
    dist.barrier()
if sys.argv[1] == "exits":
    sys.exit(3) if rank else dist.barrier()
dist.destroy_process_group()
if rank == 0:
    time.sleep(2)
    torch.save(table.state_dict(), "model.pt")
"""


@pytest.mark.exhaustive
def test_a_rank_that_ends_waits_for_rank_0_unless_it_failed():
    Path("train.py").write_text(SAVES_LAST)
    ran = torchrun("train.py", "rows")
    assert ran.returncode == 0, ran.stderr
    (alone := ssdcache.torch.Embedding(10, 2)).load_state_dict(torch.load("model.pt"))
    assert alone.export_weights()[:6, 0].tolist() == [-0.5, -0.5, 0, 0, 0, -1]
    ran = torchrun("train.py", "fails")
    assert "AssertionError" in ran.stderr and ran.returncode
    ran = torchrun("train.py", "exits")  # the group's timeout is far longer than the test's
    assert ran.returncode and Path("exits/rank-1-of-2").exists()


@pytest.mark.exhaustive
def test_the_example_runs_under_torchrun_and_resumes_on_one_process():
    flags = [ROOT / "examples" / "dlrm.py", "--every", "20", "--steps"]
    ran = torchrun(*flags, "40")
    assert ran.returncode == 0, ran.stderr
    first, second = (float(line.split()[-1]) for line in ran.stdout.split("\n") if "loss" in line)
    assert second < 0.9 * first and "rank 1's cache" in ran.stdout
    alone = subprocess.check_output([sys.executable, *flags, "41"], text=True)
    assert (
        "resumed from step 40" in alone and float(alone.split("loss")[1].split()[0]) < 0.9 * first
    )
