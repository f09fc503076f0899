"""Rows follow the user's own optimizer: a script gives PyTorch's result, or an error."""

import copy
import tracemalloc
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import ssdcache.torch
from ssdcache import InputError, StateError
from ssdcache.torch import Embedding
from tests.support.scripts import DATA, assert_same_result, build, loss, rows, train
from tests.support.twins import HEIGHT, table

pytestmark = pytest.mark.filterwarnings("ignore:.*moves only the rows")
EXACT = {
    "sgd": partial(optim.SGD, lr=0.05),
    "decay": partial(optim.SGD, lr=0.05, weight_decay=0.3),
    "decay past the limit of the scale": partial(optim.SGD, lr=0.05, weight_decay=17),
    "decay to nothing": partial(optim.SGD, lr=0.0625, weight_decay=16),
    "ascent": partial(optim.SGD, lr=0.001, maximize=True, weight_decay=1, foreach=True),
    "adagrad": partial(optim.Adagrad, lr=0.1),
    "its constants": partial(
        optim.Adagrad, lr=0.1, lr_decay=0.1, eps=0.01, initial_accumulator_value=0.2
    ),
}
LAZY = {
    "momentum": partial(optim.SGD, lr=0.01, momentum=0.8, dampening=0.3, weight_decay=0.1),
    "nesterov": partial(optim.SGD, lr=0.01, momentum=0.8, nesterov=True),
    "adagrad with decay": partial(optim.Adagrad, lr=0.1, weight_decay=0.1),
    "adam": partial(optim.Adam, lr=0.01, betas=(0.7, 0.9), eps=0.01, weight_decay=0.1),
    "adamw": partial(optim.AdamW, lr=0.01, weight_decay=0.5),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_optimizers(name):
    # Adagrad's default epsilon magnifies rounding: PyTorch is itself 2e-5 from its float64.
    atol = 1e-4 if name == "adagrad" else 1e-5
    with warnings.catch_warnings(action="error", category=UserWarning):
        trained = assert_same_result(lambda m: train(m, EXACT[name](m.parameters())), atol=atol)
    assert (trained - 0.3 * table()).abs().max() > 0.01


def test_sparse_adam_with_its_constants():
    def script(model):
        train(model, optim.SparseAdam(model[0].parameters(), 0.05, (0.7, 0.9), 0.01))

    assert_same_result(script, sparse=True)


@pytest.mark.parametrize("name", LAZY)
def test_the_other_optimizers_move_the_rows_that_a_step_used_and_say_so_once(name):
    theirs, ours = build(nn), build(ssdcache.torch, cache_rows=32)
    optimizer, weight = LAZY[name](theirs.parameters()), theirs[0].weight
    for batch in DATA:
        state = {k: v.clone() for k, v in optimizer.state[weight].items() if v.ndim}
        before, unused = weight.detach().clone(), ~torch.isin(torch.arange(HEIGHT), batch.ids)
        train(theirs, optimizer, [batch])
        weight.data[unused] = before[unused]
        for key, value in optimizer.state[weight].items():
            if value.ndim:
                value[unused] = state[key][unused] if key in state else 0
    with pytest.warns(UserWarning, match="moves only the rows") as caught:
        train(ours, LAZY[name](ours.parameters()))
    assert len(caught) == 1
    torch.testing.assert_close(rows(ours), rows(theirs), rtol=1e-4, atol=1e-5)


def adagrad(model, eps=1e-3, **options):
    return optim.Adagrad(model.parameters(), lr=0.1, eps=eps, **options)


def loss_scaling(model, **options):
    optimizer = optim.SGD(model.parameters(), lr=0.05, **options)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for number, batch in enumerate(DATA):
        out = model[0](*batch)
        if number == 5:  # only the rows' gradient overflows
            out.register_hook(lambda grad: grad * torch.inf)
        optimizer.zero_grad()
        scaler.scale((model[1](out) - 1).square().mean()).backward()
        if not options:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()


def loss_scaling_in_a_fused_optimizer(model):
    loss_scaling(model, fused=True)


def accumulation_and_skipped_steps(model):
    optimizer = adagrad(model)
    for number, batch in enumerate(DATA, 1):
        (loss(model, batch) + loss(model, DATA[-number])).backward()
        if number % 6 == 0:
            if number != 12:
                optimizer.step()
            model.zero_grad(set_to_none=number != 18)


def no_zero_grad(model):
    optimizer = optim.SGD(model.parameters(), lr=0.001)
    for batch in DATA:
        loss(model, batch).backward()
        optimizer.step()


def clipping_in_every_way(model):
    parameters, optimizer = list(model.parameters()), adagrad(model, eps=0.1)
    for order in (1, 2, torch.inf):
        train(model, optimizer, DATA[:4], partial(clip_grad_norm_, parameters, 0.1, order))
    train(model, optimizer, DATA[:4], partial(clip_grad_value_, parameters, 0.01))


def editing_the_gradient(model):
    def edit():
        grad = model[0].weight.grad
        grad[0] = 0
        grad.data[1].mul_(3)
        grad /= 2

    optimizer = optim.SGD(model.parameters(), lr=0.05)
    train(model, optimizer, DATA[:5], edit)
    model[0].weight.register_hook(lambda grad: grad * (torch.arange(HEIGHT)[:, None] % 2))
    train(model, optimizer, DATA[:5])


def groups_a_schedule_and_a_closure(model):
    groups = [{"params": model[0].weight, "lr": 0.5}, {"params": model[1].parameters()}]
    optimizer = optim.SGD(groups, lr=0.05)
    schedule = optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
    for batch in DATA:
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: loss(model.eval(), batch).backward())
        schedule.step()


