"""`ssdcache.json`, which makes a folder a store: what its rows are, and which files hold them."""

import json
import os
import re
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from ssdcache.checks import whole_number
from ssdcache.errors import StoreError
from ssdcache.rows.regions import DEFAULT_REGIONS, Region, Regions
from ssdcache.rows.shape import RowShape
from ssdcache.store.files import STAGED, failing_as, matching, remove, sync_path
from ssdcache.store.flushed import Flushed
from ssdcache.store.settings import MAX_SHARDS

FORMAT = 3
NAME = "ssdcache.json"
# It stands in for the description until the shards exist, so a crash before then loses nothing.
_CREATING = "ssdcache.json.new"
_REPLACEMENT = "ssdcache.json.tmp"
# Shards of any generation, and the drafts of restores of format 2.
_OWN_NAME = re.compile(r"shard-\d+(\.gen\d+)?|restoring\.tmp")


@dataclass(frozen=True, kw_only=True)
class Description:
    format: int = FORMAT
    dim: int
    dtype: str
    optimizer: str
    seed: int
    shards: int
    updates: int = 0
    flushed: list[Flushed] | None = None  # by shard; format 1 did not record it
    regions: Regions = DEFAULT_REGIONS  # in what is wanted, none stands for any
    revision: str | None = None  # `Store.revision`; None while it is open, and so after a crash
    generation: int = 0  # of the shards; each restore makes a new one
    importing: bool = False  # the staged files in the shards are part of the store
    is_checkpoint: bool = False  # that nobody has opened for writing

    @property
    def shape(self) -> RowShape:
        return RowShape(self.dim, self.dtype, self.optimizer)

    def shard_folder(self, root: Path, number: int) -> Path:
        return root / (f"shard-{number}" + (f".gen{self.generation}" if self.generation else ""))

    def shard_folders(self, root: Path) -> list[Path]:
        return [self.shard_folder(root, number) for number in range(self.shards)]


def read_description(folder: Path, *, required: bool = False) -> Description | None:
    """None if a store may be created there."""
    with failing_as(StoreError, f"open {folder}"):
        if (folder / NAME).exists():
            try:
                return _parse(folder / NAME)
            except (ValueError, KeyError, TypeError) as error:
                raise StoreError(f"{folder / NAME} is damaged: {error}") from error
        if required:
            raise StoreError(f"{folder} is not a store: it has no {NAME}")
        if folder.exists() and any(folder.iterdir()) and not (folder / _CREATING).exists():
            if (folder / NAME).exists():  # another process has just created it
                return read_description(folder)
            raise StoreError(f"{folder} is not empty and not a store: it has no {NAME}")
        return None


def checked_description(folder: Path, wanted: Description, *, required: bool) -> Description | None:
    """The folder's description, which must agree with `wanted` and with the folder's shards."""
    found = read_description(folder, required=required)
    if found is None:
        return None
    for name in ("dim", "dtype", "optimizer", "seed"):
        if getattr(found, name) != getattr(wanted, name):
            raise StoreError(
                f"{folder / NAME} says that the store has {name}={getattr(found, name)!r}, "
                f"so it cannot be opened with {name}={getattr(wanted, name)!r}"
            )
    for has, asked in zip_longest(found.regions, wanted.regions, fillvalue="no further table"):
        if wanted.regions and str(has) != str(asked):
            raise StoreError(
                f"{folder / NAME} says that the store has {has}, "
                f"so it cannot be opened with {asked}"
            )
    for number, expected in ((found.shards - 1, True), (found.shards, False)):
        shard = found.shard_folder(folder, number)
        if shard.exists() != expected:
            raise StoreError(
                f"{folder / NAME} counts {found.shards} shards, but {shard} "
                f"{'is missing' if expected else 'exists too'}"
            )
    return found


def remove_undescribed(folder: Path, description: Description) -> None:
    """Other generations, and what an import or a restore left before it took effect."""
    shards = description.shard_folders(folder)
    with suppress(OSError):
        for path in set(folder.iterdir()) - set(shards):
            if _OWN_NAME.fullmatch(path.name):
                remove(path)
        if not description.importing:
            for shard in shards:
                for staged in matching(shard, STAGED):
                    remove(staged)


def begin_creation(folder: Path) -> Path:
    (folder / _CREATING).touch()
    sync_path(folder)
    sync_path(folder / "..")
    return folder / _CREATING


def write_description(folder: Path, description: Description) -> None:
    """It replaces the one before whole or not at all."""
    fields = asdict(description)
    draft = folder / (_CREATING if (folder / _CREATING).exists() else _REPLACEMENT)
    with draft.open("w", encoding="utf-8") as file:
        file.write(json.dumps(fields | {"crc32": _checksum(fields)}, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    draft.rename(folder / NAME)
    sync_path(folder)


def _parse(path: Path) -> Description:
    fields = json.loads(path.read_text("utf-8"))
    version = fields["format"]
    if version > FORMAT:
        raise StoreError(
            f"{path} has format {version}, and this ssdcache reads up to {FORMAT}; upgrade ssdcache"
        )
    if (version != 1 or "crc32" in fields) and fields.pop("crc32", None) != _checksum(fields):
        raise ValueError(f"it fails the checksum of format {FORMAT}")
    whole_number("shards", fields["shards"], 1, MAX_SHARDS)
    RowShape(fields["dim"], fields["dtype"], fields["optimizer"])
    regions = tuple(Region(*region) for region in fields.get("regions", DEFAULT_REGIONS))
    return Description(**fields | {"regions": regions})


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
