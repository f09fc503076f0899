"""Where a module's rows live: its cache and its folders, and their saving, loading and copying."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ssdcache.batches import TableConfig
from ssdcache.errors import InputError, StateError, StoreError
from ssdcache.rows.regions import Regions
from ssdcache.store.description import Description, read_description
from ssdcache.store.files import failing_as
from ssdcache.store.scratch import Scratch
from ssdcache.torch import snapshots
from ssdcache.torch.copies import Copies
from ssdcache.torch.optimizer_state import OptimizerStates
from ssdcache.torch.table_cache import TableCache

_WORKING_PREFIX = "ssdcache-table-"
BY_EXPORT = "Load it into a module like its own, and move the rows with export_weights()"
TOGETHER = f"a collection's tables are restored together, all or none. {BY_EXPORT}"
# What a copy of a module keeps of its options.
_COPIED = ("cache_rows", "l2_rows", "policy", "prefetch", "store", "store_metrics")


class _Unapplied:
    """Gradients that a program may have counted on, of which it hears when the store closes."""

    waiting = False  # for a fused update
    received = stepped = False  # by a named store that follows an optimizer

    def warn(self) -> None:
        if self.waiting:
            warnings.warn("gradients were still waiting for fused_optimizer.step()", stacklevel=2)
        if self.received and not self.stepped:
            warnings.warn(
                "a table got gradients, but no optimizer that holds its weight stepped, so its "
                "rows are as they were. For a fused update, give the module optimizer= or lr=",
                stacklevel=2,
            )


class ModuleStorage:
    """Without a `path`, the store is new, and is removed when it closes.

    A new store takes `regions` and the `drawn_seed`. An existing one keeps its own, unless the
    options contradict them. With `follows`, the rows' optimizer is that of whatever is loaded.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        tables: Sequence[TableConfig],
        regions: Regions,
        drawn_seed: int,
        follows: bool,
        options: Mapping[str, Any],
    ) -> None:
        options = dict(options)
        self.follows, self.named = follows, path is not None
        self._given_directory = options.pop("directory", None)
        self._directory = self._given_directory and Path(self._given_directory).absolute()
        self._copied_options = {name: options[name] for name in _COPIED if name in options}
        self._checkpoints: dict[str, Path] = {}  # the user's own, by revision
        with ExitStack() as undo:
            if path is None:
                if options.get("read_only"):
                    raise InputError("read_only=True needs the path of a store")
                scratch = _scratch(
                    self._directory or snapshots.default_directory(), _WORKING_PREFIX
                )
                undo.callback(scratch.close)
            folder = scratch.path / "rows" if path is None else Path(path).absolute()
            found = read_description(folder)
            if found is None:
                options.setdefault("seed", drawn_seed)
            elif options.get("init_range") is None and _places(found.regions) == _places(regions):
                regions = found.regions
            if found and found.is_checkpoint and not options.get("read_only"):
                self._preserve(folder, found)
            restorable = partial(_restorable, follows, _places(regions))
            self.cache = cache = TableCache(folder, tables, regions, restorable, **options)
            if path is None:
                cache.engine.temporary = True
                cache.engine.on_close.insert(0, partial(_remove, scratch, cache.engine.store))
            undo.pop_all()
        self.is_new = found is None
        self.resumed = cache.trained  # until it is first used
        # Until format 3, a state dict could refer to the store itself.
        self._referred_to = found.revision if found and found.format < 3 else None
        self.unapplied = unapplied = _Unapplied()
        cache.engine.on_close.insert(0, lambda _: unapplied.warn())
        self.loaded_keys: set[str] = set()  # by a collection, so that its bags pass them by
        self._half_loaded: dict[str, str] = {}  # the revision that each table is to have
        self.copies = Copies(cache.engine)
        self.states = OptimizerStates(cache, partial(_scratch_for, cache, self._directory))

    @property
    def directory(self) -> Path:
        """Of its snapshots."""
        return _directory_of(self.cache, self._directory)

    def begin_call(self) -> None:
        if self._half_loaded:
            self._half_loaded = {}
            raise StateError(TOGETHER)
        self.copies.settle()
        self.resumed = False

    def reference(self) -> dict[str, Any]:
        """To a lasting copy of the rows as they are now."""
        with self.cache.engine.lock():
            self.copies.settle()
            revision = self.cache.revision()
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
        cache = self.cache
        with cache.engine.lock():
            self._half_loaded = {}
            self.copies.settle()
            if reference["revision"] == self._revision_if_sound():
                return
            if cache.read_only:
                raise StateError(
                    f"the state dict refers to other rows than the read-only {cache.folder} has"
                )
            folder = snapshots.find(reference, self.directory)
            found = read_description(folder)
            if found and (found.dim, found.dtype) != (cache.dim, cache.dtype):
                raise InputError(
                    f"the state dict's rows are {found.dtype} of width {found.dim}, and this "
                    f"module's {cache.dtype} of width {cache.dim}. {BY_EXPORT}"
                )
            self.restore(folder, remember=False)

    def checkpoint(self, folder: str | os.PathLike[str]) -> None:
        with self.cache.engine.lock():
            self.copies.settle()
            self.cache.checkpoint(folder)
            self._checkpoints[self.cache.engine.store.revision] = Path(folder).absolute()

    def restore(self, folder: str | os.PathLike[str], *, remember: bool = True) -> None:
        cache = self.cache
        with cache.engine.lock(), self.copies.changing():
            self.before_replacing(list(cache.tables))
            cache.release_steps()
            cache.restore(folder)
            self.resumed = False
            if remember:
                self._checkpoints[cache.engine.store.revision] = Path(folder).absolute()

    def before_replacing(self, names: Sequence[str]) -> None:
        """Keeps what others still need of those tables."""
        self.cache.engine.store.require_writable()
        if self._referred_to and self._referred_to == self._revision_if_sound():
            self._snapshot(self._referred_to)
        self.states.set_aside(names, only_owned=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleStorage":
        """Through a checkpoint that does not last, so that it leaves no snapshot."""
        directory = self._directory if self.cache.read_only else self.directory
        with closing(_scratch(directory or snapshots.default_directory())) as scratch:
            with self.cache.engine.lock():
                self.copies.settle()
                self._write_checkpoint(self.cache.revision(), scratch.path / "rows")
            twin = _empty(*self._recipe(directory))
            twin.restore(scratch.path / "rows", remember=False)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        # The last is for `prune_snapshots`, which searches files for it.
        reference = self.reference()
        mark = json.dumps({"revision": reference["revision"]})
        return _unpickled, (self._recipe(self._given_directory), reference, mark)

    def _recipe(self, directory: object) -> tuple[Any, ...]:
        options = self._copied_options | {"directory": directory, "optimizer": self.cache.optimizer}
        regions = self.cache.engine.store.regions
        return list(self.cache.tables.values()), regions, self.follows, options

    def _revision_if_sound(self) -> str | None:
        """A damaged store cannot be flushed, and can still be restored."""
        try:
            return self.cache.revision()
        except StoreError:
            return None

    def _snapshot(self, revision: str) -> Path:
        write = partial(self._write_checkpoint, revision)
        try:
            return snapshots.snapshot_in(self.directory, revision, write)
        except StoreError:
            if not self.cache.read_only:
                raise
            return self.cache.folder  # on a read-only mount, where it cannot change either

    def _write_checkpoint(self, revision: str, folder: Path) -> None:
        engine = self.cache.engine
        if not engine.closed:
            engine.checkpoint(folder)
        elif self.named:
            snapshots.copy_closed_store(self.cache.folder, revision, folder)
        else:
            raise StateError(
                "a table without a path loses its rows when it closes; call state_dict() before"
            )

    def _preserve(self, checkpoint: Path, found: Description) -> None:
        """State dicts may refer to a checkpoint that is about to be trained on."""
        assert found.revision
        write = partial(snapshots.copy_closed_store, checkpoint, found.revision)
        snapshots.snapshot_in(snapshots.directory_beside(checkpoint), found.revision, write)


def _places(regions: Regions) -> list[tuple[int, str, int]]:
    return [region.place for region in regions]


def _restorable(
    follows: bool, places: list[tuple[int, str, int]], found: Description, own: Description
) -> Description:
    """Each module is seeded and initialised anew, so a checkpoint brings its own initial rows."""
    return replace(
        own,
        seed=found.seed,
        regions=found.regions if _places(found.regions) == places else own.regions,
        optimizer=found.optimizer if follows else own.optimizer,
    )


def _directory_of(cache: TableCache, given: Path | None) -> Path:
    if cache.engine.temporary:
        return cache.folder.parents[1]  # wherever it has been moved
    return given or snapshots.directory_beside(cache.folder)


def _scratch_for(cache: TableCache, given: Path | None) -> Scratch:
    return _scratch(_directory_of(cache, given))


def _scratch(directory: Path, *prefix: str) -> Scratch:
    with failing_as(StoreError, f"keep rows in {directory}, so name another as directory="):
        directory.mkdir(parents=True, exist_ok=True)
        return Scratch(directory, *prefix)


def _remove(scratch: Scratch, store: Any, _: float) -> None:
    scratch.path = store.folder.parent
    scratch.close()


def _empty(
    tables: list[TableConfig], regions: Regions, follows: bool, options: dict[str, Any]
) -> ModuleStorage:
    return ModuleStorage(None, tables, regions, 0, follows, options)


def _unpickled(recipe: tuple[Any, ...], reference: dict[str, Any], _: str) -> ModuleStorage:
    storage = _empty(*recipe)
    storage.load(reference)
    return storage
