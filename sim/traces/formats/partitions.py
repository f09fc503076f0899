"""Hive's partitions: a folder named `step=3` gives the files below it a column `step` of 3s."""

import os
import re
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from sim.traces.formats.nested import strings_of
from sim.traces.formats.sheet import Batch, Input, Sheet
from ssdcache.recorder import as_arrow

_NULL = "__HIVE_DEFAULT_PARTITION__"


def with_partitions(inputs: list[Input], named: Sequence[str | os.PathLike[str]]) -> list[Input]:
    """Only folders below all that was `named` count: those above it just say where it lies."""
    folders = [Path(name).absolute().parts for name in named]
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071
    # A glob stands for the folders that it matches, so it is not above them.
    globs = [] if os.path.lexists(named[0]) else folders[0][:shared]
    depth = next((at for at, part in enumerate(globs) if re.search(r"[*?[]", part)), shared)
    result = []
    for each in inputs:
        below = each.path.absolute().parts[depth:-1] if each.path else ()
        pairs = (part.partition("=") for part in below)
        values = {unquote(key): unquote(value) for key, equals, value in pairs if key and equals}
        result.append(each._replace(open=partial(_extended, each, values)) if values else each)
    return result


def _extended(source: Input, values: dict[str, str]) -> Sheet:
    sheet = source.open()
    own = len(sheet.names)
    names = [*sheet.names, *(name for name in values if name not in sheet.names)]

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        stored = [position for position in positions if position < own] or [0]
        with closing(sheet.read(stored)) as batches:
            for samples, columns in batches:
                found = dict(zip(stored, columns, strict=True))
                found |= {
                    at: _repeated(values[names[at]], samples) for at in positions if at >= own
                }
                yield Batch(samples, [found[at] for at in positions])

    notes = [*sheet.notes, f"folders by {' and '.join(values)}"]
    return replace(sheet, names=names, read=read, partitions=list(values), notes=notes)


def _repeated(value: str, samples: int) -> Any:
    if re.fullmatch(r"-?[0-9]{1,18}", value):
        return np.full(samples, int(value))
    text = strings_of("" if value == _NULL else value)
    return text.take(as_arrow(np.zeros(samples, np.int32)))
