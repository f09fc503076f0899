"""Where a module's rows live: in a store of its own, or in this rank's part of a shared table."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

from ssdcache.arrays import Array
from ssdcache.batches import TableConfig
from ssdcache.errors import InputError, StateError, StoreError
from ssdcache.rows.regions import Regions
from ssdcache.store import parts
from ssdcache.store.description import Description, read_description
from ssdcache.store.files import failing_as, remove
from ssdcache.store.folder import AlreadyOpen
from ssdcache.store.parts import Part
from ssdcache.store.scratch import Scratch
from ssdcache.store.store import Piece
from ssdcache.torch import snapshots
from ssdcache.torch.copies import Copies
from ssdcache.torch.job import own_store, place_in_job
from ssdcache.torch.optimizer_state import OptimizerStates
from ssdcache.torch.ranks import STEP, Ranks, close_to_reopen
from ssdcache.torch.remote import RemoteRows
from ssdcache.torch.table_cache import TableCache, same_tables

_WORKING_PREFIX = "ssdcache-table-"
_WRAP_FIRST = "wrap the model in DistributedDataParallel before you use it"
# Options in which rank 0's table overrules the others'.
_OF_THE_STORE = ("seed", "init_range")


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


class OpenRows:
    """Without a `path`, the store is new, and is removed when it closes.

    A new store takes `regions` and the `drawn_seed`. An existing one keeps its own, unless the
    options contradict them. With `follows`, the rows' optimizer is that of whatever is loaded.
    """

    held: Part | None  # which its store is, if ranks share the table or once did
    cache: TableCache
    rows: TableCache | RemoteRows  # what lookups go through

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
        self.path = None if path is None else Path(path).absolute()
        self.ranks: Ranks | None = None
        self._given_directory = options.pop("directory", None)
        self._directory = self._given_directory and Path(self._given_directory).absolute()
        self._checkpoints: dict[str, Path] = {}  # the user's own, by revision
        self._tables, self._options, self._regions = tables, options, regions
        self.unapplied = _Unapplied()
        if path is None and options.get("read_only"):
            raise InputError("read_only=True needs the path of a store")
        self.held, folder = own_store(self.path) if self.path else (None, None)
        if self.held and folder:
            close_to_reopen(folder)
        self._taken: AlreadyOpen | None = None
        try:
            found = self._open(folder, drawn_seed)
        except AlreadyOpen as error:
            if self.held or options.get("read_only") or place_in_job().ranks == 1:
                raise
            # Another rank has it. That is as it should be, if their models are then wrapped.
            self._taken, found = error, self._open(None, drawn_seed)
        self.is_new = found is None
        self.unreplaced = {table.name for table in tables}
        """The tables whose rows have not all been loaded or initialised since."""
        # Until format 3, a state dict could refer to the store itself.
        self._referred_to = found.revision if found and found.format < 3 else None
        self.loaded_keys: set[str] = set()  # by a collection, so that its bags pass them by
        self._half_loaded: dict[str, str] = {}  # the revision that each table is to have
        self.copies = Copies(self.cache.engine)
        self.resumed = self.cache.trained  # until it is first used

    @property
    def directory(self) -> Path:
        """Of its snapshots."""
        if self.ranks:
            return self.ranks.directory
        return _directory_of(self.cache, self._directory, self.path)

    @property
    def has_earlier_rows(self) -> bool:
        """Whether its `path` holds rows that it did not put there, and has not replaced."""
        found = bool(self._taken) or not self.is_new
        return bool(found and self.unreplaced and self.path and parts.has_rows(self.path))

    def require_whole(self, *, to_train: bool = False) -> None:
        """Unless ranks share the table, all of it must be in this store."""
        if self._taken and (to_train or self.has_earlier_rows):
            raise StoreError(f"{self._taken}. For ranks to share it, {_WRAP_FIRST}")
        if self.held and not self.ranks and (to_train or self.unreplaced):
            raise StateError(f"{self.cache.folder} is one rank's part of a table, so {_WRAP_FIRST}")

    def stepping(self) -> AbstractContextManager[object]:
        self.require_whole(to_train=True)
        return self.changing(STEP)

    def changing(
        self, topic: str, proposal: Any = None, loads: str | None = None
    ) -> AbstractContextManager[Any]:
        """Around a change of rows, and outside the engine's lock. See `Ranks.changing`."""
        if self.ranks:
            return self._together(self.ranks.changing(topic, proposal, loads))
        return nullcontext(proposal)

    def own_share(self, keys: Array, values: Array) -> Piece:
        return self.ranks.owner.own_share(keys, values) if self.ranks else (keys, values)

    def keep_part(self, part: Part, like: Description, pieces: Iterable[Piece] | None) -> None:
        """Open anew, as one rank's store. `pieces` are its rows, unless it already is that."""
        old, folder = self.cache, self.path and self.path / part.name
        if old.recording:
            old.recording.discard()
        with ExitStack() as undo:
            scratch = undo.enter_context(closing(self._working_scratch()))
            staged = scratch.path / "rows"
            if pieces is not None and folder and not self.held:
                remove(folder)  # left by a job that was killed at this point
                parts.assemble(folder, like, pieces)
            elif pieces is not None:
                parts.assemble(staged, like, pieces)
                if self.held:
                    old.release_steps()
                    old.restore(staged)
            self.unapplied.received = False
            old.engine.close(save=bool(self.held))
            if folder and old.folder == self.path:
                parts.remove_whole(old.folder, like)
            self.held, self._taken = part, None
            self._options = {
                name: value for name, value in self._options.items() if name not in _OF_THE_STORE
            }
            self._open(folder or staged, 0, part)
            if not folder:
                self._make_temporary(scratch)
                undo.pop_all()
        self.copies.engine = None

    def _open(self, folder: Path | None, seed: int, part: Part | None = None) -> Description | None:
        """Without a folder, a new and temporary store. Returns what was there."""
        options, regions = dict(self._options), self._regions
        with ExitStack() as undo:
            scratch = None if folder else undo.enter_context(closing(self._working_scratch()))
            store = scratch.path / "rows" if scratch else cast(Path, folder)
            found = read_description(store)
            if found is None:
                options.setdefault("seed", seed)
            elif options.get("init_range") is None and same_tables(found.regions, regions):
                regions = found.regions
            if found and found.is_checkpoint and not options.get("read_only"):
                self._preserve(store, found)
            cache = TableCache(store, self._tables, regions, self.follows, part=part, **options)
            self.cache = self.rows = cache
            if scratch:
                self._make_temporary(scratch)
            undo.pop_all()
        unapplied = self.unapplied
        cache.engine.on_close.insert(0, lambda _: unapplied.warn())
        self._new_scratch = partial(_scratch_for, cache, self._directory, self.path)
        self.states = OptimizerStates(cache, self._new_scratch)
        return found

    def _working_scratch(self) -> Scratch:
        if self.path:
            return scratch_in(self._directory or self.path.parent)
        return scratch_in(self._directory or snapshots.default_directory(), _WORKING_PREFIX)

    def _make_temporary(self, scratch: Scratch) -> None:
        engine = self.cache.engine
        engine.temporary = True
        engine.on_close.insert(0, partial(_remove, scratch, engine.store))

    @contextmanager
    def _together(self, change: AbstractContextManager[Any]) -> Iterator[Any]:
        with self.copies.changing(), self.copies.suspended(), change as proposal:
            yield proposal

    def _preserve(self, checkpoint: Path, found: Description) -> None:
        """State dicts may refer to a checkpoint that is about to be trained on."""
        assert found.revision
        write = partial(snapshots.copy_closed_store, checkpoint, found.revision)
        if self.held and self.path:
            name = snapshots.directory_beside(self.path), found.revision
            snapshots.snapshot_in_parts(*name, lambda folder: write(folder / checkpoint.name))
        else:
            snapshots.snapshot_in(snapshots.directory_beside(checkpoint), found.revision, write)


def _directory_of(cache: TableCache, given: Path | None, path: Path | None) -> Path:
    if not path:
        return cache.folder.parents[1]  # wherever it has been moved
    stands_in = cache.engine.temporary or cache.folder.parent == path
    return given or snapshots.directory_beside(path if stands_in else cache.folder)


def _scratch_for(cache: TableCache, given: Path | None, path: Path | None) -> Scratch:
    return scratch_in(_directory_of(cache, given, path))


def scratch_in(directory: Path, *prefix: str) -> Scratch:
    with failing_as(StoreError, f"keep rows in {directory}, so name another as directory="):
        directory.mkdir(parents=True, exist_ok=True)
        return Scratch(directory, *prefix)


def _remove(scratch: Scratch, store: Any, _: float) -> None:
    scratch.path = store.folder.parent
    scratch.close()
