"""One of our modules beside its PyTorch original, and batches to train both on."""

from typing import NamedTuple

import torch

import ssdcache.torch

# On tensors this small, PyTorch's threads only wait for cores that other tests are using.
torch.set_num_threads(1)
HEIGHT, DIM = 400, 20  # a vector and a remainder
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.SparseAdam,
}


class Batch(NamedTuple):
    ids: torch.Tensor
    offsets: torch.Tensor


class Windows(list):
    """A reporter."""

    report = list.append

    def column(self, metric):
        return [window.averages[metric] for window in self]


def batches(count, seed=0, bags=12):
    """Skewed, so that IDs repeat within a bag, a step and the run. Some bags are empty."""
    random = torch.Generator().manual_seed(seed)
    for _ in range(count):
        lengths = torch.randint(0, 9, (bags,), generator=random)
        ids = (torch.rand(int(lengths.sum()), generator=random) ** 3 * HEIGHT).long()
        yield Batch(ids, lengths.cumsum(0) - lengths)


def table(height=HEIGHT, dim=DIM):
    return torch.randn(height, dim, generator=torch.Generator().manual_seed(1))


def loss_of(out):
    """Its gradient differs from column to column, and depends on the rows."""
    return (out.sin() * torch.linspace(0.5, 1.5, out.shape[-1])).sum() / 8


class Twins:
    def __init__(self, path, kind="EmbeddingBag", optimizer="sgd", ours=None, **shared):
        if kind == "EmbeddingBag":
            shared = {"mode": "sum"} | shared
        self.theirs = getattr(torch.nn, kind).from_pretrained(
            table(), freeze=False, sparse=True, **shared
        )
        self.stepper = OPTIMIZERS[optimizer](self.theirs.parameters(), lr=0.05)
        options = {"cache_rows": 32, "optimizer": optimizer, "lr": 0.05} | shared | (ours or {})
        self.ours = getattr(ssdcache.torch, kind).from_pretrained(table(), path=path, **options)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self.ours:
            if not failure:
                self.check()

    def train(self, compute):
        """One step of each. `compute` takes a module, and gives its output."""
        ours, theirs = compute(self.ours), compute(self.theirs)
        assert_close(ours, theirs)
        loss_of(ours).backward()
        loss_of(theirs).backward()
        self.step_theirs()

    def train_on(self, batch):
        self.train(lambda module: module(*batch))

    def step_theirs(self):
        self.stepper.step()
        self.stepper.zero_grad()

    def check(self):
        assert_close(self.ours.export_weights(), self.theirs.weight)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
