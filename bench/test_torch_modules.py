"""`ssdcache.torch` against PyTorch and FBGEMM: with every row cached, and under a memory cap."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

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
from bench.measuring import figure, interleaved
from ssdcache.rows.optimizers import OPTIMIZERS
from ssdcache.stats.metrics import COUNTERS
from ssdcache.torch import EmbeddingBag

HEIGHT, DIM, BAGS, STEPS, LR = 10**6, 64, 4096, 20, 0.01


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad"])
@pytest.mark.parametrize(("ids", "exponent"), [("Uniform", 0), ("Zipf", 1.05)])
def test_a_step_with_every_row_cached(benchmark, compare, tmp_path, optimizer, ids, exponent):
    """Each peer runs on one thread and on all, and its better time counts."""
    random = np.random.default_rng(0)
    batches = [zipf_bags(random, HEIGHT, BAGS, exponent) for _ in range(STEPS)]
    start, grads = torch.randn(HEIGHT, DIM), torch.randn(BAGS, DIM) / BAGS
    shared = {"mode": "sum", "include_last_offset": True, "freeze": False, "sparse": True}
    plain = torch.nn.EmbeddingBag.from_pretrained(start.clone(), **shared)
    stepper = torch.optim.SGD(plain.parameters(), lr=LR)
    fbgemm = SplitTableBatchedEmbeddingBagsCodegen(
        [(HEIGHT, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)],
        optimizer=EmbOptimType[OPTIMIZERS[optimizer].fbgemm_name],
        learning_rate=LR,
    )
    fbgemm.split_embedding_weights()[0].copy_(start)
    # With less room, a few of the default policy's sets would overflow.
    options = {"path": tmp_path, "cache_rows": 3 * HEIGHT, "optimizer": optimizer, "lr": LR}
    ours = EmbeddingBag.from_pretrained(start, **shared, **options)
    cores = torch.get_num_threads()

    def contestant(module, threads=cores, loop=iter):
        def ms_for_a_step():
            torch.set_num_threads(threads)
            started = time.perf_counter()
            for batch in loop(batches):
                module(*batch).backward(grads)
                if module is plain:
                    stepper.step()
                    stepper.zero_grad()
            return 1e3 * (time.perf_counter() - started) / STEPS

        return ms_for_a_step

    peers = {"FBGEMM": fbgemm} | ({"PyTorch": plain} if optimizer == "sgd" else {})
    contestants = {
        **{
            f"{name} {each}": contestant(peer, threads)
            for name, peer in peers.items()
            for each, threads in (("alone", 1), ("threaded", cores))
        },
        "prefetched": contestant(ours, loop=lambda b: ours.prefetched(b, lambda b: b[0])),
        "plain": contestant(ours),
    }
    with ours:
        for keys in np.array_split(np.arange(HEIGHT), 20):
            ours.cache.lookup(keys).release()
        for run in contestants.values():
            run()
        ms = interleaved(benchmark, 5, **contestants)
        with ours.cache.prefetch(np.arange(HEIGHT)) as step:
            assert step.stats.unique_misses == 0
        expected = fbgemm.split_embedding_weights()[0]
        torch.testing.assert_close(ours.export_weights(), expected, rtol=1e-3, atol=1e-3)
    for name in peers:
        best = min(ms[f"{name} alone"], ms[f"{name} threaded"])
        for how in ("prefetched", "plain"):
            compare(f"{ids}, `{optimizer}`, {how}, against {name}", ms[how], best, "ms")


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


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
            prefetch="lookahead:1" if prefetch else "none",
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
