"""The saving, loading and copying of a module's rows."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ssdcache.batches import TableConfig
from ssdcache.errors import InputError, StateError, StoreError
from ssdcache.rows.regions import Regions
from ssdcache.store import parts
from ssdcache.store.description import read_description
from ssdcache.torch import snapshots
from ssdcache.torch.opening import OpenRows, scratch_in

BY_EXPORT = "Load it into a module like its own, and move the rows with export_weights()"
TOGETHER = f"a collection's tables are restored together, all or none. {BY_EXPORT}"
# What a copy of a module keeps of its options.
_COPIED = ("cache_rows", "l2_rows", "policy", "prefetch", "store", "store_metrics")


class ModuleStorage(OpenRows):
    def begin_call(self) -> None:
        if self._half_loaded:
            self._half_loaded = {}
            raise StateError(TOGETHER)
        self.require_whole()
        self.copies.write_back()
        self.resumed = False

    def reference(self) -> dict[str, Any]:
        """To a lasting copy of the rows as they are now."""
        self.require_whole()
        with self._unchanging():
            revision = self._revision()
            folder = self._checkpoints.get(revision)
            if not (folder and snapshots.has_revision(folder, revision)):
                folder = self._snapshot(revision)
        return snapshots.describe(folder, revision, self.directory)

    def load_table(self, name: str, reference: Mapping[str, Any]) -> None:
        """It takes effect once every table has been given the same reference."""
        self._half_loaded[name] = reference["revision"]
        if self._half_loaded == dict.fromkeys(self.cache.tables, reference["revision"]):
            self.load(reference)

    def load(self, reference: Mapping[str, Any]) -> None:
        cache, revision = self.cache, reference["revision"]
        with self._unchanging():
            self._half_loaded = {}
            if self._has(revision):
                return
            if cache.read_only:
                raise StateError(
                    f"the state dict refers to other rows than the read-only {cache.folder} has"
                )
            folder = snapshots.find(reference, self.directory)
            found = read_description(min(parts.stores_in(folder).values()))
            if found and (found.dim, found.dtype) != (cache.dim, cache.dtype):
                raise InputError(
                    f"the state dict's rows are {found.dtype} of width {found.dim}, and this "
                    f"module's {cache.dtype} of width {cache.dim}. {BY_EXPORT}"
                )
            with self.changing(f"load the rows of revision {revision}", loads=revision):
                self.restore(folder, remember=False)

    def checkpoint(self, folder: str | os.PathLike[str]) -> None:
        self.require_whole()
        with self._unchanging():
            (self.ranks or self.cache).checkpoint(folder := Path(folder).absolute())
            self._checkpoints[self._revision()] = folder

    def restore(self, folder: str | os.PathLike[str], *, remember: bool = True) -> None:
        cache, folder = self.cache, Path(folder).absolute()
        with self.replacing(list(cache.tables)), self._own_rows_of(folder) as source:
            cache.release_steps()
            cache.restore(source)
            if remember:
                self._checkpoints[cache.engine.store.revision] = folder

    @contextmanager
    def replacing(
        self, names: Sequence[str], topic: str = "load the rows", proposal: Any = None
    ) -> Iterator[Any]:
        """A change of all the rows of those tables. It first keeps what others still need."""
        engine = self.cache.engine
        with self.changing(topic, proposal) as of_rank_0, engine.lock(), self.copies.changing():
            engine.store.require_writable()
            if self._referred_to and self._referred_to == self._revision_if_sound():
                self._snapshot(self._referred_to)
            self.states.set_aside(names, only_owned=True)
            yield of_rank_0
            self.resumed = False
            self.unreplaced.difference_update(names)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleStorage":
        """Through a checkpoint that does not last, so that it leaves no snapshot."""
        directory = self._directory if self.cache.read_only else self.directory
        with closing(scratch_in(directory or snapshots.default_directory())) as scratch:
            self.require_whole()
            with self._unchanging():
                self._write_checkpoint(self._revision(), scratch.path / "rows")
            twin = _empty(*self._recipe(directory))
            twin.restore(scratch.path / "rows", remember=False)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # The last is for `prune_snapshots`, which searches files for it.
        reference = self.reference()
        mark = json.dumps({"revision": reference["revision"]})
        return _unpickled, (self._recipe(self._given_directory), reference, mark)

    def _recipe(self, directory: object) -> tuple[Any, ...]:
        options = {name: value for name, value in self._options.items() if name in _COPIED}
        options |= {"directory": directory, "optimizer": self.cache.optimizer}
        regions = self.cache.engine.store.regions
        return list(self.cache.tables.values()), regions, self.follows, options

    @contextmanager
    def _unchanging(self) -> Iterator[None]:
        """No row changes meanwhile. Ranks change theirs only with this one, and need the lock."""
        with nullcontext() if self.ranks else self.cache.engine.lock():
            self.copies.write_back()
            yield

    @contextmanager
    def _own_rows_of(self, folder: Path) -> Iterator[Path]:
        """A checkpoint with this process's rows of `folder`, however many ranks wrote that."""
        part = self.ranks.owner.part if self.ranks else parts.WHOLE
        stores = parts.stores_in(folder)
        if part in stores or not stores:
            yield stores.get(part, folder)
            return
        with closing(self._new_scratch()) as scratch:
            parts.gather(folder, part, scratch.path / "rows")
            yield scratch.path / "rows"

    def _revision(self) -> str:
        return self.ranks.owner.revision if self.ranks else self.cache.revision()

    def _has(self, revision: str) -> bool:
        if self.ranks:
            return revision in (self.ranks.owner.revision, self.ranks.loaded)
        if self.held and not self.cache.read_only:  # the other ranks' parts may differ
            return False
        return revision == self._revision_if_sound()

    def _revision_if_sound(self) -> str | None:
        """A damaged store cannot be flushed, and can still be restored."""
        try:
            return self.cache.revision()
        except StoreError:
            return None

    def _snapshot(self, revision: str) -> Path:
        write = partial(self._write_checkpoint, revision)
        if self.ranks:
            return snapshots.snapshot_in_parts(self.directory, revision, write)
        try:
            return snapshots.snapshot_in(self.directory, revision, write)
        except StoreError:
            if not self.cache.read_only:
                raise
            return self.cache.folder  # on a read-only mount, where it cannot change either

    def _write_checkpoint(self, revision: str, folder: Path) -> None:
        engine = self.cache.engine
        if self.ranks:
            self.ranks.checkpoint(folder)
        elif not engine.closed:
            engine.checkpoint(folder)
        elif self.named:
            snapshots.copy_closed_store(self.cache.folder, revision, folder)
        else:
            raise StateError(
                "a table without a path loses its rows when it closes; call state_dict() before"
            )


def _empty(
    tables: list[TableConfig], regions: Regions, follows: bool, options: dict[str, Any]
) -> ModuleStorage:
    return ModuleStorage(None, tables, regions, 0, follows, options)


def _unpickled(recipe: tuple[Any, ...], reference: dict[str, Any], _: str) -> ModuleStorage:
    storage = _empty(*recipe)
    storage.load(reference)
    return storage
