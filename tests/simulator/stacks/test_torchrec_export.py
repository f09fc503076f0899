"""What `tune` hands back, fed to the real TorchRec."""

import json
import logging
import re
import warnings
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.types import ParameterConstraints, PlannerError
from torchrec.distributed.types import CacheParams

import sim
from ssdcache import TraceRecorder
from tests.support.exhaustive import all_in_ci
from tests.support.fbgemm_log import Ssd, Uvm, counts
from tests.support.torchrec_job import Model, config_of, planner, start
from tests.support.traces import zipf_ids

STACKS = ["torchrec-ssd", "torchrec-uvm"]
TABLES = {
    "user": {"height": 90_001, "dim": 64},
    "item": {"height": 40_000, "dim": 64},
    "tag": {"height": 9_000, "dim": 32},
    'it"s\nmean': {"height": 20_000, "dim": 64, "pooling": "mean"},
    "wide": {"height": 30_000, "dim": 128, "dtype": "fp16"},
    "history": {"height": 25_000, "dim": 64, "pooling": "none"},
}
CONFIGS = [config_of(name, **fields) for name, fields in TABLES.items()]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    tables = tmp_path_factory.mktemp("tables") / "tables.json"
    tables.write_text(json.dumps(TABLES))
    ids = zipf_ids(0, 20_000, [fields["height"] for fields in TABLES.values()])
    return sim.read_trace(dict(zip(TABLES, ids.T, strict=True)), batch_size=400, tables=tables)


def loaded(source, tmp_path):
    module = ModuleType("caches")
    exec(source.replace("DIRECTORY = None", f"DIRECTORY = {str(tmp_path)!r}"), vars(module))
    return module


def exported(tuning, tmp_path):
    return loaded(tuning.torchrec_module(), tmp_path)


def built_caches(configs, module, *job):
    return start(partial(Model, configs), module.sharding_plan, module.sharders, *job).caches


def assert_same(built, simulated):
    names = "rank", "tables", "dim", "cache_rows"
    assert sorted([getattr(cache, name) for name in names] for cache in built) == sorted(
        [cache[name] for name in names] for cache in simulated
    )


@pytest.mark.exhaustive(every=3)
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefetch": "none", "optimizer": "adam"},
        {"place": "hbm:0-2MiB:inf"},
        {"ranks": 3},
        {"ranks": 4, "ranks_per_host": 2},
        {"ranks": 3, "sharding": "row"},
        {"ranks": 2, "sharding": "column"},
    ],
    ids=str,
)
def test_torchrec_builds_the_caches_that_were_scored(trace, tmp_path, stack, options):
    tuning = sim.tune(trace, stack=stack, hit_rate=0.55, **options)
    run = tuning.recommendation
    job = run.config.ranks, run.config.ranks_per_host
    built = built_caches(CONFIGS, exported(tuning, tmp_path), *job)
    assert len(built) > 1
    assert_same(built, run.to_dict()["caches"])
    for cache in built:
        assert cache.arguments["prefetch_pipeline"] == (run.config.prefetch != "none")
        assert getattr(cache.arguments.get("optimizer"), "value", None) == options.get("optimizer")


def tuned(tmp_path, tables, stack="torchrec-ssd", **options):
    """The recommendation for those tables, its module, and the tables' configs."""
    (tmp_path / "tables.json").write_text(json.dumps(tables))
    ids = zipf_ids(0, 8000, [min(fields["height"], 50_000) for fields in tables.values()])
    options = {"hit_rate": 0.4, "batch_size": 400, "tables": tmp_path / "tables.json"} | options
    tuning = sim.tune(dict(zip(tables, ids.T, strict=True)), stack=stack, **options)
    assert tuning.recommendation, tuning.verdict
    configs = [config_of(name, **fields) for name, fields in tables.items()]
    return tuning.recommendation.to_dict(), exported(tuning, tmp_path), configs


