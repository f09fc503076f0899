"""A file's first samples, as they are written and as they were understood."""

import re
from contextlib import closing, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from sim.options import ReadOptions
from sim.results.inspection import FirstSample
from sim.traces.formats.sheet import Sheet, first_batch
from sim.traces.prepare.block import Feature
from sim.traces.prepare.columns import Text, flatten
from sim.traces.prepare.extraction import Extractor
from sim.traces.prepare.ids import IdParser
from ssdcache.errors import InputError

_SAMPLES, _MOST_IDS, _MOST_COLUMNS, _MOST_CHARACTERS = 3, 12, 100, 1000


def first_samples(sheet: Sheet, extractor: Extractor, options: ReadOptions) -> list[FirstSample]:
    """The IDs come from the code that read the trace. Of a recording, it shows whole steps."""
    with closing(deepcopy(extractor).blocks(sheet)) as blocks:
        block = next(blocks, None)
    if block is None:
        return []
    places = np.arange(block.samples)
    if sheet.world_size and block.steps is not None:  # a step's first sample stands for them all
        places = np.flatnonzero(np.append(True, np.diff(block.steps)))
    cells = partial(_cells, sheet, places[:_SAMPLES].tolist())
    try:
        shown = cells(list(dict.fromkeys([*sheet.names[:_MOST_COLUMNS], *extractor.columns])))
    except (InputError, pa.ArrowException):  # a column that was left out need not be readable
        shown = cells(extractor.columns)
    samples = []
    for at, own in shown.items():
        stored = "; ".join(f"{name}: {', '.join(values)}" for name, values in own.items())
        ids = {name: each.part(slice(at, at + 1)).ids for name, each in block.features.items()}
        texts = [cell for name in extractor.columns for cell in own[name]]
        hashed = any((each < 0).any() for each in ids.values())
        words = _words_by_id(texts, options.list_separator) if hashed else {}
        samples.append(
            FirstSample(
                raw=(sheet.lines[at] if at < len(sheet.lines) else stored)[:_MOST_CHARACTERS],
                ids={n: [words.get(i, i) for i in e[:_MOST_IDS].tolist()] for n, e in ids.items()},
                lookups={name: len(each) for name, each in ids.items()},
            )
        )
    return samples


def _cells(sheet: Sheet, places: list[int], names: list[str]) -> dict[int, dict[str, list[str]]]:
    """For each of those samples, the first values that each of those columns stores."""
    batch = first_batch(sheet, names)
    samples: dict[int, dict[str, list[str]]] = {at: {} for at in places if at < batch.samples}
    for name, column in zip(names, batch.columns, strict=True):
        values, sample_of, _ = flatten(column)
        value_at: Any = values.cell if isinstance(values, Text) else values.__getitem__
        for at, own in samples.items():
            inside = range(*Feature(np.zeros(0), sample_of).cuts(np.array([at, at + 1])))
            own[name] = [str(value_at(i)) for i in inside[: 2 * _MOST_IDS]]
    return samples


def _words_by_id(cells: list[str], separator: str | None) -> dict[int, str]:
    """A text ID is kept only as its hash, so each way to cut the cells is hashed to find it."""
    words: dict[int, str] = {}
    parser = IdParser("", separator="")
    for cell in cells:
        inside = cell[:_MOST_CHARACTERS].strip()
        inside = inside[1:-1] if inside[:1] + inside[-1:] in ("[]", "()", "{}") else inside
        marks = {*"|^,; ", separator or " "}
        pieces = [part for mark in marks for part in inside.split(mark)]
        parts = {cell, *(part.strip(ends) for part in pieces for ends in (" '\"", " '\"[]"))}
        for word in parts | {re.sub(r":[^:]*$|-[01]$", "", part) for part in parts}:
            with suppress(InputError):
                found = parser.parse(np.array([word])).ids.tolist()
                words |= {each: word.strip() for each in found if each < -(2**32)}
    return words
