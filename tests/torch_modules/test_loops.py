"""Ordinary training loops, each against PyTorch's own module."""

import itertools
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ssdcache import InputError, StateError
from ssdcache.runtime.step_queue import OPEN_LOOKUPS
from tests.support.twins import DIM, HEIGHT, Twins, Windows, assert_close, batches, loss_of


def ids_of(batch):
    return batch.ids


def watched(path, **options):
    windows = Windows()
    ours = {"reporters": [windows], "report_every": 1, "store_metrics": False}
    return Twins(path, ours=ours, **options), windows


@pytest.mark.parametrize("calls", [2, OPEN_LOOKUPS + 3])
@pytest.mark.parametrize("declared", ["none", "first", "all"])
def test_several_calls_before_one_backward_are_one_update(tmp_path, calls, declared):
    twins, windows = watched(tmp_path, optimizer="adam")
    loader = zip(*(batches(15, seed) for seed in range(calls)), strict=True)
    if declared != "none":
        count = 1 if declared == "first" else calls
        loader = twins.ours.prefetched(loader, lambda group: [each.ids for each in group[:count]])
    with twins:
        for group in loader:
            twins.train(lambda module, group=group: torch.cat([module(*each) for each in group]))
    if declared == "all" or calls == 2:
        assert len(windows) == 15 * (1 if declared == "all" else calls)  # nothing is fetched twice


def test_a_backward_that_comes_batches_later(tmp_path):
    with Twins(tmp_path, optimizer="adagrad") as twins:
        ours = [twins.ours(*batch) for batch in twins.ours.prefetched(batches(6), ids_of)]
        theirs = [twins.theirs(*batch) for batch in batches(6)]
        twins.train(lambda module: torch.cat(ours if module is twins.ours else theirs))


def test_accumulation_updates_at_every_backward_by_default(tmp_path):
    with Twins(tmp_path, optimizer="adagrad") as twins:
        outs = [[module(*batch) for batch in batches(3)] for module in (twins.ours, twins.theirs)]
        for ours, theirs in zip(*outs, strict=True):
            loss_of(ours).backward()
            loss_of(theirs).backward()
            twins.step_theirs()
            twins.check()


def test_accumulation_is_exact_when_updates_wait_for_the_step(tmp_path):
    with Twins(tmp_path, optimizer="adam", ours={"update_on": "step"}) as twins:
        for number, batch in enumerate(twins.ours.prefetched(batches(24), ids_of), 1):
            for module in (twins.ours, twins.theirs):
                loss_of(module(*batch)).backward()
            for stepper in (twins.ours.fused_optimizer, twins.stepper) * (number % 4 == 0):
                if number != 8:  # a step that is skipped
                    stepper.step()
                stepper.zero_grad()
        twins.check()
        loss_of(twins.ours(*batch)).backward()
        with pytest.warns(UserWarning, match="waiting"):
            twins.ours.close()
        twins.check = int


@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "eval", "frozen"])
def test_evaluation_writes_nothing(tmp_path, how):
    twins, windows = watched(tmp_path)
    model = torch.nn.ModuleList([twins.ours]).train(how != "eval").requires_grad_(how != "frozen")
    with twins, getattr(torch, how, torch.enable_grad)():
        revision = twins.ours.cache.revision()
        for ids, offsets in [*batches(5), *twins.ours.prefetched(batches(5), ids_of)]:
            weights = torch.ones(len(ids), requires_grad=True)
            out = model[0](ids, offsets, weights)
            assert_close(out, twins.theirs(ids, offsets))
            if how in ("eval", "frozen"):
                out.sum().backward()
                assert_close(weights.grad, twins.theirs.weight[ids].sum(1))
        assert twins.ours.cache.revision() == revision
    assert set(windows.column("rows_written")) == {0}


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("when", ["before", "between"])
def test_validation_in_the_middle_of_an_epoch(tmp_path, prefetch, when):
    def validate(module):
        loader = batches(10, seed=9)
        with torch.no_grad():
            for batch in module.prefetched(loader, ids_of) if prefetch else loader:
                assert_close(module(*batch), twins.theirs(*batch))

    def forward(module, batch, validates):
        if validates and when == "before":
            validate(module)
        out = module(*batch)
        if validates and when == "between":
            validate(module)
        return out

    twins, windows = watched(tmp_path, optimizer="adagrad")
    with twins:
        for number, batch in enumerate(twins.ours.prefetched(batches(12), ids_of, lookahead=2)):
            validates = number in (3, 4)
            twins.train(lambda m, b=batch, v=validates: forward(m, b, v and m is twins.ours))
    # Prefetching has resumed: each of the last steps was fetched once, beside those before it.
    assert windows.column("requested_indices")[-4:] == [len(b.ids) for b in batches(12)][-4:]
    assert windows[-1].averages["pinned_rows"] > windows[-1].averages["unique_indices"]