@pytest.mark.exhaustive(every=4)
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("sharding", ["table", "row", "column"])
def test_sixteen_ranks_start_and_train_on_two_hosts(tmp_path, stack, sharding):
    tables = {
        "bag": {"height": 50_000, "dim": 64, "rank": 15},
        "sequence": {"height": 30_000, "dim": 32, "pooling": "none", "rank": 9},
    }
    job = {"ranks": 16, "ranks_per_host": 8, "sharding": sharding}
    run, module, configs = tuned(tmp_path, tables, stack, **job)
    weights = {name: torch.zeros(each["height"], each["dim"]) for name, each in tables.items()}

    def train(job):
        """Each rank uses a row of its own. SGD moves it by 0.01, and by the mean over 16 ranks."""
        row = torch.tensor([1800 * torch.distributed.get_rank()])
        for name, collection in (("bag", job.module.bags), ("sequence", job.module.sequences)):
            ids = torchrec.KeyedJaggedTensor([name], row, lengths=torch.tensor([1]))
            rows = collection(ids).wait()
            (rows.values() if name == "bag" else rows[name].values()).sum().backward()

    def trained(job):
        before = {
            key: [s.tensor.clone() for s in t.local_shards()] for key, t in job.state_dict().items()
        }
        train(job)
        for key, table in job.state_dict().items():
            for shard, old in zip(table.local_shards(), before[key], strict=True):
                (row, column), (height, dim) = shard.metadata.shard_offsets, old.shape
                weights[key.split(".")[2]][row : row + height, column : column + dim] = (
                    old - shard.tensor
                )

    started = start(partial(Model, configs), module.sharding_plan, module.sharders, 16, 8, trained)
    assert_same(started.caches, run["caches"])
    for moved in weights.values():
        expected = torch.zeros_like(moved)
        expected[: 16 * 1800 : 1800] = 0.01 / 16
        torch.testing.assert_close(moved, expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize("by_planner", all_in_ci([False, True], otherwise=[True]))
def test_devices_follow_the_job_s_hosts_and_not_those_that_were_tuned(tmp_path, by_planner):
    tables = {"a": {"height": 50_000, "dim": 64, "rank": 3}}
    run, module, configs = tuned(tmp_path, tables, ranks=4, ranks_per_host=4)
    plan = planner(module.constraints, module.sharders, 4, 2) if by_planner else None
    started = start(partial(Model, configs), plan or module.sharding_plan, module.sharders, 4, 2)
    assert_same(started.caches, run["caches"])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two tables that share an SSD cache on the last of two ranks."""
    tables = {name: {"height": 50_000, "dim": 64, "rank": 1} for name in "ab"}
    _, module, configs = tuned(tmp_path_factory.mktemp("pair"), tables, ranks=2, ranks_per_host=1)
    return module, configs


def test_a_gpu_that_is_not_the_rank_s_own_is_refused_as_in_a_real_job(pair):
    module, configs = pair
    plan = partial(module.sharding_plan, ranks_per_host=2)
    with pytest.warns(match="ranks-per-host 1"), pytest.raises(ValueError, match="cuda:1"):
        start(partial(Model, configs), plan, module.sharders, 2, 1)


def test_a_plan_needs_no_process_group_and_finds_nested_collections(pair):
    module, configs = pair
    plan = module.sharding_plan(torch.nn.Sequential(Model(configs)), ranks_per_host=1)
    [shard] = plan.get_plan_for_module("0.bags")["a"].sharding_spec.shards
    assert str(shard.placement) == "rank:1/cuda:0"


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (("c", 50_000, 64), r"sized for the tables \['a', 'b'\].* have \['a', 'c'\]"),
        (("b", 60_000, 64), "'b' was sized with height 50000, and the model's has 60000"),
        (("b", 50_000, 32), "dim 64"),
        (("b", 50_000, 64, "none"), "pooling sum"),
        (("b", 50_000, 64, "sum", "fp16"), "dtype fp32"),
    ],
)
def test_another_model_is_refused(pair, other, message):
    module, configs = pair
    with pytest.raises(ValueError, match=message):
        module.sharding_plan(Model([configs[0], config_of(*other)]), 1)


def test_another_number_of_ranks_is_refused(pair):
    module, configs = pair
    with pytest.raises(ValueError, match="tune again with --ranks 1"):
        built_caches(configs, module, 1)


@pytest.mark.exhaustive
def test_a_job_that_fits_starts_though_the_planner_refuses_it(tmp_path):
    tables = {f"t{at}": {"height": 2 * 10**8, "dim": 128} for at in range(26)}
    run, module, configs = tuned(tmp_path, tables, drives=4, shards=4)
    with pytest.raises(PlannerError):
        planner(module.constraints, module.sharders)(Model(configs))
    assert_same(built_caches(configs, module), run["caches"])


@pytest.mark.parametrize(
    ("prefetch", "pipeline"),
    [("none", "TrainPipelineSparseDist"), ("lookahead:1", "PrefetchTrainPipelineSparseDist")],
)
def test_the_module_names_the_pipeline_that_its_caches_can_take(tmp_path, prefetch, pipeline):
    _, module, _ = tuned(tmp_path, {"a": {"height": 50_000, "dim": 64}}, prefetch=prefetch)
    assert re.findall(r"\w*TrainPipeline\w*", module.__doc__) == [pipeline]


@pytest.mark.parametrize("stack", all_in_ci(STACKS, otherwise=STACKS[1:]))
def test_a_sequence_table_in_hbm_takes_its_neighbour_s_prefetch(tmp_path, caplog, stack):
    tables = {
        "cached": {"height": 50_000, "dim": 64, "pooling": "none"},
        "resident": {"height": 100, "dim": 64, "pooling": "none"},
    }
    run, module, configs = tuned(tmp_path, tables, stack, place="hbm:0-1MiB:inf")
    started = start(partial(Model, configs), module.sharding_plan, module.sharders)
    assert [cache.tables for cache in started.caches] == [["cached"]]
    assert_same(started.caches, run["caches"])
    ids = torchrec.KeyedJaggedTensor(list(tables), torch.arange(2), lengths=torch.tensor([1, 1]))
    [lookup] = started.models[0].module.sequences._lookups
    with patch.object(SplitTableBatchedEmbeddingBagsCodegen, "prefetch") as prefetch:
        lookup.prefetch(ids)
    assert prefetch.call_count == 2
    assert "prefetch_pipeline must be set" not in caplog.text


@pytest.mark.parametrize("height", all_in_ci([3, 5], otherwise=[5]))
def test_a_table_that_leaves_a_rank_no_row_gets_no_ssd_cache(tmp_path, height):
    tables = {"big": {"height": 50_000, "dim": 64}, "tiny": {"height": height, "dim": 16}}
    run, module, configs = tuned(tmp_path, tables, ranks=4, sharding="row", place="ssd:0-inf:inf")
    built = built_caches(configs, module, 4)
    assert_same(built, [cache for cache in run["caches"] if cache["tables"] == ["big"]])
    assert module.constraints["tiny"].compute_kernels == ["fused"]


def test_each_ssd_cache_has_a_folder_of_its_own(trace, tmp_path):
    tuning = sim.tune(trace, stack="torchrec-ssd", hit_rate=0.55, ranks=2, sharding="row")
    built = built_caches(CONFIGS, exported(tuning, tmp_path), 2)
    folders = {Path(cache.arguments["ssd_storage_directory"]) for cache in built}
    assert len(folders) == len(built) > 2
    assert all(folder.parent.parent == tmp_path for folder in folders)


def test_several_folders_are_refused_and_none_is_warned_of(pair, monkeypatch):
    module, configs = pair
    monkeypatch.setattr(module, "STORAGE_DIRECTORY", "ssd0,ssd1")
    with pytest.raises(ValueError, match="one folder"):
        built_caches(configs, module, 2, 1)
    monkeypatch.setattr(module, "STORAGE_DIRECTORY", None)
    with pytest.warns(match="temporary folder"):
        assert len(built_caches(configs, module, 2, 1)) == 1


def trained_by(optimizer, configs, rates):
    model = Model(configs)
    for weight, rate in zip(model.parameters(), rates, strict=True):
        _apply_optimizer_in_backward(optimizer, [weight], {"lr": rate})
    return model


@pytest.mark.parametrize(
    ("given", "own", "built", "warned"),
    [
        (None, None, None, False),
        (None, torch.optim.Adagrad, "exact_adagrad", True),
        ("adagrad", None, "exact_adagrad", False),
        ("adagrad", torch.optim.Adagrad, "exact_adagrad", False),
        ("adagrad", torch.optim.Adam, "adam", True),
    ],
)
def test_the_job_keeps_its_optimizer_and_hears_if_another_was_sized(
    tmp_path, given, own, built, warned
):
    tables = {"a": {"height": 50_000, "dim": 64}}
    _, module, configs = tuned(tmp_path, tables, "torchrec-uvm", optimizer=given)
    model = partial(trained_by, own, configs, [0.1]) if own else partial(Model, configs)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        [cache] = start(model, module.sharding_plan, module.sharders).caches
    assert getattr(cache.arguments.get("optimizer"), "value", None) == built
    assert any("'a' is trained by" in str(each.message) for each in heard) == warned


def test_settings_added_after_the_import_reach_fbgemm(tmp_path):
    _, module, configs = tuned(tmp_path, {"a": {"height": 50_000, "dim": 64}}, "torchrec-uvm")
    module.fused_params["learning_rate"] = 0.25
    [cache] = built_caches(configs, module)
    assert cache.arguments["learning_rate"] == 0.25


@pytest.mark.exhaustive
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("sharding", ["table", "row", "column"])
def test_the_constraints_build_the_same_caches_through_the_planner(
    trace, tmp_path, stack, sharding
):
    tuning = sim.tune(
        trace, stack=stack, hit_rate=0.55, ranks=4, ranks_per_host=2, sharding=sharding
    )
    module = exported(tuning, tmp_path)
    plan = planner(module.constraints, module.sharders, 4, 2)
    started = start(partial(Model, CONFIGS), plan, module.sharders, 4, 2)
    assert_same(started.caches, tuning.recommendation.to_dict()["caches"])


def test_a_cache_that_torchrec_splits_is_warned_of_and_shares_no_folder(pair):
    module, configs = pair
    model = partial(trained_by, torchrec.optim.RowWiseAdagrad, configs, [0.1, 0.2])
    with pytest.warns(match="sized for one cache"):
        caches = start(model, module.sharding_plan, module.sharders, 2, 1).caches
    assert len({cache.arguments["ssd_storage_directory"] for cache in caches}) == 2


@pytest.mark.parametrize("height", [1, 20, 33, 64, 500])
@pytest.mark.parametrize(("ranks", "sharding"), [(1, "table"), (2, "table"), (2, "column")])
def test_a_tiny_table_gets_a_load_factor_that_the_planner_takes(tmp_path, height, ranks, sharding):
    tables = {"big": {"height": 50_000, "dim": 64}, "tiny": {"height": height, "dim": 16}}
    (tmp_path / "tables.json").write_text(json.dumps(tables))
    ids = dict(zip(tables, zipf_ids(0, 8000, [50_000, height]).T, strict=True))
    job = {"tables": tmp_path / "tables.json", "ranks": ranks, "sharding": sharding}
    tuning = sim.tune(ids, stack="torchrec-uvm", hit_rate=0.4, batch_size=400, **job)
    configs = [config_of(name, **fields) for name, fields in tables.items()]
    module = exported(tuning, tmp_path)
    plan = planner(module.constraints, module.sharders, ranks)
    built = start(partial(Model, configs), plan, module.sharders, ranks).caches
    assert_same(built, tuning.recommendation.to_dict()["caches"])


def test_the_ssd_class_gets_l1_in_hbm_and_its_shards(trace, tmp_path):
    tuning = sim.tune(trace, stack="torchrec-ssd", hit_rate=0.55, shards=4)
    built = built_caches(CONFIGS, exported(tuning, tmp_path))
    printed = {tuple(cache.tables): cache.fbgemm for cache in tuning.settings.caches}
    for cache in built:
        location = f"EmbeddingLocation.{cache.arguments['ssd_cache_location'].name}"
        arguments = cache.arguments | {"ssd_cache_location": location}
        own = printed[tuple(cache.tables)]
        assert {name: arguments[name] for name in own} == own
        assert arguments["ssd_rocksdb_shards"] == 4


@pytest.mark.parametrize(
    "options",
    [{}, {"prefetch": "none"}, {"policy": "fbgemm-lfu"}, {"optimizer": "rowwise_adagrad"}],
)
def test_the_uvm_cache_s_hbm_is_what_fbgemm_allocates(trace, tmp_path, options):
    tuning = sim.tune(trace, stack="torchrec-uvm", hit_rate=0.55, **options)
    simulated = {tuple(c["tables"]): c for c in tuning.recommendation.to_dict()["caches"]}
    for cache in built_caches(CONFIGS, exported(tuning, tmp_path)):
        buffers = dict(cache.module.named_buffers())
        in_hbm = sum(each.nbytes for name, each in buffers.items() if not name.endswith("_uvm"))
        # The rest is a few offsets and counters.
        assert 0 <= in_hbm - simulated[tuple(cache.tables)]["hbm_bytes"] < 500
        assert buffers["weights_uvm"].nbytes == simulated[tuple(cache.tables)]["dram_bytes"]


@pytest.mark.parametrize(
    ("stack", "kernel", "factor"),
    [("torchrec-ssd", "key_value", None), ("torchrec-uvm", "fused_uvm_caching", 0.0731)],
)
def test_a_job_that_was_never_tuned(trace, stack, kernel, factor):
    """TorchRec gets a load factor in both, and obeys it only for UVM."""
    constraint = ParameterConstraints(
        sharding_types=["row_wise"],
        compute_kernels=[kernel],
        cache_params=CacheParams(load_factor=0.0731, prefetch_pipeline=True),
    )
    sharders = torchrec.distributed.sharding_plan.get_default_sharders()
    plan = planner(dict.fromkeys(TABLES, constraint), sharders, 2)
    built = start(partial(Model, CONFIGS), plan, sharders, 2).caches
    [run] = sim.simulate(trace, stack=stack, load_factor=factor, ranks=2, sharding="row").runs
    assert_same(built, run.to_dict()["caches"])


@pytest.mark.parametrize("share", [0.02, 0.2, 0.6])
def test_the_planner_expects_the_misses_that_lru_has(share):
    ids = zipf_ids(1, 30_000, [50_000])
    trace = sim.read_trace(ids, batch_size=50, table_rows=[50_000])
    [fields] = sim.tune(trace, hit_rate=0.3).offload_stats().values()
    stats = EmbeddingOffloadStats(
        **fields | {"mrc_hist_counts": torch.tensor(fields["mrc_hist_counts"])}
    )
    [run] = sim.simulate(trace, policy="lru", load_factor=share, prefetch="none", warmup=0).runs
    assert stats.expected_miss_rate(share) == pytest.approx(1 - run.totals.hit_rate, abs=0.01)
    assert stats.expected_miss_rate(share) * stats.expected_lookups == pytest.approx(
        run.totals.unique_misses / trace.steps, rel=0.05
    )


@pytest.mark.parametrize("stack", STACKS)
def test_from_a_recorded_model_to_its_export(cli, tmp_path, stack):
    configs = [
        config_of("goods", 20_000, 32, features=["clicked", "bought"]),
        config_of("users", 50_000, 16, "mean"),
        config_of("words", 9_000, 16, "none", "fp16"),
    ]
    model, random = Model(configs, torch.device("cpu")), np.random.default_rng(0)
    heights = {name: c.num_embeddings for c in configs for name in c.feature_names}
    tables = [*model.bags.embedding_bag_configs(), *model.sequences.embedding_configs()]
    lookups = dict.fromkeys(heights, 0)
    with TraceRecorder(tmp_path / "trace", tables=tables) as recorder:
        for _ in range(40):
            lengths = random.integers(0, 4, (len(heights), 100))
            sizes = dict(zip(heights, lengths.sum(axis=1), strict=True))
            ids = np.concatenate([heights[f] ** random.random(n) - 1 for f, n in sizes.items()])
            batch = torchrec.KeyedJaggedTensor(
                list(heights), torch.tensor(ids).long(), lengths=torch.tensor(lengths.ravel())
            )
            recorder.record(batch)
            model.bags(batch).values().sum().backward()
            lookups = {name: lookups[name] + sizes[name] for name in heights}
    trace = sim.read_trace(tmp_path / "trace")
    assert [(t.name, t.height, t.lookups) for t in trace.tables] == [
        (c.name, c.num_embeddings, sum(lookups[name] for name in c.feature_names)) for c in configs
    ]
    flags = "--stack", stack, "--hit-rate", 0.45, "--export-torchrec", tmp_path / "caches.py"
    run = cli.json("tune", tmp_path / "trace", *flags)["recommendation"]
    module = loaded((tmp_path / "caches.py").read_text(), tmp_path)
    assert len(run["caches"]) == 3
    assert_same(built_caches(configs, module), run["caches"])


@pytest.mark.parametrize("stack", STACKS)
def test_one_switch_turns_on_the_log_that_diagnose_reads(tmp_path, stack):
    tables = {"a": {"height": 50_000, "dim": 64}, "tiny": {"height": 9, "dim": 32}}
    tables["b"] = {"height": 30_000, "dim": 32, "pooling": "none"}
    _, module, configs = tuned(tmp_path, tables, stack, place="hbm:0-1MiB:inf")
    gather = f"gather_{stack.removeprefix('torchrec-')}_cache_stats"
    for cache in built_caches(configs, module):
        assert not cache.arguments.keys() & {gather, "stats_reporter_config"}

    module.LOG_STATS_EVERY, root = 7, logging.getLogger()
    with (
        patch.multiple(root, handlers=[], level=logging.WARNING),
        (tmp_path / "log").open("w") as log,
        redirect_stderr(log),
    ):
        built = built_caches(configs, module)
        assert len(built) == 2 and all(cache.arguments[gather] for cache in built)
        for number, cache in enumerate(built):
            real = Ssd(number=number) if stack == "torchrec-ssd" else Uvm()
            reporting = getattr(real, "module", real)
            reporting.stats_reporter = cache.arguments["stats_reporter_config"].create_reporter()
            if stack == "torchrec-uvm":
                reporting.uuid = cache.module.uuid
                reporting.logging_table_name = cache.module.logging_table_name
            for _ in range(22):
                real.run(counts())
    root.setLevel(root.level)  # forgets what was enabled
    found = sim.diagnose(tmp_path / "log")
    assert found.measured.unique_misses == pytest.approx(40)
    assert [(c.rank, list(c.windows["steps"])) for c in found.caches] == [(0, [7, 7, 7])] * 2
    # Sizes are from the constructors' own lines, and the SSD class's needs CUDA.
    sizes = [cache.cache_rows if stack == "torchrec-uvm" else None for cache in built]
    assert [cache.cache_rows for cache in found.caches] == sizes
