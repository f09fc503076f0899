"""What the modules share: their keywords, prefetching, updating, saving and closing."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, TypedDict, TypeVar, cast

import numpy as np
import torch

from ssdcache.arrays import Array
from ssdcache.batches import Table
from ssdcache.checks import finite_number, one_of
from ssdcache.errors import InputError, StateError
from ssdcache.rows.shape import ELEMENT_BYTES, RowShape
from ssdcache.stats.delivery import Reporter
from ssdcache.store.settings import StoreSettings
from ssdcache.torch import state
from ssdcache.torch.autograd import attached
from ssdcache.torch.optimizer import FusedOptimizer
from ssdcache.torch.tables import Ids, TableCache
from ssdcache.torch.tensors import host_floats

_Batch = TypeVar("_Batch")
_Function = TypeVar("_Function", bound=Callable[..., Any])
DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_DEFAULT_CACHE_BYTES = 2**28
_STATE_KEY = "rows"


def eager(forward: _Function) -> _Function:
    """`torch.compile` runs it as it is, and compiles the model around it."""
    return cast(_Function, torch.compiler.disable(forward))  # type: ignore[no-untyped-call]


class Options(TypedDict, total=False):
    """Every module's keywords. docs/pytorch.md describes them."""

    cache_rows: int
    optimizer: str
    lr: float
    update_on: Literal["backward", "step"]
    grad_scaler: torch.amp.GradScaler | None
    record: str | os.PathLike[str] | None
    init_range: tuple[float, float] | None
    read_only: bool
    l2_rows: int
    policy: str
    seed: int
    store: StoreSettings | None
    reporters: Sequence[Reporter]
    report_every: int
    store_metrics: bool


class CachedModule(torch.nn.Module):
    """Its one parameter is empty. Through it, `requires_grad_` and `to` work as on any module."""

    def __init__(
        self,
        tables: Sequence[Table],
        ranges: Sequence[tuple[float, float]],
        path: str | os.PathLike[str],
        device: torch.device | str | None,
        dtype: torch.dtype | str | None,
        options: Options,
    ) -> None:
        super().__init__()
        if unknown := options.keys() - Options.__annotations__.keys():
            known = ", ".join(Options.__annotations__)
            raise InputError(
                f"unknown keyword {min(unknown)!r}; beside PyTorch's there are {known}"
            )
        if device is not None and torch.device(device).type != "cpu":
            raise InputError(
                f"device={device!r} is not supported: rows stay in host memory, "
                "and the output lands on the input's device"
            )
        rest: dict[str, Any] = dict(options)
        lr, scaler = _checked_lr(rest.pop("lr", 0.01)), rest.pop("grad_scaler", None)
        update_on = one_of("update_on", rest.pop("update_on", "backward"), ("backward", "step"))
        if not isinstance(scaler, torch.amp.GradScaler | None):
            raise InputError(f"grad_scaler must be a torch.amp.GradScaler, not {scaler!r}")
        rest.setdefault("cache_rows", _default_cache_rows(tables, rest.get("optimizer", "sgd")))
        rest.setdefault("store_metrics", bool(rest.get("reporters")))
        self.cache = TableCache(path, tables, ranges, rest.pop("record", None), **rest)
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
        self.fused_optimizer.param_groups[0]["lr"] = _checked_lr(lr)

    def prefetched(
        self,
        loader: Iterable[_Batch],
        ids: Callable[[_Batch], Any] = lambda batch: batch,
        lookahead: int = 1,
    ) -> Iterator[_Batch]:
        """Yield the loader's batches, while the rows of `lookahead` more are being fetched.

        `ids` picks the module's input out of a batch, or a tuple if it is called several times.
        """

        def ids_of(batch: _Batch) -> Ids:
            inputs = ids(batch)
            if not (isinstance(inputs, tuple | list) and inputs):
                return self._ids(inputs)
            parts = [self._ids(each) for each in inputs]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

        return self.cache.prefetched(loader, ids_of, lookahead)

    def flush(self) -> None:
        """Make every update so far durable."""
        self.cache.flush()

    def checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Save the rows and their optimizer's state in a new folder."""
        self.cache.checkpoint(folder)
        self._checkpoints[self.cache.revision()] = Path(folder).absolute()

    def restore(self, folder: str | os.PathLike[str]) -> None:
        """Replace the rows and their optimizer's state by a checkpoint's, which stays as it is."""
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
        destination[prefix + _STATE_KEY] = state.reference(folder, revision)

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
            self.cache.import_tables(weights)
            missing += [
                prefix + k for name, k in self._weight_keys().items() if name not in weights
            ]
        elif _STATE_KEY not in own:
            missing.append(prefix + _STATE_KEY)
        elif checkpoint := state.checkpoint_to_restore(own.pop(_STATE_KEY), self.cache):
            self.restore(checkpoint)
        unexpected += [prefix + key for key in own]


def row_dtype(dtype: torch.dtype | str | None) -> str:
    if isinstance(dtype, torch.dtype) and dtype not in DTYPES:
        raise InputError(f"dtype={dtype} is not supported; rows are float32, float16 or bfloat16")
    name = DTYPES[dtype] if isinstance(dtype, torch.dtype) else dtype or "fp32"
    return one_of("dtype", name, ELEMENT_BYTES)


def _checked_lr(lr: object) -> float:
    if (rate := finite_number("lr", lr)) < 0:
        raise InputError(f"lr must not be negative, and is {lr}")
    return rate


def _default_cache_rows(tables: Sequence[Table], optimizer: str) -> int:
    shape = RowShape(max(table.dim for table in tables), tables[0].dtype, optimizer)
    # Sets fill unevenly, so it takes twice a table's rows to hold them all.
    return min(_DEFAULT_CACHE_BYTES // shape.row_bytes, 2 * sum(table.height for table in tables))
