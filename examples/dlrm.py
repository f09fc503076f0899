"""Train a small DLRM whose tables live on the drive: `python examples/dlrm.py`.

Run it again with more --steps, and it resumes from its last checkpoint. Under `torchrun`, the
ranks train one model, each on batches of its own.
"""

import argparse
import os
import sys
import zlib
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import pandas as pd
import torch
from torch import distributed, nn

import ssdcache
from ssdcache.torch import Embedding, prune_snapshots

DIM, ROWS = 16, 10**9  # for each table; only rows that are trained take space
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # dense features, IDs and labels


class Dlrm(nn.Module):
    def __init__(self, embedding: Embedding, dense: int, tables: int) -> None:
        super().__init__()
        self.embedding = embedding
        nn.init.uniform_(embedding.weight, -0.01, 0.01)
        self.bottom = nn.Sequential(nn.Linear(dense, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.top = nn.Sequential(
            nn.Linear(DIM + (tables + 1) ** 2, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom[:, None], self.embedding(ids)], dim=1)
        logits: torch.Tensor = self.top(torch.cat([bottom, (vectors @ vectors.mT).flatten(1)], 1))
        return logits[:, 0]


class Printer:
    def report(self, window: ssdcache.Window) -> None:
        mean, name = window.averages, "cache" if RANKS == 1 else f"rank {window.rank}'s cache"
        sys.stdout.write(
            f"  {name}: hit rate {window.hit_rate:.1%}; a step reads {mean['rows_read']:,.0f} "
            f"rows, writes {mean['rows_written']:,.0f} and waits {mean['stall_ms']:.1f} ms\n"
        )


def generated(size: int, first_step: int) -> Iterator[Batch]:
    """Skewed IDs, each of which has a hidden leaning towards a click."""
    for step in count(first_step * RANKS + RANK, RANKS):
        random = torch.Generator().manual_seed(step)
        dense = torch.randn(size, 4, generator=random)
        ids = (torch.rand(size, 6, generator=random) ** -3).clamp(max=ROWS / 2).long()
        odds = dense[:, 0] + 1.5 * ids.double().sin().sum(1).float()
        yield dense, ids, torch.bernoulli(odds.sigmoid(), generator=random)


def from_file(path: Path, size: int, first_step: int) -> Iterator[Batch]:
    """Round and round the file. Columns named I1, I2, ... are numbers, and all others IDs."""
    with path.open() as file:
        raw = (first_line := file.readline()).count("\t") == 39 and first_line[0] in "01"
    names = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    separator = "\t" if "\t" in first_line else ","
    options = {"sep": separator, "names": names if raw else None, "dtype": str, "chunksize": size}
    frames = (frame for _ in count() for frame in pd.read_csv(path, **options))
    for frame in islice(frames, first_step * RANKS + RANK, None, RANKS):
        frame = frame.rename(columns=str.lower)
        numbers = frame.filter(regex=r"^i\d+$")
        words = frame.drop(columns=["label", "id", *numbers], errors="ignore").fillna("")
        if "label" not in frame or words.empty or not frame["label"].isin(["0", "1"]).all():
            raise ValueError(f"{path} needs a column `label` of 0s and 1s, and a column of IDs")
        dense = torch.tensor(numbers.astype("float32").fillna(0).assign(constant=1).to_numpy("f"))
        ids = torch.tensor(words.map(lambda word: zlib.crc32(word.encode()) % ROWS).to_numpy())
        yield dense.clamp(min=0).log1p(), ids, torch.tensor(frame["label"].to_numpy("f"))


def train(options: argparse.Namespace) -> None:
    def batches(first_step: int) -> Iterator[Batch]:
        source = (
            from_file(options.data, options.batch_size, first_step)
            if options.data
            else generated(options.batch_size, first_step)
        )
        # The tables lie end to end in one module.
        return ((d, ids + ROWS * torch.arange(ids.shape[1]), y) for d, ids, y in source)

    dense, ids, _ = next(batches(0))
    torch.manual_seed(0)
    with Embedding(
        ROWS * ids.shape[1],
        DIM,
        directory=options.folder,
        cache_rows=options.cache_rows,
        reporters=[Printer()],
        report_every=options.every,
    ) as embedding:
        model = Dlrm(embedding, dense.shape[1], ids.shape[1])
        wrapped = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
        latest, done, losses = options.folder / "model.pt", 0, []
        if latest.exists():
            saved = torch.load(latest)
            model.load_state_dict(saved["model"])  # this restores the rows too
            optimizer.load_state_dict(saved["optimizer"])
            done = saved["step"]
            if RANK == 0:
                print(f"resumed from step {done}")
        loader = islice(batches(done), max(options.steps - done, 0))
        for step, batch in enumerate(embedding.prefetched(loader, lambda b: b[1]), done + 1):
            loss = nn.functional.binary_cross_entropy_with_logits(wrapped(*batch[:2]), batch[2])
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            if RANK == 0:
                losses.append(loss.item())
            if losses and (step % options.every == 0 or step == options.steps):
                sys.stdout.write(f"step {step}: loss {sum(losses) / len(losses):.6f}\n")
                losses.clear()
                save(model, optimizer, step, latest)


def save(model: Dlrm, optimizer: torch.optim.Optimizer, step: int, latest: Path) -> None:
    """A kill at any point leaves `latest` and the rows that it refers to."""
    draft = latest.with_suffix(".part")
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft
    )
    draft.replace(latest)
    prune_snapshots(latest.parent, keep=[latest])


def main(arguments: list[str] | None = None) -> None:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="raw Criteo, or a CSV file with a `label` column")
    parser.add_argument("--folder", type=Path, default="dlrm-run", help="for rows and checkpoints")
    parser.add_argument("--steps", type=positive, default=300, help="the step to train up to")
    parser.add_argument("--every", type=positive, default=50, help="steps between checkpoints")
    parser.add_argument("--batch-size", type=positive, default=512)
    parser.add_argument("--cache-rows", type=positive, default=8192)
    options = parser.parse_args(arguments)
    if RANKS > 1:
        distributed.init_process_group("gloo")
    try:
        train(options)
    except (OSError, ValueError, ssdcache.Error) as error:
        parser.exit(2, f"error: {error}\n")
    if RANKS > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
