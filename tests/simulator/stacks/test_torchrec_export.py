"""What `tune` hands back, fed to the real TorchRec."""

import json
import runpy

import numpy as np
import pytest
import torch
import torchrec
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.distributed.types import CacheParams

import sim
from ssdcache import TraceRecorder
from tests.support.torchrec_job import Model, built_caches, config_of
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


def exported(tuning, tmp_path):
    (tmp_path / "caches.py").write_text(tuning.torchrec_module())
    module = runpy.run_path(tmp_path / "caches.py")
    return module["constraints"], module["sharders"]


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
    built = built_caches(CONFIGS, *exported(tuning, tmp_path), *job)
    assert len(built) > 1
    assert_same(built, run.to_dict()["caches"])
    for cache in built:
        assert cache.arguments["prefetch_pipeline"] == (run.config.prefetch != "none")
        assert cache.arguments["optimizer"].value.endswith(run.config.optimizer.split("_")[-1])


@pytest.mark.parametrize("height", [1, 20, 33, 64, 500])
@pytest.mark.parametrize(("ranks", "sharding"), [(1, "table"), (2, "table"), (2, "column")])
def test_a_tiny_table_gets_a_load_factor_that_the_planner_takes(tmp_path, height, ranks, sharding):
    tables = {"big": {"height": 50_000, "dim": 64}, "tiny": {"height": height, "dim": 16}}
    (tmp_path / "tables.json").write_text(json.dumps(tables))
    ids = dict(zip(tables, zipf_ids(0, 8000, [50_000, height]).T, strict=True))
    job = {"tables": tmp_path / "tables.json", "ranks": ranks, "sharding": sharding}
    tuning = sim.tune(ids, stack="torchrec-uvm", hit_rate=0.4, batch_size=400, **job)
    configs = [config_of(name, **fields) for name, fields in tables.items()]
    built = built_caches(configs, *exported(tuning, tmp_path), ranks)
    assert_same(built, tuning.recommendation.to_dict()["caches"])


def test_the_ssd_class_gets_l1_in_hbm_and_its_shards(trace, tmp_path):
    tuning = sim.tune(trace, stack="torchrec-ssd", hit_rate=0.55, shards=4)
    built = built_caches(CONFIGS, *exported(tuning, tmp_path))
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
    for cache in built_caches(CONFIGS, *exported(tuning, tmp_path)):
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
    built = built_caches(CONFIGS, dict.fromkeys(TABLES, constraint), sharders, 2)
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
    module = runpy.run_path(tmp_path / "caches.py")
    assert len(run["caches"]) == 3
    assert_same(built_caches(configs, module["constraints"], module["sharders"]), run["caches"])
