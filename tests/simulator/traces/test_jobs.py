"""A recording is sized as the job that it stands for: its batch, optimizer and hosts."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchrec
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim import LAMB, RowWiseAdagrad, apply_optimizer_in_backward

import sim
from ssdcache import InputError, TraceRecorder
from tests.support.traces import zipf_ids

HEIGHTS = {"user": 50_000, "item": 9000}
BATCHES = zipf_ids(0, 48 * 50, list(HEIGHTS.values())).reshape(48, 50, 2)
SHARDED = """
import sys, torch, torch.distributed as dist
from torchrec import *
from torchrec.distributed import DistributedModelParallel, sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from ssdcache import InputError, TraceRecorder

rank, META = int(sys.argv[2]), torch.device("meta")
dist.init_process_group("gloo", f"file://{sys.argv[1]}/group", rank=rank, world_size=2)

FUSED = plans.table_wise(rank=0, compute_kernel="fused")

def sharded(second):
    tables = [EmbeddingBagConfig(name=n, num_embeddings=99, embedding_dim=8) for n in "ab"]
    model = torch.nn.ModuleDict({"sparse": EmbeddingBagCollection(tables, device=META)})
    sharder = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.EXACT_ADAGRAD})
    how = {"a": FUSED, "b": second}
    plan = plans.construct_module_sharding_plan(model["sparse"], how, sharder, 2, 2, "cpu")
    return DistributedModelParallel(model, plan=ShardingPlan({"sparse": plan}), sharders=[sharder])

with TraceRecorder(sys.argv[1] + "/recorded", model=sharded(FUSED)) as recorder:
    recorder.record({"a": [rank], "b": [7]})
try:
    TraceRecorder(sys.argv[1] + "/refused", model=sharded(plans.data_parallel()))
except InputError as error:
    print(error)
