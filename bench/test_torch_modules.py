"""`ssdcache.torch` against PyTorch and FBGEMM: with every row cached, and under a memory cap."""

import time

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

import sim
from bench import capped_job
from bench.capped_job import zipf_bags
from bench.measuring import figure, in_a_new_process, interleaved
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.stats.metrics import COUNTERS
from ssdcache.torch import EmbeddingBag

HEIGHT, DIM, BAGS, STEPS, LR = 10**6, 64, 4096, 20, 0.01
SHARED = {"mode": "sum", "include_last_offset": True, "freeze": False, "sparse": True}
IDS = pytest.mark.parametrize(("ids", "exponent"), [("Uniform", 0), ("Zipf", 1.05)])


def race(benchmark, exponent, ours, peer, optimizer_of, rounds):
    """A step's time, in ms. The peer runs on one thread and on all, and its better time counts."""
    random, cores = np.random.default_rng(0), torch.get_num_threads()
    batches = [zipf_bags(random, HEIGHT, BAGS, exponent) for _ in range(STEPS)]
    grads = torch.randn(BAGS, DIM) / BAGS
    optimizers = {module: optimizer_of(module) for module in (ours, peer)}

    def contestant(module, threads=cores, loop=iter):
        def ms_for_a_step():
            torch.set_num_threads(threads)
            started = time.perf_counter()
            for batch in loop(batches):
                module(*batch).backward(grads)
                if optimizer := optimizers[module]:
                    optimizer.step()
                    optimizer.zero_grad()
            return 1e3 * (time.perf_counter() - started) / STEPS

        return ms_for_a_step

    contestants = {
        "alone": contestant(peer, 1),
        "threaded": contestant(peer),
        "prefetched": contestant(ours, loop=lambda b: ours.prefetched(b, lambda b: b[0])),
        "plain": contestant(ours),
    }
    for keys in np.array_split(np.arange(HEIGHT), 20):
        ours.cache.lookup(keys).release()
    for run in contestants.values():
        run()
    ms = interleaved(benchmark, rounds, **contestants)
    with ours.cache.prefetch(np.arange(HEIGHT)) as step:
        assert step.stats.unique_misses == 0
    return {how: (ms[how], min(ms["alone"], ms["threaded"])) for how in ("prefetched", "plain")}


def cached(start, folder, **options):
    options |= {"directory": folder, "cache_rows": 3 * HEIGHT}
    return EmbeddingBag.from_pretrained(start, **SHARED, **options)


@IDS
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "SparseAdam"])
def test_a_cached_step_of_the_users_optimizer(
    benchmark, compare, tmp_path, optimizer, ids, exponent
):
    start, kind = torch.randn(HEIGHT, DIM), getattr(torch.optim, optimizer)
    peer = torch.nn.EmbeddingBag.from_pretrained(start.clone(), **SHARED)
    with cached(start, tmp_path) as ours:
        rounds = 5 if optimizer == "SGD" else 2
        ms = race(benchmark, exponent, ours, peer, lambda m: kind(m.parameters(), lr=LR), rounds)
        # Where gradients all but cancel, an adaptive step hangs on their rounding.
        assert ((ours.export_weights() - peer.weight).abs() > 1e-3).float().mean() < 1e-4
    for how, times in ms.items():
        compare(f"{ids}, `{optimizer}`, {how}, against PyTorch", *times, "ms")


@IDS
@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])
def test_a_cached_step_with_a_fused_update(benchmark, compare, tmp_path, optimizer, ids, exponent):
    start = torch.randn(HEIGHT, DIM)
    peer = SplitTableBatchedEmbeddingBagsCodegen(
        [(HEIGHT, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType[OPTIMIZERS[optimizer].fbgemm_name],
        learning_rate=LR,
    )
    [weights] = peer.split_embedding_weights()
    weights.copy_(start)
    with cached(start, tmp_path, optimizer=optimizer, lr=LR) as ours:
        ms = race(benchmark, exponent, ours, peer, lambda module: None, rounds=5)
        torch.testing.assert_close(ours.export_weights(), weights, rtol=1e-3, atol=1e-3)
    for how, times in ms.items():
        compare(f"{ids}, `{optimizer}`, {how}, against FBGEMM", *times, "ms")


@pytest.mark.long
def test_a_table_four_times_the_memory(benchmark, report, tmp_path, monkeypatch):
    # Arrow's own allocator reserves memory that it never touches, and the cap counts that too.
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")
    in_a_new_process(capped_job.create, tmp_path)
    limit = benchmark.pedantic(in_a_new_process, [capped_job.in_memory], rounds=1)
    peak = 0
    for prefetch, how in [(True, "prefetched"), (False, "plain")]:
        ours = in_a_new_process(capped_job.capped, tmp_path, prefetch)
        assert ours["losses"] == pytest.approx(limit["losses"], rel=1e-4)
        assert ours["peak_bytes"] < capped_job.CAP_BYTES
        [run] = sim.simulate(
            tmp_path / f"trace-{prefetch}",
            cache=capped_job.CACHE_ROWS,
            policy="lrfu",
            prefetch="window:16" if prefetch else "none",
            warmup=0,
        ).runs
        for name in {*COUNTERS.names} - {"cold_misses", "unwritten_reads"}:
            assert [step[name] for step in ours["steps"]] == run.steps[name].tolist(), name
        for model in capped_job.MODELS:
            rates = [capped_job.BAGS / each["seconds"][model] for each in (ours, limit)]
            cells = (figure(rate) for rate in rates)
            report(f"With {model}, {how}", *cells, f"{rates[0] / rates[1]:.0%}")
        peak = max(peak, ours["peak_bytes"])
    report("Peak resident memory", f"{peak / 2**20:.0f} MiB")
    reads = np.mean([step["rows_read"] for step in ours["steps"][capped_job.WARM_STEPS :]])
    report("Rows read from the drive in a step", figure(reads))
