"""What the modules share: prefetching, saving, loading and closing."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch

from ssdcache import exits
from ssdcache.batches import TableConfig
from ssdcache.errors import InputError, StateError
from ssdcache.rows.regions import Regions
from ssdcache.torch import patches, reference
from ssdcache.torch.following import follow_optimizers
from ssdcache.torch.fused import FusedOptimizer
from ssdcache.torch.gradient import Gradient
from ssdcache.torch.options import ModuleOptions, checked_lr, split_options
from ssdcache.torch.prefetching import Prefetched
from ssdcache.torch.storage import BY_EXPORT, TOGETHER, ModuleStorage
from ssdcache.torch.table import ModuleTable
from ssdcache.torch.table_cache import Ids, TableCache
from ssdcache.torch.transfer import import_tables
from ssdcache.torch.weight import Weight, drawn_seed
from ssdcache.torch.wrapping import UNSUPPORTED, share_under_wrappers

_Batch = TypeVar("_Batch")
_FORMAT_2_KEY = "rows"  # one reference for all of a module's tables


class CachedModule(torch.nn.Module):
    """With a fused update, its one parameter is empty, so that dense tools pass the rows by."""

    _storage: ModuleStorage
    _fused: FusedOptimizer | None

    @property
    def cache(self) -> TableCache:
        return self._storage.cache

    @property
    def is_new(self) -> bool:
        """Whether it made its store, and did not find one at its `path`."""
        return self._storage.is_new

    @property
    def directory(self) -> str:
        """Where its snapshots are."""
        return str(self._storage.directory)

    @property
    def fused_optimizer(self) -> FusedOptimizer:
        if self._fused is None:
            raise _NotFused
        return self._fused

    @property
    def lr(self) -> float:
        return float(self.fused_optimizer.param_groups[0]["lr"])

    @lr.setter
    def lr(self, lr: float) -> None:
        self.fused_optimizer.param_groups[0]["lr"] = checked_lr(lr)

    def prefetched(
        self,
        loader: Iterable[_Batch],
        ids: Callable[[_Batch], Any] = lambda batch: batch,
        lookahead: int | None = None,
    ) -> Prefetched[_Batch]:
        """Yield the loader's batches, while the rows of later ones are being fetched.

        `ids` picks the module's input out of a batch, or a tuple if it is called several times.
        `lookahead` replaces the depth of the module's prefetcher.
        """
        if not callable(ids):
            raise InputError(f"ids must be a function from a batch to its IDs, not {ids!r}")

        def ids_of(batch: _Batch) -> Ids:
            picked = ids(batch)
            inputs = picked if isinstance(picked, tuple | list) and picked else [picked]
            try:
                parts = [self._ids(each) for each in inputs]
            except InputError as error:
                raise InputError(
                    f"{error}; prefetched() takes a function that picks the module's input out of "
                    "a batch, such as `lambda batch: batch[0]`"
                ) from None
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

        return Prefetched(self._storage, loader, ids_of, lookahead)

    def flush(self) -> None:
        """Make every update so far durable."""
        if ranks := self._storage.ranks:
            self._storage.copies.write_back()
            ranks.ask("flush")
        else:
            self.cache.flush()

    def checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Save the rows and their optimizer's state in a new folder."""
        self._storage.checkpoint(folder)

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Replace the rows and their optimizer's state by a checkpoint's, which stays as it is."""
        self._storage.restore(folder)
        if self._fused:
            self._fused.zero_grad()

    def close(self) -> None:
        """Release the store, as Python's exit does. Without a `path`, only snapshots remain."""
        if not (ranks := self._storage.ranks):
            return self.cache.close()
        with closing(ranks):
            self._storage.copies.write_back()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name in ("lr", "fused_optimizer"):  # or PyTorch would hide what their properties said
            raise _NotFused
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_fsdp_managed_module":  # how both kinds of FSDP mark what they have taken
            raise InputError(UNSUPPORTED)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """This process may never have constructed a module."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _hook_into_pytorch(self._fused is not None)

    def _replicate_for_data_parallel(self) -> Self:
        raise InputError(UNSUPPORTED)

    def _open(
        self,
        tables: Sequence[TableConfig],
        regions: Regions,
        path: str | os.PathLike[str] | None,
        like: torch.Tensor,
        options: ModuleOptions,
    ) -> list[Weight]:
        """The tables' weights, with the type and device of `like`."""
        fused, rest = split_options(options, tables, path)
        self._storage = storage = ModuleStorage(
            path, tables, regions, drawn_seed(), not fused, rest
        )
        self._fused, trains = None, not storage.cache.read_only
        _hook_into_pytorch(fused is not None)
        if fused:
            self.anchor = torch.nn.Parameter(like.clone(), trains)
            self._fused = FusedOptimizer(storage, self.anchor, *fused)
        exits.close_after(storage.cache.engine, self)
        return [
            Weight.parameter(ModuleTable(storage, t.name, self._fused), like, trains)
            for t in tables
        ]

    def _ids(self, inputs: Any) -> Ids:
        """The IDs that a call with this input looks up."""
        raise NotImplementedError

    def _tables(self) -> dict[str, ModuleTable]:
        """Those that it loads, by their keys in its state dict."""
        raise NotImplementedError

    def _own_weight(self) -> Weight | None:
        """With a fused update it is a plain attribute, and no parameter."""
        weight = self._parameters.get("weight", vars(self).get("weight"))
        return weight if isinstance(weight, Weight) else None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor, Weight | Gradient):
                return fn(tensor)
            like = fn(torch.empty(1, dtype=tensor.dtype, device=tensor.device))
            if like.device.type == "cpu" and like.is_shared():  # type: ignore[no-untyped-call]
                raise InputError("rows in a store cannot be shared with other processes")
            if isinstance(tensor, Gradient):
                return Gradient.of(tensor.table, like, tensor.rows)
            return Weight.of(tensor.table, like)

        super()._apply(moved, recurse)  # type: ignore[no-untyped-call]
        if self._fused and "anchor" in self._parameters:
            self._fused.take_anchor(self.anchor)
        if isinstance(weight := vars(self).get("weight"), Weight):
            like = moved(weight)
            vars(self)["weight"] = Weight.parameter(weight.table, like, weight.requires_grad)
        return self

    def _load_from_state_dict(
        self,
        entries: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        tables = {prefix + key: table for key, table in self._tables().items()}
        loaded, is_collection = self._storage.loaded_keys, "weight" not in self._tables()
        if tables and (is_collection or prefix + "weight" not in loaded):
            missing += self._load_tables(tables, entries, prefix)
        if is_collection:
            loaded.update(tables)
        else:
            loaded.difference_update(tables)
        # PyTorch loads whatever else a subclass has.
        ours = {prefix + key for key in ("weight", _FORMAT_2_KEY)}
        with _without_tables(self._parameters):
            rest = {key: value for key, value in entries.items() if key not in ours}
            super()._load_from_state_dict(
                rest, prefix, metadata, strict, missing, unexpected, errors
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if (weight := self._own_weight()) is not None:
            table = weight.table
            fields = table.storage.reference() | {"shapes": [table.shape], "table": table.name}
            load = partial(_load_in_place, weakref.ref(table))
            destination[prefix + "weight"] = reference.as_tensor(fields, load)
        with _without_tables(self._parameters):
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_tables(
        self, tables: dict[str, ModuleTable], entries: dict[str, Any], prefix: str
    ) -> list[str]:
        """Returns the keys that are missing."""
        own = {key: entries[key] for key in tables if key in entries}
        if not own and prefix + _FORMAT_2_KEY in entries:
            found = [_checked_fields(entries[prefix + _FORMAT_2_KEY], list(tables.values()))]
        elif references := sum(map(reference.is_reference, own.values())):
            if references < len(self.cache.tables):
                raise InputError(TOGETHER)
            found = [_checked_fields(own[key], [table]) for key, table in tables.items()]
        else:
            if own:
                import_tables(self._storage, {tables[key].name: own[key] for key in own})
            return [key for key in tables if key not in own]
        if len({fields["revision"] for fields in found}) > 1:
            raise InputError(TOGETHER)
        restores = self.cache.engine.restores
        self._storage.load(found[0])
        if self._fused and self.cache.engine.restores > restores:
            self._fused.zero_grad()
        return []


def _hook_into_pytorch(fused: bool) -> None:
    patches.draw_truncated_normals()
    follow_optimizers()
    share_under_wrappers()
    if fused:
        patches.watch_loss_scaling()


def _checked_fields(entry: torch.Tensor, tables: list[ModuleTable]) -> dict[str, Any]:
    fields, shapes = reference.fields_of(entry), [list(table.shape) for table in tables]
    if fields["shapes"] != shapes:
        raise InputError(f"the state dict has tables of shape {fields['shapes']}, not {shapes}")
    if fields.get("table", tables[0].name) != tables[0].name:
        raise InputError(f"the state dict's entry is of the table {fields['table']!r}. {BY_EXPORT}")
    return fields


def _load_in_place(of: weakref.ref[ModuleTable], source: torch.Tensor) -> None:
    if (table := of()) and reference.is_reference(source):
        table.storage.load_table(table.name, _checked_fields(source, [table]))
    elif table:
        import_tables(table.storage, {table.name: source})


class _NotFused(StateError, AttributeError):
    def __init__(self) -> None:
        super().__init__(
            "these rows follow your own optimizer, so set the rate there. For a fused update "
            "instead, give the module optimizer= or lr="
        )


@contextmanager
def _without_tables(parameters: dict[str, Any]) -> Iterator[None]:
    every = dict(parameters)
    for name, parameter in every.items():
        if name == "anchor" or (name == "weight" and isinstance(parameter, Weight)):
            parameters[name] = None
    try:
        yield
    finally:
        parameters |= {name: every[name] for name in every if parameters[name] is None}
