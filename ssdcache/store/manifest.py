"""The file that makes a folder a store, and says what its rows are."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from ssdcache.errors import StoreError

FORMAT = 1
_NAME = "ssdcache.json"
# The manifest has this name until the shards exist, so a crash before then loses nothing.
_DRAFT = "ssdcache.json.new"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = FORMAT
    dim: int
    dtype: str
    optimizer: str
    seed: int
    shards: int


def read_manifest(folder: Path, wanted: Manifest) -> Manifest | None:
    """The folder's manifest, if it matches `wanted`; None if a store may be created there."""
    if not (folder / _NAME).exists():
        if folder.exists() and any(folder.iterdir()) and not (folder / _DRAFT).exists():
            raise StoreError(f"{folder} is not empty and not a store: it has no {_NAME}")
        return None
    try:
        fields = json.loads((folder / _NAME).read_text("utf-8"))
        if fields["format"] > FORMAT:
            raise StoreError(
                f"{folder} has format {fields['format']}, and this ssdcache reads up to {FORMAT}; "
                "upgrade ssdcache"
            )
        found = Manifest(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise StoreError(f"{folder / _NAME} is damaged: {error}") from error
    for name in ("dim", "dtype", "optimizer", "seed"):
        if getattr(found, name) != getattr(wanted, name):
            raise StoreError(
                f"{folder} was created with {name}={getattr(found, name)!r}, "
                f"and cannot be opened with {name}={getattr(wanted, name)!r}"
            )
    return found


def draft_manifest(folder: Path, manifest: Manifest) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _DRAFT).open("w", encoding="utf-8") as file:
        file.write(json.dumps(asdict(manifest), indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def publish_manifest(folder: Path) -> None:
    (folder / _DRAFT).rename(folder / _NAME)
    sync_folder(folder)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
