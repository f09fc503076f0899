"""The modules run the simulator's schemes, and by default read ahead only where that is safe."""

from itertools import islice

import psutil
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, TensorDataset

import sim
from ssdcache.torch import Embedding
from tests.support.twins import Twins, Windows, batches

IDS = (torch.rand(120, 12, generator=torch.Generator().manual_seed(0)) ** 3 * 400).long()


class Noisy(Dataset):
    """It draws from the random numbers that a model's dropout would."""

    def __len__(self):
        return len(IDS)

    def __getitem__(self, at):
        return ((IDS[at] + torch.randint(2, ())) % 400,)


def simulated_reads(recording, policy, prefetch):
    [run] = sim.simulate(recording, cache=64, policy=policy, prefetch=prefetch, warmup=0).runs
    return run.steps["rows_read"].tolist()


@pytest.mark.parametrize(
    ("policy", "prefetch"), [("lrfu", "window:20"), (None, "bagpipe:4"), (None, "history:9")]
)
def test_a_scheme_trains_alike_and_counts_as_its_recording(tmp_path, policy, prefetch):
    windows = Windows()
    ours = {"policy": policy, "prefetch": prefetch, "cache_rows": 64, "record": tmp_path / "trace"}
    with Twins(tmp_path / "rows", ours=ours | {"reporters": [windows], "report_every": 1}) as twins:
        for batch in twins.ours.prefetched(batches(40), lambda batch: batch.ids):
            twins.train_on(batch)
    assert windows.column("rows_read") == simulated_reads(tmp_path / "trace", policy, prefetch)


@pytest.mark.parametrize(
    ("loader", "prefetch"),
    [
        (lambda: [(ids,) for ids in IDS], "window:16"),
        (lambda: DataLoader(TensorDataset(IDS), 2, shuffle=True), "lookahead:1"),
        (lambda: DataLoader(Noisy(), 2, num_workers=1), "window:16"),
        (lambda: DataLoader(Noisy(), 2), "lookahead:1"),
        (
            lambda: DataLoader(TensorDataset(IDS), 2, sampler=range(120), num_workers=1),
            "lookahead:1",
        ),
        (lambda: iter(DataLoader(TensorDataset(IDS), 2)), "lookahead:1"),
    ],
)
def test_the_default_views_only_a_loader_that_cannot_tell(tmp_path, loader, prefetch):
    windows, options = Windows(), {"path": tmp_path / "rows", "record": tmp_path / "trace"}
    with Embedding(400, 4, cache_rows=64, reporters=[windows], report_every=1, **options) as table:
        for (ids,) in table.prefetched(loader(), lambda batch: batch[0]):
            table(ids)
    assert windows.column("rows_read") == simulated_reads(tmp_path / "trace", "lrfu", prefetch)


class Jumping:
    def __iter__(self):
        return (int(torch.randint(120, ())) for _ in range(120))


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(Noisy(), 6, num_workers=1, persistent_workers=True),
        lambda: DataLoader(
            TensorDataset(IDS), 8, True, num_workers=1, generator=torch.Generator().manual_seed(1)
        ),
        lambda: DataLoader(
            TensorDataset(IDS), None, sampler=BatchSampler(Jumping(), 2, False), num_workers=1
        ),
    ],
)
def test_the_default_leaves_later_epochs_and_random_numbers_as_they_were(tmp_path, loader):
    def epochs(table, lookahead):
        torch.manual_seed(0)
        own = table.prefetched(loader(), lambda batch: batch[0], lookahead)
        return [(ids.tolist(), torch.rand(())) for _ in range(2) for (ids,) in islice(own, 3)]

    with Embedding(400, 4, path=tmp_path / "rows") as table:
        assert epochs(table, None) == epochs(table, 1)


def test_a_list_that_grows_loses_no_batch(tmp_path):
    queue, picked, done = list(IDS[:3]), [], []
    with Embedding(400, 4, cache_rows=64, path=tmp_path / "rows") as table:
        for ids in table.prefetched(queue, lambda ids: picked.append(ids) or ids):
            table(ids)
            done.append(ids)
            queue += IDS[len(queue) : 30][:1]
    assert torch.equal(torch.stack(done), IDS[:30])
    assert torch.equal(torch.stack(picked), IDS[:30])


def test_batches_in_view_hold_no_descriptors(tmp_path):
    """Each tensor from a worker has one, so 16 batches of 60 features would use up 1,024."""
    loader, held = DataLoader(TensorDataset(*IDS.T), 4, num_workers=1), []
    with Embedding(400, 4, cache_rows=64, path=tmp_path / "rows") as table:
        table(IDS[0])
        before = psutil.Process().num_fds()
        for at, batch in enumerate(table.prefetched(loader, lambda batch: batch[0])):
            assert torch.equal(torch.stack(batch, 1), IDS[4 * at : 4 * at + 4])
            held.append(psutil.Process().num_fds() - before)
    assert max(held) < 4 * IDS.shape[1]
