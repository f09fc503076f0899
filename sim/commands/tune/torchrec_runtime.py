"""The end of every exported module: the code that hands its settings to TorchRec.

It is source text, because the module must run in a job that has TorchRec and not this package.
"""

IMPORTS = """\
import logging
import os
import warnings
from dataclasses import replace

import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.tbe.monitoring import StdLogStatsReporterConfig
from torch.distributed._shard.metadata import ShardMetadata
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.distributed.types import {types}
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
"""

CODE = '''

def sharding_plan(model, ranks_per_host=None):
    """The plan for DistributedModelParallel. Each rank makes the same one, with no planner.

    `ranks_per_host` defaults to the launcher's LOCAL_WORLD_SIZE, or else to RANKS_PER_HOST.
    """
    if dist.is_initialized() and dist.get_world_size() != WORLD_SIZE:
        raise ValueError(
            f"these caches were sized for --ranks {WORLD_SIZE}: "
            f"tune again with --ranks {dist.get_world_size()}"
        )
    if ranks_per_host is None:
        ranks_per_host = _ranks_per_host()
    if ranks_per_host < 1:
        raise ValueError(f"ranks_per_host must be at least 1, not {ranks_per_host}")
    if min(ranks_per_host, WORLD_SIZE) > RANKS_PER_HOST:
        warnings.warn(
            f"a host's memory and drives were sized for --ranks-per-host {RANKS_PER_HOST}, "
            f"and this job has {ranks_per_host}"
        )
    collections = [
        (path, module, sharder)
        for path, module in model.named_modules()
        for sharder in sharders
        if type(module) is sharder.module_type
    ]
    _check_tables([config for _, module, _ in collections for config in _configs(module)])
    plan = {}
    for path, module, sharder in collections:
        plan[path] = plans.construct_module_sharding_plan(
            module,
            {config.name: _sharding(config.name) for config in _configs(module)},
            sharder=sharder,
            local_size=ranks_per_host,
            world_size=WORLD_SIZE,
            device_type="cuda",
        )
        for name, table in plan[path].items():
            [table.compute_kernel] = constraints[name].compute_kernels
            table.cache_params = constraints[name].cache_params
            table.key_value_params = constraints[name].key_value_params
    return ShardingPlan(plan)


def _ranks_per_host():
    return int(os.environ.get("LOCAL_WORLD_SIZE", RANKS_PER_HOST))


def _configs(module):
    pooled = hasattr(module, "embedding_bag_configs")
    return module.embedding_bag_configs() if pooled else module.embedding_configs()


def _check_tables(configs):
    names = [config.name for config in configs]
    if sorted(names) != sorted(TABLES):
        raise ValueError(
            f"these caches were sized for the tables {sorted(TABLES)}, and the model's "
            f"EmbeddingBagCollections and EmbeddingCollections have {sorted(names)}"
        )
    for config in configs:
        found = {
            "height": config.num_embeddings,
            "dim": config.embedding_dim,
            "dtype": config.data_type.name.lower(),
            "pooling": config.pooling.name.lower() if hasattr(config, "pooling") else "none",
        }
        for field, value in found.items():
            if (sized := TABLES[config.name].get(field, value)) != value:
                raise ValueError(
                    f"table {config.name!r} was sized with {field} {sized}, and the model's has "
                    f"{value}: tune again on a recording of this model, or with --tables"
                )


def _sharding(name):
    [kind], ranks = constraints[name].sharding_types, TABLES[name]["ranks"]
    if kind == "row_wise":
        return plans.row_wise()
    return plans.column_wise(ranks=ranks) if kind == "column_wise" else plans.table_wise(ranks[0])


def _move_to_its_ranks(name, table):
    """For a plan from TorchRec's planner, since a constraint cannot name a rank."""
    ranks = TABLES[name]["ranks"]
    if WORLD_SIZE == 1 or table.sharding_type == "row_wise" or table.ranks == ranks:
        return
    table.ranks, spec = list(ranks), table.sharding_spec
    spec.shards = [
        ShardMetadata(
            shard.shard_offsets,
            shard.shard_sizes,
            plans.placement(shard.placement.device().type, rank, _ranks_per_host()),
        )
        for shard, rank in zip(spec.shards, ranks, strict=True)
    ]


def _optimizer_settings(weight, table, fused_params):
    """What FBGEMM gets: apply_optimizer_in_backward overrides a sharder's fused_params."""
    on_ssd = table.compute_kernel == "key_value"
    default = EmbOptimType.EXACT_ROWWISE_ADAGRAD if on_ssd else EmbOptimType.EXACT_SGD
    own = dict(getattr(weight, "_optimizer_kwargs", [{}])[0])
    if "lr" in own:
        own["learning_rate"] = own.pop("lr")
    if hasattr(weight, "_optimizer_classes") and "optimizer" not in own:
        own["optimizer"] = optimizer_type_to_emb_opt_type(weight._optimizer_classes[0])
    return {"optimizer": default, **(fused_params or {}), **own}


def _give_folders(tables, settings):
    """FBGEMM names every store's files alike, so each cache needs a folder of its own."""
    on_ssd = [name for name in tables if tables[name].key_value_params]
    if on_ssd and STORAGE_DIRECTORY is None:
        warnings.warn("STORAGE_DIRECTORY is not set, so the SSD tables go to a temporary folder")
        return
    if on_ssd and "," in str(STORAGE_DIRECTORY):
        raise ValueError(
            "STORAGE_DIRECTORY must be one folder, with no comma: stripe the drives, or name one "
            "for each rank with @local_rank"
        )
    numbers = {name: number for number, name in enumerate(TABLES)}
    for name in on_ssd:
        number = numbers[_sharing_a_cache(name, settings)[0]]
        folder = os.path.join(STORAGE_DIRECTORY, f"rank_{dist.get_rank()}", f"cache_{number}")
        tables[name].key_value_params = replace(
            tables[name].key_value_params, ssd_storage_directory=folder
        )


def _log_statistics(tables, fused_params):
    """FBGEMM's reporter writes to the root logger, at level INFO."""
    logging.basicConfig(format=f"%(asctime)s rank {dist.get_rank()} %(levelname)s %(message)s")
    root = logging.getLogger()
    root.setLevel(min(root.level, logging.INFO))
    reporter = {"stats_reporter_config": StdLogStatsReporterConfig(interval=LOG_STATS_EVERY)}
    for table in tables.values():
        if table.key_value_params:
            table.key_value_params = replace(
                table.key_value_params, gather_ssd_cache_stats=True, **reporter
            )
        elif table.compute_kernel == "fused_uvm_caching":
            fused_params.update(gather_uvm_cache_stats=True, **reporter)


def _sharing_a_cache(name, settings):
    """TorchRec keeps tables together only if one collection has them, with equal settings."""
    return [other for other in _CACHE_OF[name] if settings.get(other) == settings[name]]


def _warn_of_differences(settings):
    for name, own in settings.items():
        if own["optimizer"].value != SIZED_FOR.value:
            warnings.warn(
                f"table {name!r} is trained by {own['optimizer'].value}, and its memory was sized "
                f"for {SIZED_FOR.value}: tune again with the job's --optimizer"
            )
        if name in _CACHE_OF and _sharing_a_cache(name, settings) != _CACHE_OF[name]:
            warnings.warn(
                f"the tables {_CACHE_OF[name]} were sized for one cache, but TorchRec will build "
                "several: put them in one collection, with the same optimizer settings"
            )


class _AsSized:
    def shard(self, module, params, *args, **kwargs):
        tables = {name: table for name, table in params.items() if name in TABLES}
        if LOG_STATS_EVERY:
            _log_statistics(tables, self.fused_params)
        weights = self.shardable_parameters(module)
        settings = {
            name: _optimizer_settings(weights[name], table, self.fused_params)
            for name, table in tables.items()
        }
        _warn_of_differences(settings)
        _give_folders(tables, settings)
        for name, table in tables.items():
            _move_to_its_ranks(name, table)
        return super().shard(module, params, *args, **kwargs)


class BagSharder(_AsSized, EmbeddingBagCollectionSharder):
    pass


class SequenceSharder(_AsSized, EmbeddingCollectionSharder):
    pass


_CACHE_OF = {name: tables for tables in CACHES for name in tables}
sharders = [BagSharder(fused_params=fused_params), SequenceSharder(fused_params=fused_params)]
'''
