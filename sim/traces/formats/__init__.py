"""The registry of trace formats. A reader's module is imported when it is first used."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sim.options import ReadOptions
from ssdcache.checks import one_of
from ssdcache.errors import InputError

if TYPE_CHECKING:
    from sim.traces.formats.sheet import Sheet

_HEAD_BYTES = 512


@dataclass(frozen=True)
class Format:
    """`module` has `open_sheet(path, options)` or, if `together`, `open_sheets(paths, options)`."""

    name: str
    module: str
    starts: bytes = b"(?!)"  # a pattern for the first bytes, once decompressed
    named: str = "(?!)"  # or one for the file's name
    together: bool = False  # its files are not simply read one after the other


# The first that fits a file is taken: by its first bytes, or failing that by its name.
FORMATS = {
    spec.name: spec
    for spec in (
        Format("parquet", "parquet", rb"PAR1", r"\.parquet"),
        Format("npy", "npy", rb"\x93NUMPY", r"\.npy"),
        Format("recording", "recording", rb"\xff{4}", r"\.arrows", True),
        Format(
            "torch", "torch", rb"(?s)\x80\x02\x8a\x0a|PK.{28}[^.]*/data\.pkl", r"\.pth?\b", True
        ),
        Format("npz", "npz", rb"PK\x03\x04", r"\.npz"),
        Format("oracle-general", "oracle_general", named=r"\.(oracle.?general|bin\b)"),
        Format("jsonl", "text.jsonl", rb"(\xef\xbb\xbf)?\s*\{", r"\.(jsonl?|ndjson)\b"),
        Format("csv", "text.delimited", named=""),
        Format("criteo", "text.criteo"),
        Format("movielens", "text.movielens"),
    )
}
_ALIASES = {"tsv": "csv", "text": "csv", "recbole": "csv", "pt": "torch", "json": "jsonl"}


class Input(NamedTuple):
    format: str
    name: str  # for messages
    open: "Callable[[], Sheet]"


def inputs_of(
    files: list[Path], options: ReadOptions, blaming: Callable[[str], AbstractContextManager[None]]
) -> list[Input]:
    found = []
    for file in files:
        with blaming(str(file)):
            found.append(_chosen(options.format) if options.format else _detect(file))
    for file, spec in zip(files, found, strict=True):
        if spec != found[0]:
            raise InputError(
                f"{files[0]} is {found[0].name} but {file} is {spec.name}; "
                "name only the trace's own files, for instance with a glob"
            )
    spec = found[0]
    module = import_module(f"{__name__}.{spec.module}")
    if spec.together:
        inputs: list[Input] = module.open_sheets(files, options)
        return inputs
    return [
        Input(spec.name, str(file), partial(module.open_sheet, file, options)) for file in files
    ]


def _chosen(name: str) -> Format:
    name = one_of("--format", name, [*FORMATS, *_ALIASES])
    return FORMATS[_ALIASES.get(name, name)]


def _detect(path: Path) -> Format:
    from sim.traces.formats.files import open_bytes

    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    by_content = (spec for spec in FORMATS.values() if re.match(spec.starts, head))
    by_name = (spec for spec in FORMATS.values() if re.search(spec.named, path.name.lower()))
    return next(by_content, None) or next(by_name)
