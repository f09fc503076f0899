"""DuckDB, which parses text for us: kept offline, and fed through a pipe.

Python opens the file, so every compression, encoding and line end that it knows is read alike, and
a file's name never reaches a query.
"""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sim.traces.formats.text.lines import open_text
from ssdcache.errors import InputError

_PIPED_CHARACTERS = 2**18


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@contextmanager
def connect() -> Iterator[Any]:
    import duckdb  # slow to import, and only text needs it

    config: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": ""}
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            yield connection
    except (duckdb.InterruptException, duckdb.OutOfMemoryException):
        raise
    except (duckdb.Error, OSError) as error:
        raise InputError(_cause(str(error))) from error


@contextmanager
def piped(path: Path, encoding: str | None, ending: str = "") -> Iterator[str]:
    """Yield the name of a pipe with the file's text and `ending` as UTF-8, as an SQL literal.

    If the file turns out damaged the pipe just ends, and the error is raised on leaving the block.
    """
    outlet, inlet = os.pipe()

    def feed() -> None:
        with (
            suppress(BrokenPipeError),
            os.fdopen(inlet, "wb") as pipe,
            open_text(path, encoding) as text,
        ):
            while piece := text.read(_PIPED_CHARACTERS):
                pipe.write(piece.encode())
            pipe.write(ending.encode())

    with ThreadPoolExecutor(1) as thread:
        feeding = thread.submit(feed)
        try:
            yield f"'/dev/fd/{outlet}'"
        finally:
            os.close(outlet)
            feeding.result()


def _cause(message: str) -> str:
    """DuckDB's account of a fault, without its advice on options that our users cannot set."""
    account = re.split(r"Possible (?:fix|Solution)|Try |\n\s*file =", message)[0]
    account = re.sub(r'^(\w[\w ]* Error: )+| in file "/dev/fd/\d+",', "", account)
    return "; ".join(line.strip()[:120] for line in account.splitlines() if line.strip())[:400]
