"""A new table, and its `weight`."""

import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional, init

from ssdcache import InputError, StateError
from ssdcache.torch import Embedding, EmbeddingBag
from tests.support.scripts import DATA, assert_same_result, loss, train
from tests.support.twins import DIM, HEIGHT, assert_close, table

HUGE = 10**12
SOME = torch.arange(0, HUGE, HUGE // 2000)


def test_it_passes_for_pytorchs_module_at_any_height(project):
    for module, theirs in (
        (Embedding(HUGE, 8), nn.Embedding),
        (EmbeddingBag(HUGE, 8), nn.EmbeddingBag),
    ):
        [(name, weight)] = module.named_parameters()
        assert isinstance(module, theirs) and isinstance(weight, nn.Parameter)
        assert (name, weight.shape, weight.device.type) == ("weight", (HUGE, 8), "cpu")
        assert "1000000000000, 8" in repr(module) and "rows" in repr(weight)
        assert module.to("meta").weight.is_meta
        module.close()
    assert not list((project / "ssdcache-rows").iterdir())
    assert Embedding(2**63 - 1, 4)(torch.tensor([2**63 - 2])).shape == (1, 4)


def test_rows_come_from_pytorchs_seed():
    def two(seed):
        torch.manual_seed(seed)
        modules = Embedding(HUGE, 8), Embedding(HUGE, 8)
        init.normal_(modules[1].weight)
        return torch.stack([module(SOME) for module in modules])

    first = two(1)
    assert torch.equal(first, two(1)) and not (first == two(2)).any()
    assert not (first[0] == first[1]).any()


def by_data(weight):
    weight.data.uniform_(-1, 3).mul_(0.5)


@pytest.mark.parametrize(
    "initialise",
    [
        init.normal_,
        partial(init.normal_, mean=2, std=0.01),
        partial(init.uniform_, a=-0.5, b=0.1),
        partial(init.trunc_normal_, std=0.5, a=-0.2, b=1),
        partial(init.constant_, val=0.25),
        init.zeros_,
        init.kaiming_normal_,
        init.kaiming_uniform_,
        by_data,
    ],
)
def test_initialisers_draw_as_pytorchs_do(initialise):
    torch.manual_seed(0)
    ours, theirs = Embedding(HUGE, 64), nn.Embedding(len(SOME), 64)
    ours.weight.data[SOME[:500]] = 7
    for module in (ours, theirs):
        initialise(module.weight)
    shares = torch.tensor([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    found, expected = (rows.detach().quantile(shares) for rows in (ours(SOME), theirs.weight))
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05 * theirs.weight.std().item())


def test_xavier_goes_by_the_whole_height_and_the_normal_has_its_tails():
    embedding = Embedding(HUGE, 64)
    values = embedding(torch.arange(20_000)).abs()
    for far in (2, 3, 4):
        assert (values > far).float().mean().item() == pytest.approx(
            math.erfc(far / 2**0.5), rel=0.3
        )
    for parameter in embedding.parameters():
        init.xavier_uniform_(parameter)
    assert embedding(SOME).max().item() == pytest.approx((6 / HUGE) ** 0.5, rel=0.01)


def test_rows_of_a_huge_table_are_read_written_and_trained_through_the_weight():
    embedding = Embedding(HUGE, 8, padding_idx=5)
    weight, ids = embedding.weight, torch.tensor([[3, HUGE - 1], [3, 5]])
    for rows in (weight[ids], functional.embedding(ids, weight), weight[ids.tolist()[0]][None]):
        assert torch.equal(rows[0], embedding(ids)[0])
    assert not weight[5].any() and torch.equal(
        weight[-1, 2:], weight.index_select(0, ids[0])[1, 2:]
    )
    weight.data[7].fill_(2)
    with torch.no_grad():
        weight[8:10, :4] = 3
    (weight[[7, 8]] ** 2).sum().backward()
    torch.nn.utils.clip_grad_value_(weight, 5)
    torch.optim.SGD([weight], lr=0.25).step()
    assert weight[7:10, 0].tolist() == [1, 1.75, 3]
    embedding.reset_parameters()
    assert not weight[5].any() and weight[7].std() > 0


@pytest.mark.parametrize(
    "operation",
    [
        lambda weight: torch.ones(8) @ weight.T,
        lambda weight: weight.square().sum(),
        lambda weight: weight.detach().numpy(),
        lambda weight: weight.data.clamp_(-1, 1),
        lambda weight: weight.data[:, 0].zero_(),
        lambda weight: weight.data.lerp_(weight.data, 0.5),
        lambda weight: weight.grad + 1,
    ],
)
def test_what_needs_the_whole_of_a_huge_table_is_refused(operation):
    embedding = Embedding(HUGE, 8)
    embedding(SOME).sum().backward()
    with pytest.raises(InputError, match="export_weights"):
        operation(embedding.weight)


def test_a_huge_tables_gradient_can_be_watched():
    embedding = Embedding(HUGE, 2)
    (embedding(torch.tensor([5, 5, 9])) * torch.tensor([1.0, -2])).sum().backward()
    grad = embedding.weight.grad
    found = grad.abs().max(), grad.pow(2).sum(), grad.min(), grad.isnan().any(), grad.norm(1)
    assert [each.item() for each in found] == [4, 25, -4, False, 9]
    assert grad.coalesce().indices().tolist() == [[5, 9]]


def test_what_would_silently_leave_the_rows_out_is_refused():
    embedding, ids = Embedding(9, 4), torch.tensor([1])
    with pytest.raises(StateError, match="create_graph"):
        torch.autograd.grad(embedding(ids).square().sum(), embedding.weight, create_graph=True)
    with warnings.catch_warnings(action="ignore"), pytest.raises(StateError, match="trace"):
        torch.jit.trace(embedding, ids, check_trace=False)


def swapping_in_an_average_and_back(model):
    bag, optimizer = model[0], torch.optim.Adagrad(model.parameters(), lr=0.05)
    for _ in range(2):
        train(model, optimizer, DATA[:3])
        kept, bag.weight.data = bag.weight.data, table()
        assert torch.equal(bag(torch.tensor([[1]]))[0], table()[1])
        bag.weight.data = kept
    old, bag.weight = bag.weight, nn.Parameter(table())
    bag.weight = old


def views_that_are_many_or_kept(model):
    weight = model[0].weight.data
    weight[0].copy_(sum(weight[row] for row in range(1, 12)))
    views = [weight[row] for row in range(20, 40)]
    train(model, torch.optim.SGD(model.parameters(), lr=0.05, weight_decay=1), DATA[:3])
    train(model, torch.optim.SGD(model.parameters(), lr=0.05), DATA[:3])
    for view in views:
        view.mul_(2)


def replacing_the_gradients_data(model):
    def halve():
        model[0].weight.grad.data = model[0].weight.grad.data.clamp(-0.1, 0.1) / 2

    train(model, torch.optim.SGD(model.parameters(), lr=0.05), DATA[:5], halve)


def scoring_against_every_row(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in DATA[:6]:
        optimizer.zero_grad()
        (model[0](*batch) @ model[0].weight.T).logsumexp(1).mean().backward()
        optimizer.step()


def scoring_under_the_compiler(model):
    torch.compiler.reset()
    optimizer, bag = torch.optim.SGD(model.parameters(), lr=0.05), model[0]
    score = torch.compile(lambda *batch: (bag(*batch) @ bag.weight.T).sin().mean(), backend="eager")
    for batch in DATA[:2]:
        optimizer.zero_grad()
        score(*batch).backward()
        optimizer.step()


def writing_through_views(model):
    weight = model[0].weight
    first, second = weight.data[0], weight.data[:, 1]
    first.zero_()
    second.add_(1)
    weight.detach().numpy()[2] = 5
    weight.data.t()[3].mul_(2)
    weight.data[weight.data > 0.5] = 0.5
    weight.data = functional.normalize(weight.data)
    weight.data[9].data.zero_()
    train(model, torch.optim.SGD(model.parameters(), lr=0.05), DATA[:3])


def tying_a_layer_to_the_table(model, to_the_layer=False):
    model.append(nn.Linear(DIM, HEIGHT))
    torch.manual_seed(1)
    model[2].reset_parameters()
    if to_the_layer:
        model[0].weight = model[2].weight
    else:
        model[2].weight = model[0].weight
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, eps=0.01)
    for batch in DATA[:6]:
        optimizer.zero_grad()
        (loss(model, batch) + model[2](model[0](*batch)).square().mean()).backward()
        optimizer.step()
    torch.save(model.state_dict(), "tied.pt")
    model.load_state_dict(torch.load("tied.pt"))


def tying_the_table_to_a_layer(model):
    tying_a_layer_to_the_table(model, to_the_layer=True)


def sharing_a_table(model):
    other = type(model[0])(HEIGHT, DIM, mode="mean")
    other.weight = model[0].weight
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    for batch in DATA[:6]:
        optimizer.zero_grad()
        (loss(model, batch) + other(*batch).square().sum()).backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:.*moves only the rows")
@pytest.mark.parametrize(
    "script",
    [
        scoring_against_every_row,
        pytest.param(scoring_under_the_compiler, marks=pytest.mark.exhaustive),
        writing_through_views,
        views_that_are_many_or_kept,
        swapping_in_an_average_and_back,
        replacing_the_gradients_data,
        tying_a_layer_to_the_table,
        tying_the_table_to_a_layer,
        sharing_a_table,
    ],
)
def test_on_a_small_table_the_rest_gives_pytorchs_result(script):
    assert_same_result(script)


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize(
    "expression",
    [
        lambda weight: torch.full_like(weight, 2),
        lambda weight: torch.full_like(weight, fill_value=2),
        lambda weight: weight.index_select(0, torch.tensor(3)),
        lambda weight: (
            torch.index_select(weight.data, 0, torch.tensor([3]), out=(out := torch.zeros(1, DIM))),
            out,
        )[1],
        lambda weight: weight[(torch.arange(HEIGHT) % 7 == 0).byte()],
        lambda weight: torch.zeros_like(weight.grad, dtype=torch.float64),
        lambda weight: (weight.grad != 0) * 2.5,
        lambda weight: (weight.grad != 0) / 2,
        lambda weight: (weight.grad != 0) + weight.grad,
    ],
)
def test_expressions_have_pytorchs_shape_type_and_values(expression):
    def result(kind):
        embedding = kind.from_pretrained(table(), freeze=False)
        embedding(torch.tensor([3, 3, 9])).square().sum().backward()
        return expression(embedding.weight)[:]

    assert_close(result(Embedding), result(nn.Embedding))


@pytest.mark.parametrize(
    "look_up",
    [
        functional.embedding,
        functional.embedding_bag,
        lambda ids, weight: weight.index_select(0, ids[0]),
    ],
)
def test_a_negative_id_is_no_index_from_the_end(look_up):
    with pytest.raises(IndexError, match="negative"):
        look_up(torch.tensor([[2, -1]]), Embedding(HUGE, 4).weight)


def test_a_subclass_initialises_and_saves_what_is_its_own():
    class Scaled(Embedding):
        def __init__(self):
            super().__init__(9, 4)
            self.gain = nn.Parameter(torch.rand(1))

        def reset_parameters(self):
            init.ones_(self.weight)

    first, second = Scaled(), Scaled()
    second.load_state_dict(first.state_dict())
    assert second.gain == first.gain and (second.export_weights() == 1).all()


def test_a_view_that_was_written_last_of_all_is_saved(tmp_path):
    with Embedding(9, 4, path=tmp_path) as embedding:
        embedding.weight.data[3].zero_()
    with Embedding(9, 4, path=tmp_path) as embedding:
        assert not embedding.weight[3].any()


def test_building_a_model_again_never_wipes_a_named_store(tmp_path):
    with Embedding(HEIGHT, DIM, path=tmp_path, lr=1) as embedding:
        assert embedding.is_new
        init.zeros_(embedding.weight)
        embedding(torch.tensor([1])).sum().backward()
        trained = embedding.export_weights()
    with Embedding(HEIGHT, DIM, path=tmp_path) as embedding:
        for wipe in (init.zeros_, lambda w: w.data.copy_(table()), lambda w: w.data.mul_(2)):
            with pytest.raises(InputError, match="is_new"):
                wipe(embedding.weight)
        assert not embedding.is_new
        assert_close(embedding.export_weights(), trained)


def test_processes_cannot_share_it():
    model = nn.Sequential(Embedding(9, 4), nn.Linear(4, 1))
    with pytest.raises(InputError, match="shared"):
        model.share_memory()
