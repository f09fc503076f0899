"""A table that several ranks hold: a folder with a store for each, and moving rows between such."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssdcache.arrays import Array
from ssdcache.errors import StoreError
from ssdcache.rows.codec import decode_scaled, encode_scaled
from ssdcache.rows.regions import Regions, regions_of
from ssdcache.store.copying import open_to_copy
from ssdcache.store.description import NAME, Description, read_description, remove_undescribed
from ssdcache.store.drafts import drafted
from ssdcache.store.files import LOGS, TABLES, matching
from ssdcache.store.settings import StoreSettings
from ssdcache.store.store import Piece, Store


class Part(NamedTuple):
    rank: int
    ranks: int

    @property
    def name(self) -> str:
        return f"rank-{self.rank}-of-{self.ranks}"

    def owns(self, regions: Regions, keys: Array) -> Array:
        mask: Array = owners_of(regions, keys, self.ranks) == self.rank
        return mask


WHOLE = Part(0, 1)


def owners_of(regions: Regions, keys: Array, ranks: int) -> Array:
    """By the ID within its table. Part of the format."""
    if len(regions) > 1:
        keys = keys - np.array([each.first_key for each in regions])[regions_of(regions, keys)]
    owners: Array = keys - keys // ranks * ranks  # faster than numpy's remainder
    return owners


def stores_in(folder: Path) -> dict[Part, Path]:
    """The folder itself, if it is a store."""
    if (folder / NAME).is_file():
        return {WHOLE: folder}
    names = (re.fullmatch(r"rank-(\d+)-of-(\d+)", each.name) for each in matching(folder, "rank-*"))
    return {Part(int(name[1]), int(name[2])): folder / name[0] for name in names if name}


def has_rows(store: Path) -> bool:
    """Whether or not it is open."""
    with suppress(FileNotFoundError):
        files = matching(store, f"shard-*/{TABLES}", f"shard-*/{LOGS}")
        return any(file.stat().st_size for file in files)
    return True


def remove_whole(folder: Path, description: Description) -> None:
    """The closed store that the parts in its folder were made of."""
    (folder / NAME).unlink()
    remove_undescribed(folder, replace(description, shards=0))


def identity(description: Description) -> object:
    """What a table's parts have in common, even if their ranks were killed at different steps."""
    laws = [each._replace(initial_scale=1, scale=1, steps=0) for each in description.regions]
    return description.dim, description.dtype, description.seed, laws


def gather(source: Path, part: Part, folder: Path) -> None:
    """Make `folder` a store with one part's rows of `source`, however that is divided."""
    stores = stores_in(source)
    ranks = max(stores, default=WHOLE).ranks
    wanted = [Part(rank, ranks) for rank in range(ranks)]
    if missing := [each.name for each in wanted if stores and each not in stores]:
        raise StoreError(
            f"{source} lacks {missing[0]}. Reading it with another number of ranks needs every "
            "rank's part, so keep it on a shared file system, or copy the parts together"
        )
    paths = [stores.get(each, source) for each in wanted]
    found = list(filter(None, (read_description(path, required=True) for path in paths)))
    if len(stores) > ranks or any(identity(each) != identity(found[0]) for each in found):
        raise StoreError(f"{source} holds parts of different tables")
    like = max(found, key=lambda each: each.updates)

    def pieces() -> Iterator[Piece]:
        for held, path in zip(wanted, paths, strict=True):
            with closing(open_to_copy(path)) as store:
                for keys, rows in store.scan():
                    own = held.owns(like.regions, keys) & part.owns(like.regions, keys)
                    yield keys[own], _stored_like(like, store, keys[own], rows[own])

    is_one_step = len({each.revision for each in found}) == 1
    assemble(folder, replace(like, revision=like.revision if is_one_step else None), pieces())


def assemble(folder: Path, like: Description, pieces: Iterable[Piece]) -> None:
    """A new store, which appears whole or not at all."""
    settings = StoreSettings(shards=like.shards, read_threads=1)
    with (
        drafted(folder, folder.parent, read_only=True) as draft,
        closing(
            Store(draft, like.shape, like.seed, settings, False, regions=like.regions)
        ) as store,
    ):
        for piece in pieces:
            store.load([piece])
        store.updates[0], store.revision = like.updates, like.revision or store.revision
        store.sync()


def _stored_like(like: Description, store: Store, keys: Array, rows: Array) -> Array:
    """A rank that was killed may lag behind in its table's scale, or its kind of optimizer."""
    if (store.shape, store.regions) == (like.shape, like.regions):
        return rows
    with_state = store.shape == like.shape and like.shape.state_columns > 0
    values = decode_scaled(store.shape, store.regions, keys, rows, with_state)
    return encode_scaled(like.shape, like.regions, keys, values)
