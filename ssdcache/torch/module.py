"""What the modules share: prefetching, updating, saving and closing."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar, cast

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.batches import TableConfig
from ssdcache.errors import InputError, StateError
from ssdcache.torch import state
from ssdcache.torch.autograd import attached
from ssdcache.torch.optimizer import FusedOptimizer
from ssdcache.torch.options import ModuleOptions, check_device, checked_lr, with_defaults
from ssdcache.torch.prefetching import Prefetched
from ssdcache.torch.tables import Ids, TableCache
from ssdcache.torch.tensors import host_floats
from ssdcache.torch.weights import import_tables

_Batch = TypeVar("_Batch")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_STATE_KEY = "rows"


def eager(forward: _Function) -> _Function:
    """`torch.compile` runs it as it is, and compiles the model around it."""
    return cast(_Function, torch.compiler.disable(forward))  # type: ignore[no-untyped-call]


class CachedModule(torch.nn.Module):
    """Its one parameter is empty. Through it, `requires_grad_` and `to` work as on any module."""

    def __init__(
        self,
        tables: Sequence[TableConfig],
        ranges: Sequence[tuple[float, float]],
        path: str | os.PathLike[str],
        device: torch.device | str | None,
        dtype: torch.dtype | str | None,
        options: ModuleOptions,
    ) -> None:
        super().__init__()
        check_device(device)
        rest: dict[str, Any] = dict(with_defaults(options, tables, Path(path)))
        lr, update_on, scaler = rest.pop("lr"), rest.pop("update_on"), rest.pop("grad_scaler")
        self.cache = TableCache(path, tables, ranges, **rest)
        self.cache.close_after(self)
        out_dtype = dtype if isinstance(dtype, torch.dtype) else torch.float32
        self.anchor = torch.nn.Parameter(torch.empty(0, dtype=out_dtype, device="cpu"))
        self.fused_optimizer = FusedOptimizer(
            self.cache, self.anchor, lr, update_on == "backward", scaler
        )
        self.requires_grad_(not self.cache.read_only)
        self._checkpoints: dict[str, Path] = {}  # by revision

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
        lookahead: int = 1,
    ) -> Prefetched[_Batch]:
        """Yield the loader's batches, while the rows of `lookahead` more are being fetched.

        `ids` picks the module's input out of a batch, or a tuple if it is called several times.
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

        return Prefetched(self.cache, loader, ids_of, lookahead)

    def flush(self) -> None:
        """Make every update so far durable."""
        self.cache.flush()

    def checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Save the rows and their optimizer's state in a new folder."""
        self.cache.checkpoint(folder)
        self._checkpoints[self.cache.revision()] = Path(folder).absolute()

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Replace the rows and their optimizer's state by a checkpoint's, which stays as it is."""
        self.cache.release_steps()
        self.cache.restore(folder)
        self.fused_optimizer.zero_grad()
        self._checkpoints[self.cache.revision()] = Path(folder).absolute()

    def close(self) -> None:
        """Flush and release the store. Python's exit does it too."""
        self.cache.close()
        if self.fused_optimizer.waiting:
            self.fused_optimizer.zero_grad()
            warnings.warn("gradients were still waiting for fused_optimizer.step()", stacklevel=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> NoReturn:
        raise StateError(
            f"the rows of this {type(self).__name__} are in {self.cache.folder}, so it cannot be "
            "pickled or copied; use checkpoint() and state_dict()"
        )

    def _ids(self, inputs: Any) -> Ids:
        """The IDs that a call with this input looks up."""
        raise NotImplementedError

    def _weight_keys(self) -> dict[str, str]:
        """For each table, its key in the state dict of the module that this one replaces."""
        raise NotImplementedError

    def _look_up(
        self, ids: Ids, offsets: Array | None, weights: torch.Tensor | None, device: torch.device
    ) -> torch.Tensor:
        factors = None if weights is None else host_floats("per-sample weights", weights)
        lookup = self.cache.lookup_features(ids, offsets, factors)
        optimizer = self.fused_optimizer if self.training else None
        return attached(lookup, self.anchor, optimizer, weights).to(device, self.anchor.dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        revision = self.cache.revision()
        saved = self._checkpoints.get(revision)
        folder = saved if saved and saved.is_dir() else self.cache.folder
        if folder is not saved and not self.cache.read_only:
            warnings.warn(
                f"state_dict() holds no embedding rows, only a reference to {folder} that is good "
                "until they change. Call checkpoint(folder) first to refer to a lasting copy.",
                stacklevel=3,
            )
        destination[prefix + _STATE_KEY] = state.reference(self.cache, folder, revision)

    def _load_from_state_dict(
        self,
        entries: dict[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        own = {key.removeprefix(prefix): v for key, v in entries.items() if key.startswith(prefix)}
        weights = {name: own.pop(key) for name, key in self._weight_keys().items() if key in own}
        if weights:
            import_tables(self.cache, weights)
            missing += [
                prefix + k for name, k in self._weight_keys().items() if name not in weights
            ]
        elif _STATE_KEY not in own:
            missing.append(prefix + _STATE_KEY)
        elif checkpoint := state.checkpoint_to_restore(own.pop(_STATE_KEY), self.cache):
            self.restore(checkpoint)
        unexpected += [prefix + key for key in own]
