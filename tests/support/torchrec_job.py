"""Starts a job in the real `DistributedModelParallel` without a GPU, and reports its caches.

Each rank is a thread, with real collectives, and no check of PyTorch's or TorchRec's is turned
off. FBGEMM's UVM class is built on `meta` tensors. Its SSD class needs a back end that the wheels
lack, so it runs only until it asks for CUDA's memory. A kernel with no cache then stands in.
"""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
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
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._shard.sharded_tensor import Shard
from torch.testing._internal.distributed import multi_threaded_pg
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import batched_embedding_kernel as kernels
from torchrec.distributed import embedding_lookup as lookups
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

META = torch.device("meta")


class Model(torch.nn.Module):
    def __init__(self, configs, device=META):
        super().__init__()
        pooled = [config for config in configs if isinstance(config, torchrec.EmbeddingBagConfig)]
        if pooled:
            self.bags = torchrec.EmbeddingBagCollection(pooled, device=device)
        if sequences := [config for config in configs if config not in pooled]:
            self.sequences = torchrec.EmbeddingCollection(sequences, device=device)


def config_of(name, height, dim, pooling="sum", dtype="fp32", features=None, rank=None):
    """Of an entry of a `--tables` file. Its `rank` is no part of a config."""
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


def planner(constraints, sharders, ranks=1, ranks_per_host=None):
    """A function from a model to its plan, as the module's `sharding_plan` is."""
    topology = Topology(world_size=ranks, local_world_size=ranks_per_host, compute_device="cuda")
    return lambda model: EmbeddingShardingPlanner(topology, constraints=constraints).plan(
        model, sharders
    )


def start(make_model, make_plan, sharders, ranks=1, ranks_per_host=None, train=None):
    """The job's `caches`, and the `models` of its ranks. With `train`, each rank calls it on one.

    A cache has `rank`, `tables`, `dim`, `cache_rows` and FBGEMM's `arguments`.
    """
    caches, store, per_host = [], dist.HashStore(), ranks_per_host or ranks
    lock, device = threading.Lock(), torch.device("cpu") if train else META

    def run(rank):
        dist.init_process_group("threaded", rank=rank, world_size=ranks, store=store)
        try:
            with lock:
                model = make_model()
                plan = make_plan(model)
            model = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
            if train:
                train(model)
            return model
        except Exception as error:
            multi_threaded_pg.ProcessLocalGroup.exception_handle(error)  # the others then exit
            raise

    with (
        patch.dict("os.environ", LOCAL_WORLD_SIZE=str(per_host)),
        _threads_as_ranks(),
        _checking_devices(per_host, device),
        _watching_fbgemm(caches, lock),
        ThreadPoolExecutor(ranks) as pool,
    ):
        started = [pool.submit(run, rank) for rank in range(ranks)]
    started_first = sorted(started, key=lambda each: isinstance(each.exception(), SystemExit))
    return SimpleNamespace(models=[each.result() for each in started_first], caches=caches)


@contextmanager
def _threads_as_ranks():
    group = multi_threaded_pg.ProcessLocalGroup
    exchange = group.all_to_all_single

    def flat(self, into, sent, into_rows, sent_rows, *rest):
        """As in NCCL and Gloo, a rank that sends no row need not know the rows' width."""
        sizes = (
            [count * math.prod(tensor.shape[1:]) for count in rows or ()]
            for tensor, rows in ((into, into_rows), (sent, sent_rows))
        )
        return exchange(self, into.view(-1), sent.view(-1), *sizes, *rest)

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    try:
        with patch.object(group, "all_to_all_single", flat):
            yield
    finally:
        group.reset()
        multi_threaded_pg._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


@contextmanager
def _checking_devices(ranks_per_host, device):
    """PyTorch checks each placement against a tensor on the rank's GPU. Then `device` stands in."""

    def checked(shard):
        def check(self, module, params, *args, **kwargs):
            rank = dist.get_rank()
            gpu = torch.device("cuda", rank % ranks_per_host)
            for each in (each for table in params.values() for each in table.sharding_spec.shards):
                if each.placement.rank() == rank:
                    rows = torch.empty(each.shard_sizes, device=META)
                    Shard(FakeTensor(mode, rows, gpu), each)
                each.placement = torch.distributed._remote_device(
                    f"rank:{each.placement.rank()}/{device}"
                )
            return shard(self, module, params, *args, **kwargs)

        return check

    mode = FakeTensorMode()
    with ExitStack() as patches:
        for sharder in EmbeddingBagCollectionSharder, EmbeddingCollectionSharder:
            patches.enter_context(patch.object(sharder, "shard", checked(sharder.shard)))
        yield


class _Taken(Exception):
    pass


@contextmanager
def _watching_fbgemm(caches, lock):
    def note(tables, dim, rows, **more):
        rank, names = dist.get_rank(), [table.name for table in tables]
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
                _begin_ssd_class(arguments)
                dim = max(dim for _, dim in arguments["embedding_specs"])
                note(tables, dim, arguments["cache_sets"] * ASSOC, arguments=arguments)
            elif cached := [t for t in tables if t.compute_kernel.value == "fused_uvm_caching"]:
                module = _on_a_gpu(arguments, tables)
                rows, dim = module.lxu_cache_weights.shape
                note(cached, dim, rows, arguments=arguments, module=module)
            # The job goes on with a kernel that a CPU has: no cache, and the default optimizer.
            pipelined = {"prefetch_pipeline": arguments.get("prefetch_pipeline", False)}
            return plain_kernel(config=replace(config, fused_params=pipelined), **rest)

        class Watched(kernel):  # TorchRec also passes it to `isinstance`
            def __new__(cls, config, **rest):
                with lock:
                    return build(config, **rest)

        return Watched

    with ExitStack() as patches:
        patches.enter_context(
            patch("tempfile.tempdir", patches.enter_context(TemporaryDirectory()))
        )
        for bag in ("", "Bag"):
            plain = getattr(kernels, f"BatchedFusedEmbedding{bag}")
            for name, fbgemm in (
                (f"BatchedFusedEmbedding{bag}", SplitTableBatchedEmbeddingBagsCodegen),
                (f"KeyValueEmbedding{bag}", SSDTableBatchedEmbeddingBags),
            ):
                builder = watched(getattr(kernels, name), plain, fbgemm)
                patches.enter_context(patch.object(lookups, name, builder))
        yield


def _begin_ssd_class(arguments):
    with (
        patch.object(torch.cuda, "current_device", lambda: META),
        patch.object(torch.ops.fbgemm, "new_managed_tensor", side_effect=_Taken, create=True),
        patch.object(torch.ops.fbgemm, "new_unified_tensor", side_effect=_Taken, create=True),
        suppress(_Taken),
    ):
        SSDTableBatchedEmbeddingBags(**arguments)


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
        return SplitTableBatchedEmbeddingBagsCodegen(
            **arguments | {"embedding_specs": specs, "device": META}
        )
