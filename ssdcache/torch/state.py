"""What stands for a module's rows in a `state_dict`: where they are, and their revision."""

import json
from pathlib import Path

import torch

from ssdcache.errors import InputError, StateError
from ssdcache.torch.tables import TableCache


def reference(cache: TableCache, folder: Path, revision: str) -> torch.Tensor:
    """A tensor, since code that handles state dicts expects nothing else."""
    text = json.dumps({"folder": str(folder), "revision": revision, "shapes": _shapes(cache)})
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def checkpoint_to_restore(entry: torch.Tensor, cache: TableCache) -> Path | None:
    """Where the rows that the entry refers to are; None if the cache has them already."""
    try:
        fields = json.loads(bytes(entry.to(torch.uint8).tolist()))
        folder, revision, shapes = Path(fields["folder"]), fields["revision"], fields["shapes"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError("the state dict's reference to its rows is damaged") from error
    if shapes != _shapes(cache):
        raise InputError(f"the state dict has tables of shape {shapes}, not {_shapes(cache)}")
    if revision == cache.revision():
        return None
    problem = f"the state dict refers to the rows that {folder} had when it was made"
    if cache.read_only:
        raise StateError(f"{problem}, and the read-only {cache.folder} has others")
    if not folder.is_dir():
        raise StateError(f"{problem}, and that is gone. If it was moved, restore() it first")
    if folder.resolve() == cache.folder.resolve() or cache.revision_of(folder) != revision:
        raise StateError(
            f"{problem}. They have changed since, or their trainer did not close them. "
            "To be able to go back, call checkpoint() before state_dict()"
        )
    return folder


def _shapes(cache: TableCache) -> list[list[int]]:
    return [[table.height, table.dim] for table in cache.tables.values()]
