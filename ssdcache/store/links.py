"""A stand-in for a shard's folder, for readers: symbolic links to its files.

rocksdict writes its own settings into every folder that it opens, even to read. Through a stand-in
a store is left untouched, and may lie on a read-only mount.
"""

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class Links:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="ssdcache-reader-"))
        self.remove = weakref.finalize(self, _remove, self.folder, os.getpid())
        for file in database_files(folder):
            (self.folder / file.name).symlink_to(file)


def database_files(folder: Path) -> list[Path]:
    """Those that hold the rows, or say where they are."""
    patterns = "CURRENT", "IDENTITY", "MANIFEST-*", "OPTIONS-*", "*.log", "*.sst"
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)
