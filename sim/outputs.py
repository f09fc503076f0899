"""Files that we write: whole or not at all, and never over an input."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sim.leftovers import removed_if_killed
from ssdcache.errors import Error, InputError


def check_output(path: Path, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse now what would otherwise fail, or do harm, after a long run."""
    if path.exists():
        if not path.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        if any(path.samefile(source) for source in inputs):
            raise InputError(f"cannot write {path}: it is one of the inputs")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which replaces `path` only if the block finishes."""
    target = path.resolve()
    draft = target.with_name(f".ssdcache-{os.getpid()}-{id(target):x}.part")
    try:
        with removed_if_killed(draft):
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)
