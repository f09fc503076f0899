"""Trains on a table of 4 GiB, in a process of its own so that its memory can be capped."""

import re
import resource
import time
from pathlib import Path

import numpy as np
import torch

from ssdcache import StoreSettings
from ssdcache.torch import EmbeddingBag

# Importing PyTorch and numba takes a third of the cap, and the dense model some more.
CAP_BYTES, DIM, CACHE_ROWS = 2**30, 64, 2**18
HEIGHT = 4 * CAP_BYTES // (4 * DIM)
BAGS, WARM_STEPS, TIMED_STEPS = 1024, 60, 30
# The dense model's hidden widths.
MODELS = {"no dense layers": (), "a 4 x 1,024 MLP": (1024,) * 4}


def zipf_bags(random, height, bags, exponent=1.05):
    """IDs and offsets of bags of 10 to 30. The hot rows are spread over the table."""
    offsets = np.concatenate([[0], np.cumsum(random.integers(10, 31, bags))])
    power = 1 - exponent
    ranks = (1 + random.random(offsets[-1]) * ((height + 1) ** power - 1)) ** (1 / power)
    ids = (ranks.astype(np.int64) - 1) * 2_654_435_761 % height
    return torch.tensor(ids), torch.tensor(offsets)


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))


def peak_bytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Pattern:
    """A table that can be sliced, and lies nowhere."""

    shape, dtype = (HEIGHT, DIM), np.dtype(np.float32)

    def __getitem__(self, rows):
        return self.rows(np.arange(*rows.indices(HEIGHT)))

    @staticmethod
    def rows(ids):
        return np.sin(ids.astype(np.float32))[:, None] * np.linspace(
            -0.01, 0.01, DIM, dtype=np.float32
        )


class _Windows(list):
    """A reporter."""

    report = list.append


def create(folder):
    cap_memory()
    with EmbeddingBag.from_pretrained(Pattern(), path=folder / "rows", cache_rows=32) as bag:
        bag.checkpoint(folder / "start")


def in_memory():
    options = {"freeze": False, "sparse": True, "mode": "sum", "include_last_offset": True}
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.from_numpy(Pattern()[:]), **options)
    return _train(bag, iter)


def capped(folder, prefetch):
    cap_memory()
    windows = _Windows()
    with EmbeddingBag(
        HEIGHT,
        DIM,
        mode="sum",
        include_last_offset=True,
        path=folder / "rows",
        cache_rows=CACHE_ROWS,
        store=StoreSettings(write_buffer_bytes=2**24),
        record=folder / f"trace-{prefetch}",
        reporters=[windows],
        report_every=1,
    ) as bag:
        bag.restore(folder / "start")
        result = _train(bag, (lambda b: bag.prefetched(b, lambda b: b[0])) if prefetch else iter)
    return result | {"steps": [w.averages for w in windows], "peak_bytes": peak_bytes()}


def _train(bag, loop):
    """Seconds for a step of each model, and the last losses."""
    torch.set_num_threads(1)  # which leaves a core for the reads, as a model on a GPU would
    torch.manual_seed(0)
    random, seconds, losses = np.random.default_rng(0), {}, []
    schedule = [(None, WARM_STEPS), *((name, TIMED_STEPS) for name in MODELS)]
    total = WARM_STEPS + len(MODELS) * TIMED_STEPS
    batches = loop([zipf_bags(random, HEIGHT, BAGS) for _ in range(total)])
    for name, steps in schedule:
        model = _mlp(MODELS.get(name, ()))
        optimizer = torch.optim.SGD([*model.parameters(), *bag.parameters()], lr=0.01)
        started = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            loss = (model(bag(*next(batches))) - 1).square().mean()
            loss.backward()
            optimizer.step()
        seconds[name] = (time.perf_counter() - started) / steps
        losses.append(loss.item())
    assert next(batches, None) is None
    return {"seconds": seconds, "losses": losses}


def _mlp(widths):
    layers = [
        layer
        for inputs, outputs in zip((DIM, *widths), widths, strict=False)
        for layer in (torch.nn.Linear(inputs, outputs), torch.nn.ReLU())
    ]
    return torch.nn.Sequential(*layers)
