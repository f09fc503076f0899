"""JSON Lines, or one array, with an object for each sample. Values are read as text, not floats."""

import json
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

from sim.options import ReadOptions
from sim.tables import MAX_TABLES
from sim.traces.formats.nested import MAX_DEPTH, FieldPath, batch_of, leaf_names
from sim.traces.formats.sheet import Batch, Sheet
from sim.traces.formats.text.duck import connect, literal, piped
from sim.traces.formats.text.lines import MAX_LINE_BYTES, open_text
from ssdcache.errors import InputError

# Lines can hold long lists, so batches are kept short.
_BATCH_LINES = 2**14
_START_CHARACTERS = 2**16


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    with open_text(path, options.encoding) as text:
        start = text.read(_START_CHARACTERS).lstrip()
    is_array = start.startswith("[")
    form = "array" if is_array else "newline_delimited"
    settings = f"format = '{form}', maximum_object_size = {MAX_LINE_BYTES}"
    try:
        structure = _structure(path, options, settings)
    except InputError as error:
        if "Malformed JSON" in str(error) and not is_array:
            _find_faulty_line(path, options)
        raise
    paths: list[FieldPath] = []
    types = _fields(structure, (), 0, paths)
    if len(paths) > MAX_TABLES:
        raise InputError(f"it has more than {MAX_TABLES:,} distinct keys")

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        wanted = [paths[position] for position in positions]
        keys = dict.fromkeys(path[0] for path in wanted)
        columns = ", ".join(f"{literal(key)}: {literal(types[key])}" for key in keys)
        with piped(path, options.encoding) as pipe, connect() as duck:
            query = f"FROM read_json({pipe}, {settings}, records = true, columns = {{{columns}}})"
            for batch in duck.sql(query).to_arrow_reader(_BATCH_LINES):
                yield batch_of(batch, wanted)

    lines = [] if is_array else list(filter(str.strip, start.split("\n")))
    return Sheet(names=leaf_names(paths), read=read, lines=lines)


def _find_faulty_line(path: Path, options: ReadOptions) -> None:
    """DuckDB's own count of lines can be off, so the faulty one is looked for again."""
    with open_text(path, options.encoding) as text:
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_BYTES), ""), 1):
            try:
                json.loads(line.strip() or "{}")
            except RecursionError:
                return
            except ValueError as error:
                raise InputError(
                    f"Malformed JSON in line {number:,} ({getattr(error, 'msg', error)}); each "
                    "line must hold one whole object, or else the file one array of objects"
                ) from error


def _structure(path: Path, options: ReadOptions, settings: str) -> dict[str, Any]:
    """From the whole file: a key that first appears late must not be lost."""
    with piped(path, options.encoding) as pipe, connect() as duck:
        query = f"SELECT json_group_structure(json) FROM read_json_objects({pipe}, {settings})"
        [(described,)] = duck.sql(query).fetchall()
    try:
        structure = json.loads(described or "{}")
    except RecursionError as error:
        raise InputError(f"it is nested more than {MAX_DEPTH} levels deep") from error
    if not structure or not isinstance(structure, dict):
        raise InputError(
            "it must hold a JSON object with some keys for each sample, such as "
            '{"item_id": [4, 9]}: one on each line, or all in one JSON array'
        )
    return structure


def _fields(node: Any, path: FieldPath, depth: int, leaves: list[FieldPath]) -> dict[str, str]:
    """The SQL type of each of an object's keys. It adds the paths below them to `leaves`."""
    if len({key.lower() for key in node}) < len(node):
        raise InputError("some of its keys differ only in letter case; spell them one way")
    return {key: _type(child, (*path, key), depth + 1, leaves) for key, child in node.items()}


def _type(node: Any, path: FieldPath, depth: int, leaves: list[FieldPath]) -> str:
    if depth > MAX_DEPTH:
        raise InputError(f"{path[0]!r} is nested more than {MAX_DEPTH} levels deep")
    if isinstance(node, list):
        return f"{_type(node[0], path, depth + 1, leaves)}[]"
    if not isinstance(node, dict):
        leaves.append(path)
        return "VARCHAR"
    fields = _fields(node, path, depth, leaves).items()
    quoted = ('"{}" {}'.format(key.replace('"', '""'), kind) for key, kind in fields)
    return f"STRUCT({', '.join(quoted)})"
