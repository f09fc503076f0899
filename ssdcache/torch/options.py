"""The keywords that every module takes beside PyTorch's, and their checks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from ssdcache.batches import TableConfig
from ssdcache.checks import finite_number, one_of
from ssdcache.errors import InputError
from ssdcache.planner.prefetchers import Prefetcher
from ssdcache.rows.shape import ELEMENT_BYTES, RowShape
from ssdcache.stats.delivery import Reporter
from ssdcache.store.description import read_description
from ssdcache.store.settings import StoreSettings
from ssdcache.torch.job import own_store

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_DEFAULT_CACHE_BYTES = 2**28
_Path = str | os.PathLike[str] | None


class ModuleOptions(TypedDict, total=False):
    """docs/pytorch.md describes them."""

    directory: str | os.PathLike[str]
    cache_rows: int
    optimizer: str
    lr: float
    update_on: Literal["backward", "step"]
    grad_scaler: torch.amp.GradScaler | None
    record: str | os.PathLike[str] | None
    init_range: tuple[float, float] | None
    read_only: bool
    l2_rows: int
    policy: str | os.PathLike[str]
    prefetch: str | os.PathLike[str] | Prefetcher
    seed: int
    store: StoreSettings | None
    reporters: Sequence[Reporter]
    report_every: int
    store_metrics: bool


class Fused(NamedTuple):
    lr: float
    on_backward: bool
    scaler: torch.amp.GradScaler | None


def split_options(
    options: ModuleOptions, tables: Sequence[TableConfig], path: _Path
) -> tuple[Fused | None, dict[str, Any]]:
    """Those of a fused update, if any asks for one, and those of the storage.

    It checks what `EmbeddingCache` does not, so that a refusal creates no store.
    """
    if unknown := options.keys() - ModuleOptions.__annotations__.keys():
        known = ", ".join(["path", *ModuleOptions.__annotations__])
        raise InputError(f"unknown keyword {min(unknown)!r}; beside PyTorch's there are {known}")
    rest: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    asked = rest.keys() & {"optimizer", "lr", "update_on", "grad_scaler"}
    scaler = rest.pop("grad_scaler", None)
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise InputError(f"grad_scaler must be a torch.amp.GradScaler, not {scaler!r}")
    update_on = one_of("update_on", rest.pop("update_on", "backward"), ("backward", "step"))
    fused = Fused(checked_lr(rest.pop("lr", 0.01)), update_on == "backward", scaler)
    rest.setdefault("cache_rows", _default_cache_rows(tables, rest.get("optimizer"), path))
    rest.setdefault("store_metrics", bool(rest.get("reporters")))
    return fused if asked else None, rest


def output_like(device: torch.device | str | None, dtype: torch.dtype | str | None) -> torch.Tensor:
    """A `dtype` that is given by name is that of the rows alone."""
    return torch.empty(0, device=device, dtype=dtype if isinstance(dtype, torch.dtype) else None)


def checked_lr(lr: object) -> float:
    if (rate := finite_number("lr", lr)) < 0:
        raise InputError(f"lr must not be negative, and is {lr}")
    return rate


def row_dtype(dtype: torch.dtype | str | None, path: _Path) -> str:
    """By default, that of the store at `path`."""
    if dtype is None:
        return _stored(path, "dtype") or "fp32"
    if isinstance(dtype, torch.dtype) and dtype not in DTYPES:
        raise InputError(f"dtype={dtype} is not supported; rows are float32, float16 or bfloat16")
    name = DTYPES[dtype] if isinstance(dtype, torch.dtype) else dtype
    return one_of("dtype", name, ELEMENT_BYTES)


def _stored(path: _Path, name: str) -> Any:
    return None if path is None else getattr(read_description(own_store(Path(path))[1]), name, None)


def _default_cache_rows(tables: Sequence[TableConfig], optimizer: str | None, path: _Path) -> int:
    optimizer = optimizer or _stored(path, "optimizer") or "sgd"
    shape = RowShape(max(table.dim for table in tables), tables[0].dtype, optimizer)
    # Sets fill unevenly, so it takes twice a table's rows to hold them all.
    return min(_DEFAULT_CACHE_BYTES // shape.row_bytes, 2 * sum(table.height for table in tables))