def only_the_head(model):
    train(model, optim.Adam(model[1].parameters()))


def freezing_midway(model):
    optimizer = adagrad(model)
    for frozen in (False, True, False):
        model[0].weight.requires_grad = not frozen
        train(model, optimizer, DATA[:5])


def by_hand(model):
    for batch in DATA:
        grads = torch.autograd.grad(loss(model, batch), list(model.parameters()))
        with torch.no_grad():
            for parameter, grad in zip(model.parameters(), grads, strict=True):
                parameter -= 0.05 * grad


def a_new_optimizer_for_each_phase(model):
    first = adagrad(model)
    for optimizer in (first, EXACT["decay"](model.parameters()), adagrad(model), first):
        train(model, optimizer, DATA[:6])


def going_back_with_the_optimizer_as_it_is(model):
    optimizer = adagrad(model)
    train(model, optimizer, DATA[:6])
    best = copy.deepcopy(model.state_dict())
    for state in (best, build(nn).state_dict()):
        train(model, optimizer, DATA[6:12])
        model.load_state_dict(state)
    train(model, optimizer, DATA[12:])


def resuming(model):
    optimizer = adagrad(model, lr_decay=0.1)
    train(model, optimizer, DATA[:9])
    torch.save([model.state_dict(), optimizer.state_dict()], "saved.pt")
    train(model, optimizer, DATA[:3])
    resumed = build(nn if type(model[0]) is nn.EmbeddingBag else ssdcache.torch)
    for each, own in ((model, optimizer), (resumed, adagrad(resumed))):
        for target, state in zip((each, own), torch.load("saved.pt"), strict=True):
            target.load_state_dict(state)
        train(each, own, DATA[9:])
    assert torch.equal(rows(model), rows(resumed))


def copying_the_model_with_its_optimizer(model):
    optimizer = adagrad(model)
    train(model, optimizer, DATA[:6])
    twin, its = copy.deepcopy((model, optimizer))
    train(model, optimizer)
    train(twin, its, DATA[6:12])
    torch.save((twin, its), "whole.pt")
    train(twin, its)
    twin, its = torch.load("whole.pt", weights_only=False)
    train(twin, its, DATA[12:])
    return twin


def a_penalty_and_an_average_over_parameters(model):
    optimizer, average = adagrad(model), optim.swa_utils.AveragedModel(model)
    for batch in DATA[:8]:
        optimizer.zero_grad()
        (loss(model, batch) + sum(p.norm() for p in model.parameters())).backward()
        optimizer.step()
        average.update_parameters(model)
    return average.module


@pytest.mark.parametrize(
    "script",
    [
        loss_scaling,
        loss_scaling_in_a_fused_optimizer,
        accumulation_and_skipped_steps,
        no_zero_grad,
        clipping_in_every_way,
        editing_the_gradient,
        groups_a_schedule_and_a_closure,
        only_the_head,
        freezing_midway,
        by_hand,
        a_new_optimizer_for_each_phase,
        going_back_with_the_optimizer_as_it_is,
        resuming,
        copying_the_model_with_its_optimizer,
        a_penalty_and_an_average_over_parameters,
    ],
)
def test_a_script_gives_pytorchs_result(script):
    assert_same_result(script, {"l2_rows": 20})


def test_a_named_store_keeps_decayed_rows_for_every_reader(tmp_path):
    def script(model):
        train(model, EXACT["decay"](model.parameters()))

    trained = assert_same_result(script, {"path": tmp_path})
    with Embedding(*trained.shape, path=tmp_path, lr=1) as fused:
        torch.testing.assert_close(fused.export_weights(), trained)
        torch.testing.assert_close(torch.from_numpy(fused.cache.export_rows([3])), trained[3:4])
        fused(torch.tensor([3])).sum().backward()
        trained[3] -= 1
        torch.testing.assert_close(fused.export_weights(), trained)


class Custom(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (optim.RMSprop, "RMSprop"),
        (optim.LBFGS, "LBFGS"),
        (Custom, "Custom"),
        (partial(optim.Adam, amsgrad=True), "amsgrad"),
    ],
)
def test_any_other_optimizer_is_refused_before_anything_moves(optimizer, words):
    model = build(ssdcache.torch)
    with pytest.raises(InputError, match=words):
        train(model, optimizer(model.parameters()))
    assert torch.equal(model[1].weight, build(nn)[1].weight)
    model[0].requires_grad_(False).zero_grad()
    optimizer(model.parameters()).step(lambda: loss(model, DATA[0]))


def test_an_optimizer_whose_state_the_rows_cannot_have_is_refused():
    for package, words in ((nn, "PyTorch's own"), (ssdcache.torch, "saved together")):
        other, model = build(package), build(ssdcache.torch)
        train(other, theirs := adagrad(other), DATA[:3])
        (optimizer := adagrad(model)).load_state_dict(theirs.state_dict())
        with pytest.raises(StateError, match=words):
            train(model, optimizer)


def test_a_program_that_counted_on_a_fused_update_is_told(tmp_path):
    embedding = Embedding(9, 4, path=tmp_path)
    with pytest.raises(StateError, match="optimizer= or lr="):
        embedding.lr = 0.1
    embedding(torch.tensor([1])).sum().backward()
    with pytest.warns(UserWarning, match="optimizer= or lr="):
        embedding.close()


def test_accumulated_gradients_take_the_memory_of_their_distinct_rows():
    embedding, ids = Embedding(10**9, 64), torch.arange(1000)
    for _ in range(8):
        embedding(ids).sum().backward()
    tracemalloc.start()
    try:
        for _ in range(200):
            embedding(ids).sum().backward()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * 1000 * 64 * 4 and (embedding.weight.grad[:3] == 208).all()
