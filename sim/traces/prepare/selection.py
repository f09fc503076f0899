"""Which columns of a sheet are tables, and which say how samples form steps."""

import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from sim.options import ReadOptions
from sim.support.names import Names, words_of
from sim.support.units import listing
from sim.tables import check_table_count
from sim.traces.formats.sheet import Sheet
from sim.traces.prepare.columns import Text, flatten
from sim.traces.prepare.ids import BadCellError, IdParser
from ssdcache.arrays import Array
from ssdcache.errors import InputError

# Matched against a name's words, in lower case and joined by `_`. The first match decides.
_BY_NAME = {
    r"|unnamed_\d+|index(_level_\d+)?|level_0|idx|row(_id|_?num(ber)?|_no)?": "row numbers",
    r".*(_ids?|user_?id|item_?id|code|key|token|bucket|type|cat(egory)?)|cat_\d+": "",
    r"(.*_)?(labels?|target|y|click(ed)?|is_click|clk|nonclk|conversion|ctr)(_\d+)?": "labels",
    r"(.*_)?(ratings?|scores?|stars|overall)": "ratings",
    r"(.*_)?(ts|time|timestamps?|time_stamp|datetime|date|at|time_ms|hour|day)": "times",
    r"i_\d+|int_\d+|(.*_)?dense(_.*)?": "dense features",
    r"(.*_)?(price|quantity|qty|amount|count|cnt|weights?|duration|ratio|rate)": "dense features",
}
_DATE = re.compile(r"\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2}(\d\d)?)([ T].*)?")
_FRACTION = re.compile(r"\.\d*[1-9]\d*(?![\deE])|[eE]-\d")
_SAMPLE_CELLS = 1000
_LOG_IDS = ("id", "ids", "row_id", "index", "key")


@dataclass(frozen=True)
class Selection:
    features: list[str]
    left_out: dict[str, str]
    step: str | None
    order: str | None
    table: str | None  # in a long log: the column that names each lookup's table


def select(sheet: Sheet, options: ReadOptions, wanted: Sequence[str | int] | None) -> Selection:
    """`wanted` is names, globs or positions. Without it, take the columns that can be IDs."""
    names, index = sheet.names, Names(sheet.names)
    step = index.match_one(options.step_column) if options.step_column else index.find("step")
    order = index.match_one(options.order_by) if options.order_by else None
    table = index.find("table") or index.find("table_id")
    log_ids = [found for name in _LOG_IDS if (found := index.find(name))]
    table = table if log_ids else None
    if table and (options.tables or not wanted):
        wanted = log_ids[:1]
    roles = {order: "the order of samples", step: "steps", table: "table names"}
    left_out = {name: roles[name] for name in names if name in roles}
    if wanted:
        features = index.match_all(wanted)
        chosen = set(features)
        if table in chosen or len(features) > 1:
            table = None
        left_out = {n: left_out.get(n, "not asked for") for n in names if n not in chosen}
    else:
        left_out |= _not_ids(sheet, [name for name in names if name not in left_out])
        left_out = {name: left_out[name] for name in names if name in left_out}
        features = [name for name in names if name not in left_out]
        if not features:
            seen = listing(f"{name} ({reason})" for name, reason in left_out.items())
            raise InputError(f"no column looks like IDs: {seen}; choose with --columns")
    check_table_count(len(features))
    return Selection(features, left_out, step, order, table)


def _not_ids(sheet: Sheet, candidates: list[str]) -> dict[str, str]:
    reasons = {name: sheet.not_ids[name] for name in candidates if name in sheet.not_ids}
    if sheet.all_ids:
        return reasons
    hints = {name: _by_name(name) for name in candidates if name not in reasons}
    reasons |= {name: hint for name, hint in hints.items() if hint}
    rest = [name for name in candidates if name not in reasons]
    if len(sheet.names) == 1 or not rest:
        return reasons
    check_table_count(len(rest))
    with closing(sheet.read(list(map(Names(sheet.names).position, rest)))) as batches:
        first = next(batches, None)
    for name, column in zip(rest, first.columns if first else (), strict=False):
        # A column named as IDs stays: a fault in it is an error, not a reason to drop a table.
        if hints[name] is None and (reason := _by_values(name, column, len(rest) > 1)):
            reasons[name] = reason
    return reasons


def _by_name(name: str) -> str | None:
    """Why the name rules IDs out; "" if it promises IDs; None if it says nothing."""
    words = words_of(name)
    # Upper- and lower-case headers have lost their word breaks, as in UNITPRICE.
    words = re.sub(r"(?<=[a-z]{4})(price|date|timestamp|rating|id)$", r"_\1", words)
    return next((why for pattern, why in _BY_NAME.items() if re.fullmatch(pattern, words)), None)


def _by_values(name: str, column: Any, has_company: bool) -> str | None:
    values = flatten(column).values
    if isinstance(values, Text):
        head = filter(None, map(values.cell, range(min(len(values.offsets) - 1, _SAMPLE_CELLS))))
        if _DATE.fullmatch(next(head, "")) and all(map(_DATE.fullmatch, head)):
            return "times"
    elif values.dtype.kind in "Mmb":
        return "labels" if values.dtype.kind == "b" else "times"
    try:
        ids = IdParser(name).parse(column).ids
    except BadCellError:
        return "dense features" if _mostly_fractional(values) else None
    counts_up = len(ids) > 2 and (np.diff(ids) == 1).all()
    return "row numbers" if has_company and counts_up and name.lower() == "id" else None


def _mostly_fractional(values: Array | Text) -> bool:
    """A lone fraction among whole numbers is more likely a damaged ID, and must be reported."""
    if isinstance(values, Text):
        cells = [values.cell(at) for at in range(min(len(values.offsets) - 1, _SAMPLE_CELLS))]
        fractions = [bool(_FRACTION.search(cell)) for cell in cells if cell]
    else:
        fractions = list(values[:_SAMPLE_CELLS] % 1 > 0)
    return sum(fractions) > max(len(fractions) // 20, len(fractions) > 2)
