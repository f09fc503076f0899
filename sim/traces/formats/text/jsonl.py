"""JSON Lines: an object for each sample. Every value is read as text, so no ID becomes a float."""

import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from sim.options import ReadOptions
from sim.tables import MAX_TABLES
from sim.traces.formats.nested import MAX_DEPTH, FieldPath, batch_of, leaf_names
from sim.traces.formats.sheet import Batch, Sheet
from sim.traces.formats.text.duck import MAX_LINE_BYTES, connect, literal, piped
from ssdcache.errors import InputError

# Lines can hold long lists, so batches are kept short.
_BATCH_LINES = 2**14
_LIMITS = f"format = 'newline_delimited', maximum_object_size = {MAX_LINE_BYTES}"


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    structure = _structure(path, options)
    paths = list(_leaves(structure, (), 0))
    if len(paths) > MAX_TABLES:
        raise InputError(f"it has more than {MAX_TABLES:,} distinct keys")

    def read(positions: list[int]) -> Generator[Batch, None, None]:
        wanted = [paths[position] for position in positions]
        keys = dict.fromkeys(path[0] for path in wanted)
        columns = ", ".join(f"{literal(key)}: {literal(_sql_type(structure[key]))}" for key in keys)
        with piped(path, options.encoding) as pipe, connect() as duck:
            query = f"FROM read_json({pipe}, {_LIMITS}, records = true, columns = {{{columns}}})"
            for batch in duck.sql(query).to_arrow_reader(_BATCH_LINES):
                yield batch_of(batch, wanted)

    return Sheet(names=leaf_names(paths), read=read)


def _structure(path: Path, options: ReadOptions) -> dict[str, Any]:
    """From the whole file: a key that first appears late must not be lost."""
    with piped(path, options.encoding) as pipe, connect() as duck:
        query = f"SELECT json_group_structure(json) FROM read_json_objects({pipe}, {_LIMITS})"
        [(described,)] = duck.sql(query).fetchall()
    try:
        structure = json.loads(described or "{}")
    except RecursionError as error:
        raise InputError(f"it is nested more than {MAX_DEPTH} levels deep") from error
    if not structure or not isinstance(structure, dict):
        raise InputError("every line must be a JSON object with some keys")
    return structure


def _leaves(node: Any, path: FieldPath, depth: int) -> Iterator[FieldPath]:
    if depth > MAX_DEPTH:
        raise InputError(f"{path[0]!r} is nested more than {MAX_DEPTH} levels deep")
    if isinstance(node, list):
        yield from _leaves(node[0], path, depth + 1)
    elif isinstance(node, dict):
        if len({key.lower() for key in node}) < len(node):
            raise InputError("some of its keys differ only in letter case; spell them one way")
        for key, child in node.items():
            yield from _leaves(child, (*path, key), depth + 1)
    else:
        yield path


def _sql_type(node: Any) -> str:
    if isinstance(node, list):
        return f"{_sql_type(node[0])}[]"
    if not isinstance(node, dict):
        return "VARCHAR"
    fields = (
        '"{}" {}'.format(key.replace('"', '""'), _sql_type(child)) for key, child in node.items()
    )
    return f"STRUCT({', '.join(fields)})"
