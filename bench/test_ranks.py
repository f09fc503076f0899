"""One table on two ranks: their speed against one rank's, and under a memory cap."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench import capped_job
from bench.capped_job import BAGS, CACHE_ROWS, CAP_BYTES, DIM, zipf_bags
from bench.measuring import figure
from ssdcache import StoreSettings
from ssdcache.torch import EmbeddingBag
from tests.support.ranks import Ranks

CACHED_HEIGHT, STEPS, CAPPED_STEPS, LR = 10**6, 20, 60, 10
IDLE_MS = 20, 50, 100
BAG = {"mode": "sum", "include_last_offset": True}


@pytest.fixture
def on(tmp_path, monkeypatch):
    # Arrow's own allocator reserves memory that it never touches, and the cap counts that too.
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")
    monkeypatch.chdir(tmp_path)
    yield (ranks := Ranks())
    ranks.close()


def batches_of(rank, height, steps):
    random = np.random.default_rng(rank)
    return [zipf_bags(random, height, BAGS) for _ in range(steps)]


def loss_of(out):
    return (out - 1).square().mean()


def cached(idle_ms):
    """Seconds for a step with each of those dense ones, after a pass that fills the cache."""
    seconds = []
    with EmbeddingBag(CACHED_HEIGHT, DIM, **BAG) as bag:
        model = DistributedDataParallel(torch.nn.ModuleList([bag, torch.nn.Linear(DIM, 1)]))
        model.module.forward = lambda *batch: model.module[1](bag(*batch))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batches = batches_of(dist.get_rank(), CACHED_HEIGHT, STEPS)
        for sleep_ms in (0, *idle_ms):
            started = time.perf_counter()
            for batch in bag.prefetched(batches, lambda batch: batch[0]):
                optimizer.zero_grad()
                loss = loss_of(model(*batch))
                time.sleep(sleep_ms / 1e3)
                loss.backward()
                optimizer.step()
            seconds.append((time.perf_counter() - started) / STEPS)
    return seconds[1:]


@pytest.mark.long
def test_two_ranks_against_one(benchmark, report, on):
    def one_round():
        for ranks, own in rates.items():
            own.append(ranks * BAGS / np.max(on(ranks, cached, IDLE_MS), axis=0))

    on(2, cached, ())
    rates = {1: [], 2: []}
    benchmark.pedantic(one_round, rounds=3)
    for ms, one, two in zip(IDLE_MS, *np.median(list(rates.values()), axis=1), strict=True):
        report(f"A dense step of {ms} ms", *map(figure, (one, two, two / one)))


def capped():
    capped_job.cap_memory()
    losses = []
    options = {"cache_rows": CACHE_ROWS, "store": StoreSettings(write_buffer_bytes=2**24)}
    with EmbeddingBag(capped_job.HEIGHT, DIM, path="rows", **BAG, **options) as bag:
        model = DistributedDataParallel(bag)
        bag.load_state_dict({"weight": capped_job.Pattern()})
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        batches = batches_of(dist.get_rank(), capped_job.HEIGHT, CAPPED_STEPS)
        for step, batch in enumerate(bag.prefetched(batches, lambda batch: batch[0])):
            if step == CAPPED_STEPS // 2:
                started = time.perf_counter()
            optimizer.zero_grad()
            (loss := loss_of(model(*batch))).backward()
            optimizer.step()
            losses.append(loss.item())
        seconds = (time.perf_counter() - started) / (CAPPED_STEPS // 2)
    return losses, seconds, capped_job.peak_bytes()


def losses_in_memory():
    """Of PyTorch's module in one process, with only the rows that are used."""
    steps = list(
        zip(*(batches_of(r, capped_job.HEIGHT, CAPPED_STEPS) for r in (0, 1)), strict=True)
    )
    used = torch.cat([ids for step in steps for ids, _ in step]).unique()
    rows = torch.from_numpy(capped_job.Pattern.rows(used.numpy()))
    bag = torch.nn.EmbeddingBag.from_pretrained(rows, freeze=False, sparse=True, **BAG)
    optimizer = torch.optim.SGD(bag.parameters(), lr=LR)
    for step in steps:
        optimizer.zero_grad()
        losses = torch.stack([loss_of(bag(torch.searchsorted(used, i), o)) for i, o in step])
        losses.mean().backward()
        optimizer.step()
        yield losses.tolist()


@pytest.mark.long
def test_a_table_four_times_each_ranks_memory(benchmark, report, on):
    losses, seconds, peaks = zip(*benchmark.pedantic(on, [2, capped], rounds=1), strict=True)
    np.testing.assert_allclose(np.transpose(losses), list(losses_in_memory()), rtol=1e-4)
    assert max(peaks) < CAP_BYTES
    report("Bags a second, on two capped ranks", figure(2 * BAGS / max(seconds)))
    report("Peak resident memory of a rank", f"{max(peaks) / 2**20:.0f} MiB")
