"""From one column's values to its IDs."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from sim.traces.prepare import cells
from sim.traces.prepare.block import Feature
from sim.traces.prepare.columns import Text, digits_of, flatten
from sim.traces.prepare.suffixes import Suffix, find_list_mark, find_suffix
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.jit.scalars import scalars

_FAULTS = {
    cells.FRACTION: "is fractional, so not an ID",
    cells.SCIENTIFIC: "is in scientific notation, which drops digits; save IDs written out",
    cells.NOT_HEX: "is not a hexadecimal ID",
}
# How Python prints arrays and their elements, as in tensor([0, 6], device='cuda:0').
_PRINTED = re.compile(r"[\s\[(]*(tensor|array|tf\.Tensor|np\.\w+)\(")
_PRINTED_CALLS = rb"[\w.]+\(|,\s*\w+=(\([^()]*\)|[^(),]*)|^\s*\(|\)"
_ABRIDGED = re.compile(r"\s*\[.*[\d'.,]\s+\.\.\.([\s,]+[-\d']|\s*\])", re.DOTALL)
# The kernel divides at one byte, so this stands in for a wider separator.
_STAND_IN = b"\x1f"
_PADDING_SUSPECTS = (0, -1)
_COUNTED = ("skipped", "lists", "doubtful_lists", "folded", "texts", "negatives", "minus_ones")


class BadCellError(InputError):
    def __init__(self, sample: int, column: str, value: object, problem: str) -> None:
        super().__init__(f"column {column!r}: {str(value)[:40]!r} {problem}")
        self.sample = sample


class IdParser:
    """Converts a column batch by batch, and counts what notes and warnings need.

    With a height, IDs are folded into it. `separator` splits cells: None detects lists, and ""
    never splits. Likewise, a `drop_suffix` of None detects weights and labels after the IDs. Empty
    cells, nulls and `padding_id` give no lookup, nor does -1 if it `prunes`.
    """

    def __init__(
        self,
        column: str,
        *,
        height: int | None = None,
        padding_id: str | None = None,
        separator: str | None = None,
        hexadecimal: bool = False,
        prunes: bool = False,
        drop_suffix: bool | None = False,
    ) -> None:
        self.column = column
        self.lookups = 0
        self.met = dict.fromkeys(_COUNTED, 0)
        self.suffix: Suffix | None = None
        self.split_cell = ""  # the first that was taken for a list
        self.whole_cell: tuple[str, str] | None = None  # a mark, and a cell that it may divide
        self._known = set("" if drop_suffix is None else ":-")  # marks that divide no lists
        self._drop_suffix, self._separator = drop_suffix, separator
        self.multi_hot = self._printed = False
        self._suspects = dict.fromkeys(_PADDING_SUSPECTS, 0)
        self._knows_padding = prunes or padding_id is not None
        padding = [] if padding_id is None else _id_of(padding_id)
        mark = (separator or "").encode(errors="surrogateescape")
        self._wide_mark, mark = (mark, _STAND_IN) if len(mark) > 1 else (b"", mark)
        self._rules = cells.Rules(
            height=height or 0,
            separator=mark[0] if mark else cells.NO_SEPARATOR if separator == "" else cells.DETECT,
            hexadecimal=hexadecimal,
            has_padding=bool(padding),
            padding=padding[0] if padding else 0,
            prunes=prunes,
            suffix_mark=0,
            new_marks=0 if separator == "" and drop_suffix is False else cells.ALL_MARKS,
        )

    def parse(self, column: Any) -> Feature:
        try:
            values, sample_of, nested = flatten(column)
        except pa.ArrowNotImplementedError as error:
            raise BadCellError(0, self.column, column.type, "is no type of IDs") from error
        try:
            if isinstance(values, Text):
                feature = self._from_text(values, nested)
            else:
                feature = self._from_numbers(values)
        except BadCellError as error:
            error.sample = error.sample if sample_of is None else int(sample_of[error.sample])
            raise
        if sample_of is not None:
            inner = feature.sample_of
            feature = Feature(feature.ids, sample_of if inner is None else sample_of[inner])
        self.lookups += len(feature.ids)
        self.multi_hot |= nested or self.met["lists"] > 0
        if self.multi_hot and not self._knows_padding:
            for suspect in self._suspects:
                self._suspects[suspect] += int(np.count_nonzero(feature.ids == suspect))
        return feature

    def check_lists(self) -> None:
        """Call at the end: only the whole column can show that its commas separate IDs."""
        if 0 < self.met["doubtful_lists"] == self.met["lists"]:
            raise InputError(
                f"column {self.column!r}: cells such as 1,234 may be numbers or lists; "
                "give --list-separator, or --list-separator none to keep cells whole"
            )

    def has_stray_text(self) -> bool:
        return 0 < self.met["texts"] <= min(3, self.lookups // 3)

    def likely_padding(self) -> int | None:
        """An ID that fills lists, or -1 if it is the only negative one: hashes have all kinds."""
        if self._knows_padding:
            return None
        suspect, count = max(self._suspects.items(), key=lambda item: item[1])
        if count > max(0.3 * self.lookups, 1):
            return suspect
        return -1 if 0 < self.met["minus_ones"] == self.met["negatives"] else None

    def _from_text(self, written: Text, nested: bool) -> Feature:
        text, marked = self._rewritten(written), []
        room = cell_count = len(text.offsets) - 1
        while True:
            rules = self._rules
            if nested and rules.separator == cells.DETECT:
                rules = rules._replace(separator=cells.NO_SEPARATOR)
            ids, sample_of = np.empty(room, np.int64), np.empty(room, np.int64)
            tally = scalars("fault", "cell", "marks", *_COUNTED)[0]
            count = cells.parse_cells(text.data, text.offsets, rules, ids, sample_of, tally)
            fault, cell, lists = (int(tally[name]) for name in ("fault", "cell", "lists"))
            if count < 0:
                room = int(text.offsets[-1] - text.offsets[0])
            elif fault != cells.NEW_MARK:
                break
            elif self._separator != "" and not self._printed and _PRINTED.match(text.cell(cell)):
                self._printed = True
                text = self._rewritten(written)
            else:
                self._meet_marks(int(tally["marks"]), text, cell, nested)
                marked.append(cell)
        if fault:
            raise BadCellError(cell, self.column, written.cell(cell), _FAULTS[fault])
        if rules.separator == cells.DETECT:
            self._known |= set(":-" if rules.suffix_mark else "")
            while marked and not self.whole_cell:
                at = marked.pop(0)
                self.whole_cell = find_list_mark(text, at, lists > 0, self._known, self.lookups > 0)
                self._known |= set(text.cell(at))
            if lists and not self.split_cell:
                twice = sample_of[1:count][np.diff(sample_of[:count]) == 0]
                self.split_cell = text.cell(twice[0]).strip() if len(twice) else ""
        self.met = {name: before + int(tally[name]) for name, before in self.met.items()}
        one_each = count == cell_count and not lists and rules.separator < 0
        return Feature(ids[:count], None if one_each else sample_of[:count])

    def _rewritten(self, text: Text) -> Text:
        text = text.replaced(_PRINTED_CALLS, b"") if self._printed else text
        return text.replaced(self._wide_mark, _STAND_IN) if self._wide_mark else text

    def _meet_marks(self, marks: int, text: Text, at: int, nested: bool) -> None:
        """No earlier ID has them, so what they turn out to mean changes none that was read."""
        cell, rules = text.cell(at), self._rules
        if self._separator != "" and _ABRIDGED.match(cell):
            raise BadCellError(at, self.column, cell, "was abridged in printing; save every ID")
        if self._drop_suffix is not False and not self.suffix and marks & cells.SUFFIX_MARKS:
            self.suffix = find_suffix(text, at, nested, self._drop_suffix, self._separator)
        mark = ord(self.suffix.mark) if self.suffix and self.suffix.dropped else 0
        self._rules = rules._replace(suffix_mark=mark, new_marks=rules.new_marks & ~marks)

    def _from_numbers(self, values: Array) -> Feature:
        if values.dtype.kind not in "iufb" and len(values):
            raise BadCellError(0, self.column, values[0], f"is a {values.dtype}, not an ID")
        feature = self._from_floats(values) if values.dtype.kind == "f" else Feature(values, None)
        unsigned = feature.ids.dtype.kind == "u" and feature.ids.itemsize == 8
        feature = Feature(np.ascontiguousarray(feature.ids, np.int64), feature.sample_of)
        highest = int(feature.ids.view(np.uint64).max(initial=0))  # a negative ID is huge here
        if unsigned and highest >= 2**63:
            # Through text, so that such an ID is the same row in every format.
            return self._from_text(digits_of(feature.ids), False)
        rules = self._rules
        if rules.has_padding:
            feature = self._without(feature, rules.padding)
        if highest < (rules.height or 2**63):
            return feature
        if rules.prunes:
            feature = self._without(feature, -1)
        else:
            self.met["negatives"] += int(np.count_nonzero(feature.ids < 0))
            self.met["minus_ones"] += int(np.count_nonzero(feature.ids == -1))
        if rules.height:
            ids, outside = feature.ids.copy(), feature.ids.view(np.uint64) >= rules.height
            self.met["folded"] += int(np.count_nonzero(outside))
            ids[outside] %= rules.height
            return Feature(ids, feature.sample_of)
        return feature

    def _without(self, feature: Feature, unwanted: int) -> Feature:
        kept = feature.where(feature.ids != unwanted)
        self.met["skipped"] += len(feature.ids) - len(kept.ids)
        return kept

    def _from_floats(self, values: Array) -> Feature:
        present = ~np.isnan(values)
        for wrong, problem in (
            (values != np.rint(values), _FAULTS[cells.FRACTION]),
            (
                np.abs(values) > np.float64(2**53),
                "is a float too large to have kept all its digits",
            ),
        ):
            if (wrong & present).any():
                at = int((wrong & present).argmax())
                raise BadCellError(at, self.column, values[at], problem)
        return Feature(values, None).where(present)


def _id_of(written: str) -> list[int]:
    try:
        ids = IdParser("--padding-id", separator="").parse(np.array([written])).ids
    except BadCellError as error:
        raise InputError(f"--padding-id {written!r} is not an ID") from error
    return list(map(int, ids))


def labels_of(name: str, column: Any, samples: int) -> Array:
    """One int64 for each sample, equal where the cells are. Times count as their ticks."""
    values, sample_of, _ = flatten(column)
    if not isinstance(values, Text) and values.dtype.kind in "Mm":
        feature = Feature(values.view(np.int64), sample_of)
    else:
        feature = IdParser(name, separator="").parse(column)
    if feature.sample_of is not None:
        wrong = np.bincount(feature.sample_of, minlength=samples) != 1
        if wrong.any():
            raise BadCellError(int(wrong.argmax()), name, "", "is not one value, as it must be")
    return feature.ids
