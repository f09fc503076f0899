"""The options of each command, as users give them. Each field is a flag, and a keyword in Python.

The command line takes its defaults from here. Most are checked in `sim.runs.setups`.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from ssdcache.errors import InputError

# One value, a sequence of them, or a comma list in a string.
Several = Any
Folder = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class RowOptions:
    dim: int | None = None
    dtype: str = "fp32"
    optimizer: str = "sgd"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    policy: Several = None
    cache: Several = None
    load_factor: Several = None
    l2: Several = 0
    l2_write_back: str = "dirty"
    prefetch: Several = "lookahead:1"
    admit_after: int = 1
    warm_start: int = 0
    init: str = "preload"
    mode: str = "train"
    step_time: Several = None
    warmup: int = 1
    device: Several = None
    drives: Several = 1
    details: bool = False


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Where the tables live, and where the simulation runs."""

    place: Sequence[str] | str = ()
    frozen: Several = None
    hbm_budget: str | None = None
    dram_budget: str | None = None
    ranks: int | None = None
    sharding: str = "table"
    ranks_per_host: int | None = None
    jobs: int | None = None
    cluster: str | None = None
    shared_dir: Folder = None


@dataclass(frozen=True, kw_only=True)
class StoreOptions:
    store_dir: Folder = None
    store_size: str | None = None
    page_cache: bool = False
    shards: int = 1
    read_threads: int = 8
    write_buffer: str | None = None
    block_cache: str = "0"


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    verify: bool = False
    seed: int = 0
    reporters: Sequence[Any] = ()
    report_every: int = 100


@dataclass(frozen=True, kw_only=True)
class CurveOptions:
    cache: Several = None
    sample: float | None = None
    warmup: int = 1


@dataclass(frozen=True, kw_only=True)
class TargetOptions:
    hit_rate: float | None = None
    efficiency: float | None = None
    ssd_life: str | None = None


@dataclass(frozen=True, kw_only=True)
class GenerateOptions:
    preset: str | None = None
    config: str | os.PathLike[str] | None = None
    table_rows: Several = None
    pooling: Several = None
    pooling_spread: float = 0
    skew: Several = 1.05
    steps: int = 100
    batch_size: int | None = None
    drift: float = 0
    shift_at: int | None = None
    seed: int = 0


def split_options(options: dict[str, Any], *groups: type) -> list[Any]:
    """An instance of each group, from the keywords that are its fields."""
    known = [field.name for group in groups for field in fields(group)]
    for name in options:
        if name not in known:
            close = get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
            raise InputError(f"unknown option {name!r}; {hint}")
    return [
        group(**{f.name: options[f.name] for f in fields(group) if options.get(f.name) is not None})
        for group in groups
    ]
