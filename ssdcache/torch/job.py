"""Which rank of its job this process is, and which store under a table's path is its own."""

import os
from pathlib import Path

import torch.distributed as dist

from ssdcache.errors import StoreError
from ssdcache.models import rank_and_world_size
from ssdcache.store.parts import WHOLE, Part, stores_in


def place_in_job() -> Part:
    """A model may be built before its process group, and then only its launcher can tell."""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    ranks = os.environ.get("WORLD_SIZE", "")
    if dist.is_available() and not dist.is_initialized() and rank.isdecimal() and ranks.isdecimal():
        return Part(int(rank), int(ranks))
    return Part(*rank_and_world_size())


def own_store(path: Path) -> tuple[Part | None, Path]:
    """If ranks have shared the table at `path`, this process's part of it."""
    stores = stores_in(path)
    if not stores or WHOLE in stores:
        return None, path
    if (own := place_in_job()) not in stores:
        raise StoreError(wrong_part(path, max(stores), own))
    return own, stores[own]


def wrong_part(path: Path, held: Part, own: Part) -> str:
    """Why a rank cannot use what is at `path`."""
    if held.ranks == own.ranks:
        return f"{path} has a part of a table for rank {held.rank}, and none for rank {own.rank}"
    ranks = "1 rank" if held.ranks == 1 else f"{held.ranks} ranks"
    return (
        f"{path} holds a table for {ranks}, and this job has {own.ranks}. To take its rows over, "
        f"give the module another path, or none, and call its restore({str(path)!r})"
    )