@pytest.mark.parametrize("held", [False, True])
def test_break(tmp_path, held):
    with Twins(tmp_path) as twins:
        for epoch in range(3):
            loader = twins.ours.prefetched(batches(9, epoch), ids_of, lookahead=3)
            for batch in loader:
                twins.train_on(batch)
                break
            loader = loader if held else None
            twins.train_on(next(batches(1, seed=7)))


def test_a_prefetched_loader_has_a_length_and_epochs_as_its_loader_has(tmp_path):
    def firsts(loader, count=None):
        return [int(ids) for ids in itertools.islice(loader, count)]

    data = [torch.tensor([[row]]) for row in range(5)]
    with Twins(tmp_path) as twins:
        loader = twins.ours.prefetched(data)
        assert len(loader) == 5 and firsts(loader, 2) == [0, 1]
        assert firsts(loader) == firsts(loader) == [0, 1, 2, 3, 4]
        assert next(loader) == 0 and firsts(loader, 2) == [1, 2]
        loader.close()
        once = twins.ours.prefetched(iter(data), lookahead=2)
        assert once and firsts(once, 2) + firsts(once) == [0, 1, 2, 3, 4] and not list(once)


def test_prefetching_the_wrong_thing_is_explained(tmp_path):
    with Twins(tmp_path) as twins:
        with pytest.raises(InputError, match="must be a function"):
            twins.ours.prefetched(batches(1), 2)
        with pytest.raises(InputError, match=r"not dict.*picks the module's input"):
            next(twins.ours.prefetched([{"ids": torch.tensor([1])}]))
        with pytest.warns(UserWarning, match="were not used") as caught:
            for ids, offsets in twins.ours.prefetched(batches(25), ids_of):
                twins.ours(ids + 1 - (ids == HEIGHT - 1).long(), offsets)
        assert len(caught) == 1


def test_outputs_that_never_go_backward_pin_few_rows(tmp_path):
    twins, windows = watched(tmp_path)
    with twins:
        kept = [twins.ours(torch.arange(at, at + 10)[None]) for at in range(0, 400, 10)]
        twins.train(
            lambda module: kept[0] if module is twins.ours else module(torch.arange(10)[None])
        )
    assert max(windows.column("pinned_rows")) == 10 * OPEN_LOOKUPS


def test_a_kept_loss_keeps_no_batch_unless_its_graph_is_retained(tmp_path):
    [batch] = batches(1)
    with Twins(tmp_path) as twins:
        out = twins.ours(*batch)
        lookup = weakref.ref(out.grad_fn.lookup)
        for retain in (True, False):
            out.sum().backward(retain_graph=retain)
            twins.theirs(*batch).sum().backward()
            twins.step_theirs()
        assert lookup() is None
        with pytest.raises(StateError, match="retain_graph"):
            out.sum().backward()


def test_a_question_or_a_backward_that_fails_updates_nothing(tmp_path):
    [(ids, offsets)] = batches(1)
    weights = torch.ones(len(ids), requires_grad=True)
    with Twins(tmp_path) as twins:
        for inputs in ([weights], [weights, *twins.ours.parameters()]):
            found = torch.autograd.grad(twins.ours(ids, offsets, weights).sum(), inputs)
            assert_close(found[0], twins.theirs.weight[ids].sum(1))
        failing = weights * 2
        failing.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            twins.ours(ids, offsets, failing).sum().backward()
        twins.train_on((ids, offsets))


