"""Copies of a whole store: out of it as a checkpoint, and into it as its next generation."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from ssdcache.arrays import Array
from ssdcache.errors import InputError, StoreError
from ssdcache.rows.regions import Regions
from ssdcache.store.description import (
    FORMAT,
    Description,
    begin_creation,
    read_description,
    write_description,
)
from ssdcache.store.drafts import drafted
from ssdcache.store.files import failing_as
from ssdcache.store.generation import Generation
from ssdcache.store.settings import StoreSettings
from ssdcache.store.store import Piece, Store, new_revision

# From what a store is, to what it must be.
Wanted = Callable[[Description], Description]


def checkpoint(store: Store, folder: Path) -> None:
    if not store.generation.compacting:
        store.verify()  # or the damage would be found only by the restore that needs it
    first = replace(store.description, generation=0, revision=store.revision)
    with drafted(folder, store.root, read_only=store.read_only) as draft:
        store.generation.copy_to(first.shard_folders(draft))
        flushed = Generation(draft, first, store.settings).measure(None)
        write_description(draft, replace(first, format=FORMAT, flushed=flushed, is_checkpoint=True))


def rescue(store: Store, folder: Path, newer: Iterable[Piece]) -> None:
    """A checkpoint of a store that was `removed`, row by row, and with `newer` rows over it."""
    with (
        closing(store.scan()) as scan,
        drafted(folder, store.root) as draft,
        closing(
            Store(draft, store.shape, store.seed, store.settings, False, regions=store.regions)
        ) as copy,
    ):
        for piece in chain(scan, newer):
            copy.write(*piece)
        copy.updates[0] = store.updates[0]
        copy.sync()


def restore(store: Store, folder: Path, wanted: Wanted, check: Callable[[], None]) -> None:
    """Take the rows of the store in `folder`, or raise and keep the old ones.

    The old generation is never read, so it may be damaged. `check` may raise to call it off.
    """
    if store.home.is_at(folder):
        raise InputError(f"{folder} is this cache's own store, not a checkpoint of it")
    with closing(open_to_copy(folder, wanted)) as source:

        def fill(new: Description) -> Generation:
            source.generation.copy_to(new.shard_folders(store.root), check)
            generation = store.new_generation(new)
            generation.open(new, StoreError, cut_logs=True)
            return generation

        source.verify(check)
        with failing_as(StoreError, f"restore {folder} to {store.folder}"):
            if not store.home.present:
                store.folder.mkdir(parents=True, exist_ok=True)
                store.home.replace(_require_empty)
                begin_creation(store.root)
            store.replace_generation(source.description, fill, check)
        store.revision, store.updates[0] = source.revision, source.updates[0]


def rewrite(
    store: Store,
    optimizer: str,
    regions: Regions,
    change: Callable[[Array, Array], Piece],
    check: Callable[[], None],
) -> None:
    """Replace each piece of stored rows by what `change` makes of it, all or none."""
    changed = replace(store.description, optimizer=optimizer, regions=tuple(regions))

    def fill(new: Description) -> Generation:
        generation = store.new_generation(new)
        with ExitStack() as undo:
            generation.create()
            undo.callback(generation.close)
            for piece in chain(first, scan):
                check()
                keys, rows = change(*piece)
                for shard, positions in generation.split(keys):
                    shard.stage(keys[positions], rows[positions])
                    shard.ingest(StoreError, move=True)
            undo.pop_all()
        return generation

    with closing(store.scan()) as scan:
        first = list(islice(scan, 1))
        with failing_as(StoreError, f"rewrite {store.folder}"):
            if first or optimizer != store.shape.optimizer:
                store.replace_generation(replace(changed, flushed=None), fill, check)
            else:
                store.switch(changed, StoreError)
        store.revision = new_revision()


def open_to_copy(folder: Path, wanted: Wanted = lambda found: found) -> Store:
    """Through the page cache, which spares a copy from reading the drive a second time."""
    found = read_description(folder, required=True)
    assert found
    asked, settings = wanted(found), StoreSettings(read_threads=1, direct_io=False)
    return Store(
        folder, asked.shape, asked.seed, settings, False, regions=asked.regions, read_only=True
    )


def _require_empty(folder: Path) -> None:
    if any(folder.iterdir()):
        raise StoreError(f"{folder} was replaced while it was open, and is not empty")
