"""The keywords that every module takes beside PyTorch's, and their checks."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict

import torch

from ssdcache.batches import TableConfig
from ssdcache.cache import shape_and_seed
from ssdcache.checks import finite_number, one_of
from ssdcache.errors import InputError
from ssdcache.rows.shape import ELEMENT_BYTES
from ssdcache.stats.delivery import Reporter
from ssdcache.store.settings import StoreSettings

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_DEFAULT_CACHE_BYTES = 2**28


class ModuleOptions(TypedDict, total=False):
    """docs/pytorch.md describes them."""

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


def with_defaults(
    options: ModuleOptions, tables: Sequence[TableConfig], folder: Path
) -> ModuleOptions:
    """It checks what `EmbeddingCache` does not, so that a refusal creates no store."""
    if unknown := options.keys() - ModuleOptions.__annotations__.keys():
        known = ", ".join(ModuleOptions.__annotations__)
        raise InputError(f"unknown keyword {min(unknown)!r}; beside PyTorch's there are {known}")
    scaler = options.get("grad_scaler")
    if not isinstance(scaler, torch.amp.GradScaler | None):
        raise InputError(f"grad_scaler must be a torch.amp.GradScaler, not {scaler!r}")
    update_on = one_of("update_on", options.get("update_on", "backward"), ("backward", "step"))
    return {
        "cache_rows": _default_cache_rows(tables, options.get("optimizer"), folder),
        "store_metrics": bool(options.get("reporters")),
        "record": None,
        **options,
        "lr": checked_lr(options.get("lr", 0.01)),
        "update_on": "step" if update_on == "step" else "backward",
        "grad_scaler": scaler,
    }


def check_device(device: torch.device | str | None) -> None:
    if device is not None and torch.device(device).type != "cpu":
        raise InputError(
            f"device={device!r} is not supported: rows stay in host memory, "
            "and the output lands on the input's device"
        )


def checked_lr(lr: object) -> float:
    if (rate := finite_number("lr", lr)) < 0:
        raise InputError(f"lr must not be negative, and is {lr}")
    return rate


def row_dtype(dtype: torch.dtype | str | None, path: str | os.PathLike[str]) -> str:
    """By default, that of the store at `path`."""
    if dtype is None:
        return shape_and_seed(Path(path), 1, None, None, None, False)[0].dtype
    if isinstance(dtype, torch.dtype) and dtype not in DTYPES:
        raise InputError(f"dtype={dtype} is not supported; rows are float32, float16 or bfloat16")
    name = DTYPES[dtype] if isinstance(dtype, torch.dtype) else dtype
    return one_of("dtype", name, ELEMENT_BYTES)


def _default_cache_rows(tables: Sequence[TableConfig], optimizer: str | None, folder: Path) -> int:
    dim = max(table.dim for table in tables)
    shape, _ = shape_and_seed(folder, dim, tables[0].dtype, optimizer, None, False)
    # Sets fill unevenly, so it takes twice a table's rows to hold them all.
    return min(_DEFAULT_CACHE_BYTES // shape.row_bytes, 2 * sum(table.height for table in tables))