@pytest.mark.parametrize("wrap", ["autocast", "checkpoint", "compile"])
def test_a_wrapped_model(tmp_path, wrap):
    torch.manual_seed(0)
    head, scorer = torch.nn.Linear(DIM, 3), torch.nn.Linear(1, 1)

    def model(module, ids, offsets):
        with torch.autocast("cpu", enabled=wrap == "autocast"):
            weights = scorer(ids[:, None] / 400).flatten()
            # Only ours takes weights in autocast's type.
            return head(module(ids, offsets, weights if module is twins.ours else weights.float()))

    wrapped = {
        "checkpoint": lambda *inputs: checkpoint(model, *inputs, use_reentrant=False),
        "compile": torch.compile(model, backend="eager"),
    }.get(wrap, model)
    with Twins(tmp_path) as twins:
        for batch in twins.ours.prefetched(batches(3), ids_of):
            twins.train(lambda m, batch=batch: (wrapped if m is twins.ours else model)(m, *batch))


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("by", ["scheduler", "attribute"])
def test_a_learning_rate_schedule(tmp_path, by):
    with Twins(tmp_path) as twins:
        steppers = [twins.stepper] + [twins.ours.fused_optimizer] * (by == "scheduler")
        schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in steppers]
        for batch in batches(8):
            twins.train_on(batch)
            for schedule in schedules:
                schedule.step()
            if by == "attribute":
                [twins.ours.lr] = schedules[0].get_last_lr()
        assert twins.ours.lr == pytest.approx(0.05 * 0.7**8)


@pytest.mark.parametrize("update_on", ["backward", "step"])
@pytest.mark.parametrize("given", [True, False])
def test_loss_scaling_is_undone_and_an_overflow_is_skipped(tmp_path, update_on, given):
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    gain = torch.nn.Parameter(torch.ones(()))
    dense = torch.optim.SGD([gain], lr=0)
    ours = {"grad_scaler": scaler if given else None, "update_on": update_on}
    with Twins(tmp_path, optimizer="adam", ours=ours) as twins:
        for number, batch in enumerate(batches(8)):
            loss = loss_of(twins.ours(*batch) * gain)
            dense.zero_grad()
            scaler.scale(loss * 1e38 if number == 3 else loss).backward()
            scaler.step(dense)
            scaler.step(twins.ours.fused_optimizer)
            scaler.update()
            if number != 3:
                loss_of(twins.theirs(*batch)).backward()
                twins.step_theirs()


def test_a_scaler_counts_only_for_the_losses_that_it_scaled(tmp_path):
    scaler, other = torch.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True)
    with Twins(tmp_path) as twins:
        for batch in batches(3):
            scaler.scale(other.sum()).backward()
            twins.train_on(batch)


def test_a_hook_clips_and_dense_tools_pass_the_module_by(tmp_path):
    def clipped(module, batch):
        out = module(*batch)
        out.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return out

    with Twins(tmp_path) as twins:
        dense = torch.optim.AdamW(twins.ours.parameters())
        for batch in batches(3):
            twins.train(lambda module, batch=batch: clipped(module, batch))
            assert torch.nn.utils.clip_grad_norm_(twins.ours.parameters(), 1, torch.inf) == 0
            dense.step()


def test_a_data_loader_with_workers(tmp_path):
    loader = DataLoader(list(batches(10)), batch_size=None, num_workers=2)
    with Twins(tmp_path, ours={"record": tmp_path / "trace"}) as twins:
        for _ in range(2):
            for batch in twins.ours.prefetched(loader, ids_of):
                twins.train_on(batch)


def test_two_modules_prefetch_from_one_loader(tmp_path):
    (first, windows), (second, others) = watched(tmp_path / "a"), watched(tmp_path / "b")
    one, two = itertools.tee(batches(9))
    with first, second:
        loops = first.ours.prefetched(one, ids_of), second.ours.prefetched(two, ids_of)
        for batch, _ in zip(*loops, strict=True):
            first.train_on(batch)
            second.train_on(batch)
    assert len(windows) == len(others) == 9
