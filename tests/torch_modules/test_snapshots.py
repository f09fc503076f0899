"""Every state dict stays loadable, until its snapshot is pruned."""

import copy
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ssdcache.torch
from ssdcache import InputError, StateError
from ssdcache.torch import Embedding, list_snapshots, prune_snapshots
from tests.support.scripts import DATA, assert_same_result, build, rows, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
KILLED = """
import os, signal, torch
from ssdcache.torch import Embedding
tables = torch.nn.ModuleList([Embedding(10**9, 4), Embedding(10**9, 4, path="named")])
optimizer = torch.optim.SGD(tables.parameters(), lr=1, weight_decay=0.5)
for step in range(3):
    sum(table(torch.tensor([step])).sum() for table in tables).backward()
    optimizer.step()
    if step == 1:
        torch.save([tables.state_dict(), [each.weight[:5].data for each in tables]], "saved.pt")
os.kill(os.getpid(), signal.SIGKILL)
"""


def trained_by_epoch(model, epochs=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(epochs):
        train(model, optimizer, DATA[:4])
        yield epoch


def test_it_loads_after_a_kill_in_another_process_and_a_move(project, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED]).returncode == -signal.SIGKILL
    moved = project.rename(project.with_name(project.name + "-moved"))
    state, expected = torch.load(moved / "saved.pt")
    for cwd, places in (
        (moved, [{}, {}]),
        (moved.parent, [{"directory": moved / "ssdcache-rows"}, {"path": moved / "named"}]),
    ):
        monkeypatch.chdir(cwd)
        tables = nn.ModuleList(Embedding(10**9, 4, **place) for place in places)
        tables.load_state_dict(state)
        for table, its in zip(tables, expected, strict=True):
            assert torch.equal(table.weight[:5], its)
            table.close()
    assert [each.path for each in list_snapshots(moved / "ssdcache-rows")] == [
        *(moved / "ssdcache-rows").iterdir()
    ]


def test_unchanged_rows_share_a_snapshot_and_a_copy_makes_none(project, monkeypatch):
    monkeypatch.setenv("SSDCACHE_DIR", str(project / "elsewhere"))
    model = build(ssdcache.torch)
    saved = [(model.state_dict(), rows(model)) for _ in trained_by_epoch(model)]
    for state, expected in [*saved, saved[0]]:
        model.load_state_dict(state)
        assert torch.equal(rows(copy.deepcopy(model)), expected)
        model.state_dict()
    model[0].close()
    assert len(list_snapshots()) == len(list_snapshots(project / "elsewhere")) == 3
    model.state_dict()
    with Embedding(9, 4) as never_saved:
        pass
    with pytest.raises(StateError, match="before"):
        never_saved.state_dict()


def test_pruning_keeps_what_is_named_in_any_form(project):
    model, kept = build(ssdcache.torch), {}
    savers = {
        "plain.pt": lambda name: torch.save({"epoch": 1, "model": model.state_dict()}, name),
        "cast.pt": lambda name: torch.save(model.state_dict()["0.weight"].bfloat16(), name),
        "whole.pt": lambda name: torch.save(model, name),
        "folder": lambda name: dcp.save(model.state_dict(), checkpoint_id=name),
        "unwanted.pt": lambda name: torch.save(model.state_dict(), name),
    }
    for (name, save), _ in zip(savers.items(), trained_by_epoch(model, 9), strict=False):
        save(name)
        kept[name] = list_snapshots()[-1]
    next(trained_by_epoch(model))
    torch.save(nn.Linear(1, 1).state_dict(), "other.pt")
    for wrong in ("other.pt", "absent.pt"):
        with pytest.raises(InputError, match=wrong):
            prune_snapshots(keep=[wrong])
    unwanted = kept.pop("unwanted.pt")
    assert prune_snapshots(keep=[*kept, model.state_dict()]) == [unwanted]
    assert len(list_snapshots()) == 5 and unwanted.size_bytes > 400 * 20 * 4
    with pytest.raises(StateError, match="is gone"):
        model.load_state_dict(torch.load("unwanted.pt"))


def test_snapshots_that_take_much_room_are_told_of_and_left_alone(monkeypatch):
    monkeypatch.setattr("ssdcache.torch.snapshots._MUCH_BYTES", 10**5)
    embedding = Embedding(1000, 16)
    with pytest.warns(UserWarning, match="prune_snapshots") as caught:
        for _ in range(6):
            nn.init.zeros_(embedding.weight)
            embedding.load_state_dict({"weight": torch.rand(1000, 16)})
            embedding.state_dict()
    assert len(caught) == 1 and len(list_snapshots()) == 6


def test_a_snapshot_that_was_trained_on_as_a_store_still_loads():
    model = build(ssdcache.torch)
    state, expected = model.state_dict(), rows(model)
    with Embedding(*expected.shape, path=list_snapshots()[0].path, lr=1) as direct:
        direct(torch.tensor([1])).sum().backward()
    next(trained_by_epoch(model))
    model.load_state_dict(state)
    assert torch.equal(rows(model), expected)


def test_a_reference_is_not_taken_for_weights():
    model = build(ssdcache.torch)
    for _ in trained_by_epoch(model, 1):
        one = model.state_dict()["0.weight"]
    for misuse in (
        lambda: 0.5 * one,
        lambda: one.data.mul_(0.9),
        lambda: one.detach().cpu().numpy(),
        lambda: one[3],
        lambda: nn.init.zeros_(one.clone()),
    ):
        with pytest.raises(StateError, match="export_weights"):
            misuse()
    files = []
    for epoch in trained_by_epoch(model, 2):
        torch.save(model.state_dict(), f"{epoch}.pt")
        files.append(torch.load(f"{epoch}.pt"))
    with pytest.raises(InputError, match="export_weights"):
        model.load_state_dict({key: (files[0][key] + files[1][key]) / 2 for key in files[0]})


def test_copying_into_a_state_dict_loads_the_module():
    def script(model):
        torch.save(model.state_dict(), "start.pt")
        for state in (build(nn).state_dict(), torch.load("start.pt")):
            next(trained_by_epoch(model))
            for key, value in model.state_dict().items():
                value.data.copy_(state[key])
        next(trained_by_epoch(model))

    assert_same_result(script)


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.SparseAdam])
def test_distributed_checkpoints_resume(kind):
    sparse = kind is torch.optim.SparseAdam

    def script(model):
        package = nn if type(model[0]) is nn.EmbeddingBag else ssdcache.torch
        optimizer = kind(model[0].parameters(), lr=0.1)
        train(model, optimizer, DATA[:9])
        if package is ssdcache.torch:
            shutil.rmtree("saved", ignore_errors=True)
            dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id="saved")
            model = build(package, sparse=sparse)
            optimizer = kind(model[0].parameters(), lr=0.1)
            state = dict(enumerate(get_state_dict(model, optimizer)))
            dcp.load(state, checkpoint_id="saved")
            set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
        train(model, optimizer, DATA[9:])
        return model

    assert_same_result(script, sparse=sparse)


def test_a_module_with_a_fused_update_is_copied_with_it(tmp_path):
    ids = torch.tensor([1])
    with Embedding(9, 4, path=tmp_path, optimizer="adagrad", lr=0.5) as original:
        original(ids).sum().backward()
        torch.save(original, "whole.pt")
        modules = [original, copy.deepcopy(original), torch.load("whole.pt", weights_only=False)]
        before = original.export_weights()
        for module in modules:
            module(ids).sum().backward()
        for module in modules:
            assert (before - module.export_weights())[1].tolist() == pytest.approx([0.5**1.5] * 4)
