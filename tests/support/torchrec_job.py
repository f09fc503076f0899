"""Runs TorchRec's own planner and sharders without a GPU, and reports the caches that they build.

Tensors are `meta`, and the process group is PyTorch's fake one. FBGEMM's UVM class is the real one.
Its SSD class needs CUDA and a back end that the wheels lack, so only its arguments are taken.
"""

import inspect
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from fbgemm_gpu.tbe.ssd import ASSOC, SSDTableBatchedEmbeddingBags
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchrec.distributed import batched_embedding_kernel as kernels
from torchrec.distributed import embedding_lookup as lookups
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.types import ShardingEnv

META = torch.device("meta")


class Model(torch.nn.Module):
    def __init__(self, configs, device=META):
        super().__init__()
        pooled = [config for config in configs if isinstance(config, torchrec.EmbeddingBagConfig)]
        if pooled:
            self.bags = torchrec.EmbeddingBagCollection(pooled, device=device)
        if sequences := [config for config in configs if config not in pooled]:
            self.sequences = torchrec.EmbeddingCollection(sequences, device=device)


def config_of(name, height, dim, pooling="sum", dtype="fp32", features=None):
    fields = {
        "name": name,
        "num_embeddings": height,
        "embedding_dim": dim,
        "feature_names": features or [name],
        "data_type": torchrec.DataType[dtype.upper()],
    }
    if pooling == "none":
        return torchrec.EmbeddingConfig(**fields)
    return torchrec.EmbeddingBagConfig(**fields, pooling=torchrec.PoolingType[pooling.upper()])


def built_caches(configs, constraints, sharders, ranks=1, ranks_per_host=None):
    """Each has `rank`, `tables`, `dim`, `cache_rows` and FBGEMM's `arguments`."""
    topology = Topology(
        world_size=ranks, local_world_size=ranks_per_host, compute_device="cuda", ssd_cap=2**42
    )
    caches = []
    for rank in range(ranks):
        model = Model(configs)
        plan = EmbeddingShardingPlanner(topology, constraints=constraints).plan(model, sharders)
        with _as_rank(rank, ranks) as env, _watching_fbgemm(rank, caches):
            for path, module in model.named_children():
                [sharder] = [each for each in sharders if isinstance(module, each.module_type)]
                sharder.shard(module, plan.get_plan_for_module(path), env, META, path)
    return caches


@contextmanager
def _as_rank(rank, ranks):
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        yield ShardingEnv.from_process_group(dist.group.WORLD)
    finally:
        dist.destroy_process_group()


class _Taken(Exception):
    pass


@contextmanager
def _watching_fbgemm(rank, caches):
    def note(tables, dim, rows, **more):
        names = [table.name for table in tables]
        caches.append(SimpleNamespace(rank=rank, tables=names, dim=dim, cache_rows=rows, **more))

    def watched(kernel, plain_kernel, fbgemm):
        @wraps(fbgemm.__init__)  # TorchRec drops what is not in the signature
        def take(self, **arguments):
            raise _Taken(arguments)

        def build(config, **rest):
            try:
                with patch.object(fbgemm, "__init__", take):
                    kernel(config=config, **rest)
            except _Taken as taken:
                [arguments] = taken.args
            tables = config.embedding_tables
            if config.compute_kernel == EmbeddingComputeKernel.KEY_VALUE:
                inspect.signature(SSDTableBatchedEmbeddingBags).bind(**arguments)
                dim = max(dim for _, dim in arguments["embedding_specs"])
                note(tables, dim, arguments["cache_sets"] * ASSOC, arguments=arguments)
            elif cached := [t for t in tables if t.compute_kernel.value == "fused_uvm_caching"]:
                module = _on_a_gpu(arguments, tables)
                rows, dim = module.lxu_cache_weights.shape
                note(cached, dim, rows, arguments=arguments, module=module)
            # The sharder goes on with a kernel that has no cache.
            return plain_kernel(config=replace(config, fused_params={}), **rest)

        return build

    with ExitStack() as patches:
        patches.enter_context(
            patch("tempfile.tempdir", patches.enter_context(TemporaryDirectory()))
        )
        # The state dict, which comes after the caches, needs real GPUs and real peers.
        patches.enter_context(patch.object(Shard, "__post_init__"))
        patches.enter_context(
            patch.object(ShardedTensor, "_init_from_local_shards_and_global_metadata")
        )
        for module in (ShardedEmbeddingCollection, ShardedEmbeddingBagCollection):
            patches.enter_context(patch.object(module, "_initialize_torch_state"))
        for bag in ("", "Bag"):
            plain = getattr(kernels, f"BatchedFusedEmbedding{bag}")
            for name, fbgemm in (
                (f"BatchedFusedEmbedding{bag}", SplitTableBatchedEmbeddingBagsCodegen),
                (f"KeyValueEmbedding{bag}", SSDTableBatchedEmbeddingBags),
            ):
                builder = watched(getattr(kernels, name), plain, fbgemm)
                patches.enter_context(patch.object(lookups, name, builder))
        yield


def _on_a_gpu(arguments, tables):
    """TorchRec places tables by their kernels only on a CUDA device, so that is done here."""
    locations = [kernels.compute_kernel_to_embedding_location(t.compute_kernel) for t in tables]
    specs = [
        (rows, dim, location, ComputeDevice.CUDA)
        for (rows, dim, *_), location in zip(arguments["embedding_specs"], locations, strict=True)
    ]
    gpu = SimpleNamespace(total_memory=80 * 2**30)
    with patch.multiple(
        torch.cuda, get_device_properties=lambda _: gpu, memory_reserved=lambda _: 0
    ):
        return SplitTableBatchedEmbeddingBagsCodegen(**arguments | {"embedding_specs": specs})