"""


def recorded(folder, ranks, **options):
    """The same batches, dealt out to that many ranks."""
    for rank in range(ranks):
        with TraceRecorder(folder, rank=rank, world_size=ranks, heights=HEIGHTS, **options) as own:
            for batch in BATCHES[rank::ranks]:
                own.record(batch, step_time_ms=20)
    return folder


def counters(trace, **options):
    [run] = sim.simulate(trace, policy="lru", cache=300, **options).runs
    return run.config.ranks, run.steps["unique_indices"].tolist(), run.totals.unique_misses


@pytest.mark.parametrize(("was", "will_be"), [(2, 8), (8, 2), (2, 3), (1, 4)])
def test_each_rank_keeps_its_recorded_batch(tmp_path, was, will_be):
    other = recorded(tmp_path / "other", was)
    assert counters(other, ranks=will_be) == counters(recorded(tmp_path / "same", will_be))


def test_the_global_batch_can_be_given_and_the_report_shows_it(tmp_path, cli):
    on_2 = recorded(tmp_path / "on-2", 2)
    flags = "--policy", "lru", "--ranks", 8
    assert "400 samples" in cli("simulate", on_2, *flags)
    assert "100 samples" in cli("simulate", on_2, *flags, "--batch-size", 100)
    assert len(sim.simulate(on_2, policy="lru", ranks="2,8", batch_size=200).runs) == 2
    assert "--batch-size" in cli.refused("simulate", on_2, "--ranks", "2,8")


def test_a_prepared_recording_is_merged_or_refused(tmp_path):
    prepared = sim.read_trace(recorded(tmp_path / "on-2", 2))
    sim.convert(prepared, tmp_path / "on-2.npz")
    sim.convert(prepared, tmp_path / "chosen.npz", batch_size=400)
    expected = counters(recorded(tmp_path / "on-8", 8))
    for trace in (prepared, tmp_path / "on-2.npz", tmp_path / "chosen.npz"):
        assert counters(trace, ranks=8) == expected
    for trace, ranks in ((prepared, 3), (prepared, 1), (sim.read_trace(prepared, sample=0.5), 8)):
        with pytest.raises(InputError, match="--batch-size 100"):
            counters(trace, ranks=ranks)


@pytest.mark.parametrize(
    ("was", "on_a_host", "will_be", "expected"),
    [(4, 2, 8, 2), (2, 2, 8, 8), (2, None, 16, 8), (2, None, 2, 2), (12, 12, 24, 12)],
)
def test_ranks_on_a_host(tmp_path, monkeypatch, was, on_a_host, will_be, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(on_a_host or ""))
    sim.convert(recorded(tmp_path / "recorded", was), tmp_path / "prepared.npz")
    [run] = sim.simulate(tmp_path / "prepared.npz", policy="lru", ranks=will_be).runs
    assert run.config.ranks_per_host == expected


def test_the_optimizer_is_the_recordings_or_is_said_to_be_assumed(tmp_path):
    options = {"stack": "torchrec-uvm", "hit_rate": 0.3}
    sim.convert(recorded(tmp_path / "known", 1, optimizer="adagrad"), tmp_path / "known.npz")
    known, unknown = tmp_path / "known.npz", recorded(tmp_path / "unknown", 1)
    assumed, given = sim.tune(unknown, **options), sim.tune(unknown, optimizer="adagrad", **options)
    assert "--optimizer" in assumed.verdict and "--optimizer" not in given.verdict
    assert sim.tune(known, **options).verdict == given.verdict
    assert "--optimizer" in sim.simulate(unknown, stack="torchrec-uvm").runs[0].verdict


def test_inference_cannot_see_its_next_request():
    trace = sim.read_trace(BATCHES.reshape(-1, 2), batch_size=50)
    runs = sim.simulate(trace, policy="lru", mode="train,infer").runs
    assert [run.config.prefetch for run in runs] == ["lookahead:1", "none"]


def collection(name="a", **fields):
    table = EmbeddingBagConfig(name=name, num_embeddings=99, embedding_dim=8, **fields)
    return EmbeddingBagCollection([table], device=torch.device("meta"))


def test_the_recorder_finds_the_tables_and_the_optimizer_of_a_model(tmp_path):
    sequences = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(50, 4, "b")])
    model = torch.nn.Sequential(collection(), sequences, torch.nn.Linear(1, 1))
    apply_optimizer_in_backward(RowWiseAdagrad, model[:2].parameters(), {"lr": 1})
    with TraceRecorder(tmp_path, model=model) as recorder:
        recorder.record({"a": [1], "b": [2]})
    trace = sim.read_trace(tmp_path)
    assert [(table.height, table.dim) for table in trace.tables] == [(99, 8), (50, 4)]
    assert trace.optimizer == "rowwise_adagrad"


def test_what_is_not_modelled_is_refused_by_name(tmp_path):
    apply_optimizer_in_backward(LAMB, (with_lamb := collection()).parameters(), {"lr": 1})
    managed = ManagedCollisionEmbeddingBagCollection.__new__(ManagedCollisionEmbeddingBagCollection)
    torch.nn.Module.__init__(managed)
    virtual = collection(use_virtual_table=True)
    for words, given in [
        ("LAMB", {"model": with_lamb}),
        ("managed collision", {"model": torch.nn.Sequential(managed)}),
        ("virtual table", {"model": virtual}),
        ("virtual table", {"tables": virtual.embedding_bag_configs()}),
        ("no EmbeddingBagCollection", {"model": torch.nn.Linear(1, 1)}),
    ]:
        with pytest.raises(InputError, match=words):
            TraceRecorder(tmp_path, **given)
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_a_sharded_model_on_two_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", SHARDED, tmp_path, rank], env=environment, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    for rank in ranks:
        assert b"'b' is data-parallel" in rank.communicate(timeout=300)[0]
    trace = sim.read_trace(tmp_path / "recorded")
    assert (trace.world_size, trace.ranks_per_host, trace.optimizer) == (2, 2, "adagrad")
    assert np.array_equal(trace.keys, [0, 1, 99 + 7])
