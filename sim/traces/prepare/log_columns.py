"""Finds the two columns that make a sheet a long log: one names the table, and one has the ID."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from sim.options import ReadOptions
from sim.support.names import Names, words_of
from sim.support.units import listing
from sim.traces.formats.sheet import Sheet
from sim.traces.prepare.column_names import hint_of, promises_ids
from sim.traces.prepare.heads import Head, read_heads
from ssdcache.errors import InputError

_ENDING = r"(_?(name|id|idx|index|no|num(ber)?|key))?"
_TABLE = re.compile(rf"(emb(edding)?_)?(table|tbl){_ENDING}")
# These name a log's tables too, but as often a feature of a sample.
_MAYBE_TABLE = re.compile(rf"(sparse_)?(feature|feat|field|slot|emb(edding)?){_ENDING}|tid")
# The likeliest come first. Two plain names always make a log.
_PLAIN_TABLES, _PLAIN_IDS = ("table", "table_id"), ("id", "ids", "row_id", "index", "key")
_OTHER_IDS = re.compile(
    r"((emb(edding)?|row|lookup|sparse|feature|hash(ed)?)_)?(ids?|ind(ex|ices)|idx|keys?|rows?)"
    r"|(fea)?sign|lookups?"
)
_VALUES = re.compile(r"(feature_)?values?")
_MOST_TABLES, _MOST_LOG_COLUMNS = 1000, 4


class LogColumns(NamedTuple):
    table: str
    ids: str
    sure: bool


def find_log(sheet: Sheet, options: ReadOptions, free: list[str]) -> LogColumns | None:
    """`free` is the columns that have no other role."""
    index = Names(sheet.names)
    if options.table_column or options.id_column:
        return _as_given(index, options, free)
    table = _table_by_name(free)
    if table is None:
        return None
    asked = index.match_all(options.columns or ())
    declared = options.tables.features if options.tables else []
    if table in asked or len(asked) > 1 or (declared and all(map(index.find, declared))):
        return None
    rest = [name for name in free if name != table and name not in sheet.not_ids]
    named = _ids_by_name(rest)
    others = [name for name in _unexplained(rest, sheet.partitions) if name not in named]
    if names_tables(table):
        plain = table.lower() in _PLAIN_TABLES and named and named[0].lower() in _PLAIN_IDS
        if plain or (named and not any(map(promises_ids, others))):
            return LogColumns(table, [*asked, *named][0], sure=len(asked or named) == 1)
        if not named and len(others) == 1 and asked in ([], others):
            return LogColumns(table, others[0], sure=table in sheet.partitions)
    elif named and not (others or sheet.all_ids) and asked in ([], named[:1]):
        heads = read_heads(sheet, [table, named[0]])
        if _could_name_tables(heads[table]) and len(heads[named[0]].ids):
            return LogColumns(table, named[0], sure=False)
    return None


def likeliest_log(taken: list[str], heads: Mapping[str, Head]) -> LogColumns | None:
    """How columns that were read as samples would be a log: few tables, and then many IDs."""
    table, named = _table_by_name(taken), _ids_by_name(list(heads))
    shown = {*taken, *named} - {table}
    rest = [name for name in reversed(list(heads)) if name in shown]
    ids = max(named or rest, key=lambda name: heads[name].distinct, default=None)
    if ids and not table and len(taken) <= _MOST_LOG_COLUMNS:
        before = (n for n in rest[rest.index(ids) + 1 :] if not all(map(promises_ids, (n, ids))))
        table = next((name for name in before if _could_name_tables(heads[name])), None)
    return LogColumns(table, ids, sure=False) if table and ids else None


def names_tables(name: str) -> bool:
    return bool(_TABLE.fullmatch(words_of(name)))


def _as_given(index: Names, options: ReadOptions, free: list[str]) -> LogColumns:
    asked = index.match_all(options.columns or ())
    ids = index.match_one(options.id_column) if options.id_column else None
    if asked and asked != [ids or asked[0]]:
        raise InputError("a long log has one column of IDs; name it with --id-column alone")
    others = [name for name in free if name != ids]
    table = (
        index.match_one(options.table_column) if options.table_column else _table_by_name(others)
    )
    if table is None:
        raise InputError(
            "--id-column is for a log with a column that names each lookup's table; name that "
            "with --table-column or, if there is one table, give --columns instead"
        )
    rest = [name for name in free if name != table]
    found = [ids] if ids else asked or _ids_by_name(rest) or _unexplained(rest, [])
    if len(found) != 1 or found == [table]:
        raise InputError(f"say with --id-column which of these holds the IDs: {listing(rest)}")
    return LogColumns(table, found[0], sure=True)


def _table_by_name(names: list[str]) -> str | None:
    ranked = sorted(
        names, key=lambda n: (*(n.lower() != t for t in _PLAIN_TABLES), promises_ids(n))
    )
    found = (n for form in (_TABLE, _MAYBE_TABLE) for n in ranked if form.fullmatch(words_of(n)))
    return next(found, None)


def _ids_by_name(names: list[str]) -> list[str]:
    plain = [name for wanted in _PLAIN_IDS for name in names if name.lower() == wanted]
    others = [name for name in names if name not in plain and _OTHER_IDS.fullmatch(words_of(name))]
    return plain + others or [name for name in names if _VALUES.fullmatch(words_of(name))]


def _unexplained(names: list[str], partitions: list[str]) -> list[str]:
    """Those whose names do not rule IDs out."""
    hints = {name: hint_of(name) for name in names if name not in partitions and name != "rank"}
    return [name for name, hint in hints.items() if not (hint and hint.reason)]


def _could_name_tables(head: Head) -> bool:
    few = 0 < head.distinct <= min(max(len(head.ids) // 2, 4), _MOST_TABLES)
    return few and not head.multi_hot
