"""The registry of trace formats. A reader's module is imported when it is first used."""

import re
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from sim.options import ReadOptions
from ssdcache.checks import one_of
from ssdcache.errors import InputError

if TYPE_CHECKING:
    from sim.traces.formats.sheet import Input

_HEAD_BYTES = 512


@dataclass(frozen=True)
class Format:
    """`module` has `open_sheet(path, options)` or, if `together`, `open_sheets(paths, options)`."""

    name: str
    module: str
    starts: bytes = b"(?!)"  # a pattern for the first bytes, once decompressed
    named: str = "(?!)"  # or one for the file's name
    together: bool = False  # its files are not simply read one after the other
    by_column: bool = False  # reading some columns costs only their share


# The first that fits a file is taken: by its first bytes, or failing that by its name.
FORMATS = {
    spec.name: spec
    for spec in (
        Format("parquet", "parquet", rb"PAR1", r"\.parquet", by_column=True),
        Format("npy", "npy", rb"\x93NUMPY", r"\.npy"),
        Format("recording", "recording", rb"\xff{4}", r"\.arrows", True, by_column=True),
        Format("arrow", "arrow", rb"(?s)ARROW1\0|FEA1.*\0", r"\.(arrow|feather)$"),
        Format("orc", "orc", rb"(?s)ORC.*[\0-\x08]", r"\.orc$", by_column=True),
        Format(
            "torch", "torch", rb"(?s)\x80\x02\x8a\x0a|PK.{28}[^/]*/data\.pkl", r"\.pth?\b", True
        ),
        Format("npz", "npz", rb"PK\x03\x04", r"\.npz"),
        Format("oracle-general", "oracle_general", named=r"\.(oracle.?general|bin\b)"),
        Format("jsonl", "text.jsonl", rb"(\xef\xbb\xbf)?\s*(\[\s*)?\{", r"\.(jsonl?|ndjson)\b"),
        Format("csv", "text.delimited", named=""),
        *(Format(name, "text.delimited") for name in ("criteo", "movielens")),
        *(Format(name, "text.keyed", together=True) for name in ("libsvm", "libffm", "slots")),
        Format("user-items", "text.user_items"),
    )
}
_ALIASES = dict.fromkeys(("tsv", "text", "recbole"), "csv")
_ALIASES |= {"pt": "torch", "json": "jsonl", "feather": "arrow"}


def inputs_of(files: list[Path], options: ReadOptions) -> "list[Input]":
    from sim.traces.formats.files import errors_naming
    from sim.traces.formats.sheet import Input

    found = []
    for file in files:
        with errors_naming(file):
            found.append(_format_of(file, options))
    for file, spec in zip(files, found, strict=True):
        if spec != found[0]:
            raise InputError(
                f"{files[0]} is {found[0].name} but {file} is {spec.name}; "
                "name only the trace's own files, for instance with a glob"
            )
    spec = found[0]
    if spec.name == "csv" and not options.format:
        from sim.traces.formats.text.word_forms import word_format

        with errors_naming(files[0]):
            spec = FORMATS[word_format(files[0], options) or "csv"]
    module = import_module(f"{__name__}.{spec.module}")
    if spec.together:
        inputs: list[Input] = module.open_sheets(files, options)
        return inputs
    return [
        Input(spec.name, str(file), partial(module.open_sheet, file, options), file)
        for file in files
    ]


def _chosen(name: str) -> Format:
    name = one_of("--format", name, [*FORMATS, *_ALIASES])
    return FORMATS[_ALIASES.get(name, name)]


def _format_of(path: Path, options: ReadOptions) -> Format:
    from sim.traces.formats import unread
    from sim.traces.formats.files import open_bytes

    unread.refuse_pointer(path)
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    spec = _chosen(options.format) if options.format else _detect(path, head)
    unread.refuse_foreign(head)
    if spec.module.startswith("text."):
        unread.refuse_log(path)
        unread.refuse_binary(path, head, options.encoding)
    return spec


def _detect(path: Path, head: bytes) -> Format:
    by_content = (spec for spec in FORMATS.values() if re.match(spec.starts, head))
    by_name = (spec for spec in FORMATS.values() if re.search(spec.named, path.name.lower()))
    spec = next(by_content, None) or next(by_name)
    if spec.name == "recording":
        from sim.traces.formats.recording import is_other_stream

        return FORMATS["arrow"] if is_other_stream(path) else spec
    return spec
