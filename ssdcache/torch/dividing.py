"""Divides the table of rank 0 among all ranks, as `DistributedDataParallel` broadcasts a weight."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ssdcache.errors import StateError, StoreError
from ssdcache.rows.codec import encode_scaled
from ssdcache.store import parts
from ssdcache.store.description import Description
from ssdcache.store.parts import Part
from ssdcache.store.store import Piece
from ssdcache.torch.job import wrong_part
from ssdcache.torch.link import Link
from ssdcache.torch.ranks import Ranks
from ssdcache.torch.remote import RemoteRows
from ssdcache.torch.storage import ModuleStorage

_WRAP = "wrap its model"


class _Found(NamedTuple):
    """What a rank has."""

    problem: str | None
    shapes: object
    description: Description
    is_part: bool  # of a table that it has reopened
    is_given: bool  # all its rows were loaded or initialised, over such a part


def divide(storages: list[ModuleStorage], link: Link) -> None:
    """Every rank calls it, and all raise if one does."""
    part = Part(link.rank, link.size)
    try:
        found = link.exchange(_WRAP, [[_found(each, part) for each in storages]] * link.size)
        if problem := _problem(found):
            with suppress(StateError):
                link.exchange(_WRAP, [None] * link.size)  # so that all have heard of it
            raise StoreError(problem)
        for storage, first in zip(storages, found[0], strict=True):
            _divide(storage, link, first)
        link.exchange(_WRAP, [None] * link.size)
    except BaseException:
        link.disconnect()
        raise


def _divide(storage: ModuleStorage, link: Link, first: _Found) -> None:
    own = secrets.token_hex(8), storage.directory, storage.is_new
    revision, directory, is_new = link.exchange(_WRAP, [own] * link.size)[0]
    pieces = None if first.is_part else _scattered(storage, link, first.description)
    storage.keep_part(Part(link.rank, link.size), first.description, pieces)
    storage.ranks = Ranks(link, storage.cache, revision, directory, storage)
    storage.rows, storage.is_new = RemoteRows(storage.ranks), is_new


def _scattered(storage: ModuleStorage, link: Link, like: Description) -> Iterator[Piece]:
    shape, regions = like.shape, like.regions
    source = storage.cache.export_all(with_state=shape.state_columns > 0)
    while True:
        shares: list[Piece | None] = [None] * link.size
        if link.rank == 0 and (piece := next(source, None)):
            keys, rows = piece[0], encode_scaled(shape, regions, *piece)
            owners = parts.owners_of(regions, keys, link.size)
            shares = [(keys[owners == rank], rows[owners == rank]) for rank in range(link.size)]
        if not (share := link.exchange(_WRAP, shares)[0]):
            return
        yield share


def _found(storage: ModuleStorage, part: Part) -> _Found:
    cache, problem = storage.cache, None
    storage.copies.write_back()
    store, held = cache.engine.store, storage.held
    if storage.path and held != part and (held or storage.has_earlier_rows):
        problem = wrong_part(storage.path, held or parts.WHOLE, part)
    description = replace(
        store.description, regions=store.regions, updates=int(store.updates[0]), revision=None
    )
    shapes = [(table.height, table.dim) for table in cache.tables.values()], cache.dtype
    is_part = bool(held and storage.unreplaced)
    return _Found(problem, shapes, description, is_part, bool(held) and not is_part)


def _problem(found: list[list[_Found]]) -> str | None:
    for rank, tables in enumerate(found):
        if [each.shapes for each in tables] != [each.shapes for each in found[0]]:
            return f"the model has other tables on rank {rank} than on rank 0"
        for own, first in zip(tables, found[0], strict=True):
            if own.problem:
                return own.problem
            if not _fits(own, first):
                return (
                    f"the paths of ranks 0 and {rank} do not hold parts of one table. Give each "
                    "rank the path that it had, on the host that it had"
                )
    return None


def _fits(own: _Found, first: _Found) -> bool:
    """Parts of one table are kept, and rank 0's rows replace a part only if they were given."""
    if first.is_part:
        return own.is_part and parts.identity(own.description) == parts.identity(first.description)
    return first.is_given or not own.is_part
