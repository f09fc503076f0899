"""Writes a setup as a Python module for TorchRec. Users' names reach it only through `repr`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from sim.commands.tune.settings import Settings
from sim.config.stacks.stack import Stack
from sim.layout.layout import Layout
from sim.results import Figures
from ssdcache.errors import InputError
from ssdcache.rows.optimizers import OPTIMIZERS

_SHARDING_TYPES = {"table": "table_wise", "row": "row_wise", "column": "column_wise"}
# Where TorchRec takes each setting. The rest are the sharder's `fused_params`.
_CLASSES = {
    "CacheParams": ("load_factor", "algorithm", "prefetch_pipeline"),
    "KeyValueParams": ("max_l1_cache_size", "l2_cache_size", "ssd_rocksdb_shards"),
}
_HEAD = '''"""Embedding caches for TorchRec, as `ssdcache tune` sized them.

    planner = EmbeddingShardingPlanner(topology, constraints=constraints)
    plan = planner.plan(model, sharders)
    model = DistributedModelParallel(model, plan=plan, sharders=sharders)

They are for {ranks}, and for tables with the names, order, heights, dims, types and
pooling that the trace had. Prefetching overlaps compute only under PrefetchTrainPipelineSparseDist.
"""
'''
_IMPORTS = {
    "EmbOptimType": "fbgemm_gpu.split_embedding_configs",
    "ShardMetadata": "torch.distributed._shard.metadata",
    "EmbeddingCollectionSharder": "torchrec.distributed.embedding",
    "EmbeddingBagCollectionSharder": "torchrec.distributed.embeddingbag",
    "ParameterConstraints": "torchrec.distributed.planner.types",
    "CacheAlgorithm": "torchrec.distributed.types",
    "CacheParams": "torchrec.distributed.types",
    "KeyValueParams": "torchrec.distributed.types",
}
_STORAGE = """
# Set this to a folder on the SSDs, or to several with commas between; TorchRec's default is /tmp.
# "@local_rank" in it stands for each rank's number. The stores start empty, and grow with use.
STORAGE_DIRECTORY = None
"""
_PINNING = '''

class OnSimulatedRanks:
    """Constraints cannot name a rank, so this moves each table to where its cache was sized."""

    def shard(self, module, params, *args, **kwargs):
        for name in params.keys() & RANKS.keys():
            params[name].ranks = RANKS[name]
            spec = params[name].sharding_spec
            spec.shards = [
                ShardMetadata(
                    shard.shard_offsets,
                    shard.shard_sizes,
                    f"rank:{rank}/cuda:{rank % RANKS_PER_HOST}",
                )
                for shard, rank in zip(spec.shards, RANKS[name], strict=True)
            ]
        return super().shard(module, params, *args, **kwargs)


class BagSharder(OnSimulatedRanks, EmbeddingBagCollectionSharder):
    pass


class SequenceSharder(OnSimulatedRanks, EmbeddingCollectionSharder):
    pass

'''


def check_exportable(stack: type[Stack]) -> None:
    if stack.kernel is None:
        raise InputError(
            f"TorchRec does not build the caches of --stack {stack.name}; to export settings, tune "
            "with --stack torchrec-ssd or torchrec-uvm"
        )


def torchrec_module(layout: Layout, config: Figures, settings: Settings) -> str:
    check_exportable(type(layout.stack))
    if settings.fbgemm_lacks:
        raise InputError(f"TorchRec cannot build this: it lacks {', '.join(settings.fbgemm_lacks)}")
    body = "".join(_body(layout, config, settings))
    modules: defaultdict[str, list[str]] = defaultdict(list)
    for name, module in _IMPORTS.items():
        if name in body:
            modules[module].append(name)
    imports = "".join(f"from {m} import {', '.join(names)}\n" for m, names in modules.items())
    ranks = (
        "one rank" if config.ranks == 1 else f"{config.ranks} ranks, {config.ranks_per_host} a host"
    )
    return f"{_HEAD.format(ranks=ranks)}\n{imports}{body}"


def parameter_calls(torchrec: Mapping[str, Any]) -> dict[str, list[str]]:
    """The arguments of each of TorchRec's classes that one cache needs."""
    calls = {
        name: [f"{key}={torchrec[key]}" for key in keys if key in torchrec]
        for name, keys in _CLASSES.items()
    }
    if "max_l1_cache_size" in torchrec:  # SSD tables ignore a load factor
        calls["CacheParams"] = [f"prefetch_pipeline={torchrec['prefetch_pipeline']}"]
    return {name: arguments for name, arguments in calls.items() if arguments}


def _body(layout: Layout, config: Figures, settings: Settings) -> Iterator[str]:
    of_table = {name: cache.torchrec or {} for cache in settings.caches for name in cache.tables}
    ranks: defaultdict[str, list[int]] = defaultdict(list)
    dims = {}
    for cache in sorted(layout.holders, key=lambda cache: cache.rank):
        for name, part in zip(cache.table_names(), cache.parts, strict=True):
            ranks[name].append(cache.rank)
            dims[name] = part.shape.dim
    if layout.stack.has_drive:
        yield _STORAGE
    yield "\nconstraints = {\n"
    for name in config.placement:
        yield f"    {name!r}: ParameterConstraints(\n"
        lines = _constraint(layout.stack.kernel, config.sharding, of_table.get(name), dims[name])
        yield from (f"        {line}\n" for line in lines)
        yield "    ),\n"
    yield "}\n\n# Add your learning rate and the optimizer's other settings.\nfused_params = {\n"
    yield f"    'optimizer': EmbOptimType.{OPTIMIZERS[config.optimizer].fbgemm_name},\n"
    if sets := [own["cache_sets"] for own in of_table.values() if "cache_sets" in own]:
        yield "    # The largest cache's. max_l1_cache_size, in MiB, cuts the others to size.\n"
        yield f"    'cache_sets': {max(sets)},\n"
    yield "}\n"
    sharders = "EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder"
    if config.ranks > 1 and config.sharding != "row":
        yield f"\nRANKS_PER_HOST = {config.ranks_per_host}\nRANKS = {{\n"
        yield from (f"    {name!r}: {ranks[name]},\n" for name in config.placement)
        yield f"}}\n{_PINNING}"
        sharders = "BagSharder", "SequenceSharder"
    yield "\nsharders = [\n"
    yield from (f"    {sharder}(fused_params=fused_params),\n" for sharder in sharders)
    yield "]\n"


def _constraint(
    kernel: str | None, sharding: str, torchrec: Mapping[str, Any] | None, dim: int
) -> Iterator[str]:
    yield f"sharding_types=[{_SHARDING_TYPES[sharding]!r}],"
    if sharding == "column":
        yield f"min_partition={dim},"
    yield f"compute_kernels=[{kernel if torchrec else 'fused'!r}],"
    for name, arguments in parameter_calls(torchrec or {}).items():
        if name == "KeyValueParams":
            arguments.append("ssd_storage_directory=STORAGE_DIRECTORY")
        yield f"{'cache_params' if name == 'CacheParams' else 'key_value_params'}={name}("
        yield from (f"    {argument}," for argument in arguments)
        yield "),"
