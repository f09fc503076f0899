"""Labels and then words with colons: `index:value`, `field:index:value` or `slot:id`.

libsvm's indices are one table. In the other two, the part before the first colon names the table.
"""

from collections.abc import Generator, Iterator
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sim.options import ReadOptions
from sim.tables import check_table_count
from sim.traces.formats.files import errors_naming, natural_key
from sim.traces.formats.nested import as_numpy
from sim.traces.formats.sheet import Batch, Input, Sheet, batch_slices, guess_warning
from sim.traces.formats.text import word_forms, words
from sim.traces.formats.text.lines import head_lines
from sim.traces.formats.text.pairs import DECIMAL, is_fraction
from ssdcache.arrays import Array
from ssdcache.errors import InputError
from ssdcache.recorder import as_arrow

_READ_AS = {"libsvm": "index:value", "libffm": "field:index:value", "slots": "slot:id"}


class _Layout(NamedTuple):
    form: str
    leading: list[str]  # the columns of the plain words that begin a line
    fields: list[str]


class _Words(NamedTuple):
    """The words of some lines, cut at their colons. Word i begins with `parts[firsts[i]]`."""

    parts: Any
    firsts: Array
    colons: Array
    line_of: Array


def open_sheets(paths: list[Path], options: ReadOptions) -> list[Input]:
    """Fields are gathered from every line of every file, so that a rare one is not lost."""
    with errors_naming(paths[0]):
        head = head_lines(paths[0], options.encoding)
    blanks, skipped, lines = _start(head, options)
    form = (options.format or word_forms.keyed_format(lines)).strip().lower()
    fields = {"index"} if form == "libsvm" else set()
    for path in () if fields else paths:
        with errors_naming(path):
            for split in map(_split, _lines(path, options)):
                keys = split.parts.take(as_arrow(split.firsts[split.colons > 0]))
                fields.update(pc.unique(keys).to_pylist())
                check_table_count(len(fields))
    starts = [words.leading_words(line) for line in lines if ":" in line[-1]]
    leading = [f"word_{at + 1}" for at in range(max(map(len, starts), default=1))]
    are_labels = [_are_labels([s[at] for s in starts if s[at:]]) for at in range(len(leading))]
    if are_labels == [True] and "label" not in fields:
        leading = ["label"]
    labels = dict.fromkeys(compress(leading, are_labels), "labels")
    layout = _Layout(form, leading, sorted(fields - set(words.QUERY_KEYS), key=natural_key))

    def sheet_of(path: Path) -> Sheet:
        return Sheet(
            names=[*layout.leading, *layout.fields],
            read=partial(_read, path, options, layout),
            not_ids=labels,
            all_ids=form != "slots",
            list_separators=dict.fromkeys(layout.fields if form == "slots" else (), ","),
            notes=[f"words as {_READ_AS[form]}"],
            lines=words.filled(head, blanks)[skipped:],
            warnings=[] if options.format else [_guess(form, lines, labels)],
        )

    return [Input(form, str(path), partial(sheet_of, path), path) for path in paths]


def _are_labels(values: list[str]) -> bool:
    """Numbers are, unless they count the lines as users do."""
    numbers = all(DECIMAL.fullmatch(part) for value in values for part in value.split(","))
    enough = len(values) >= word_forms.ENOUGH_LINES // 2
    return numbers and not (enough and word_forms.counts_up(values))


def _guess(form: str, lines: words.Lines, labels: dict[str, str]) -> str:
    choices = {f"--format {form}": "to confirm it"}
    if all(len(pair) == 2 for pair in word_forms.pairs_of(lines)):
        other = "slots" if form == "libsvm" else "libsvm"
        choices[f"--format {other}"] = f"if they are {_READ_AS[other]}"
    if labels and not any(is_fraction(line[0]) for line in lines):
        choices[f"--format {form} --columns '*'"] = "if the first words are IDs, and not labels"
    return guess_warning(f"That its words are {_READ_AS[form]} is a guess", choices)


def _lines(path: Path, options: ReadOptions) -> Iterator[Any]:
    blanks, skipped, _ = _start(head_lines(path, options.encoding), options)
    return words.split_lines(path, options.encoding, skipped, blanks)


def _start(head: list[str], options: ReadOptions) -> tuple[str, int, words.Lines]:
    """What else separates words, how many lines are no samples, and the words below any titles."""
    blanks = words.keyed_blanks(head, options)
    titles, lines = words.split_head(head, blanks)
    plain = [len(words.leading_words(line)) for line in lines]
    # Some collections begin with a line of counts, which is longer than a lone label.
    is_counts = len(lines) > 1 and len(lines[0]) == plain[0] > max(plain[1:]) > 0
    return blanks, len(titles) + is_counts if options.header is None else int(options.header), lines


def _split(lines: Any) -> _Words:
    pieces = pc.split_pattern(lines.flatten(), ":")
    bounds = as_numpy(pieces.offsets)
    line_of = np.repeat(np.arange(len(lines)), as_numpy(pc.list_value_length(lines)))
    return _Words(pieces.values, bounds[:-1], np.diff(bounds) - 1, line_of)


def _read(
    path: Path, options: ReadOptions, layout: _Layout, positions: list[int]
) -> Generator[Batch, None, None]:
    before = 0
    for piece in _lines(path, options):
        for part in batch_slices(len(piece), len(positions)):
            lines = piece[part]
            yield Batch(len(lines), _columns(lines, layout, positions, before))
            before += len(lines)


def _columns(lines: Any, layout: _Layout, positions: list[int], before: int) -> list[Any]:
    parts, firsts, colons, line_of = _split(lines)
    bounds, leading = as_numpy(lines.offsets), len(layout.leading)
    # A plain word's column is its place in the line.
    column_of = np.arange(len(firsts)) + bounds[0] - bounds[line_of]
    keyed, is_libsvm = colons > 0, layout.form == "libsvm"
    if (wrong := np.where(keyed, colons > (1 if is_libsvm else 2), column_of >= leading)).any():
        at = int(wrong.argmax())
        word = lines.flatten()[at].as_py()
        raise InputError(
            f"data row {before + line_of[at] + 1:,} has the word {word[:40]!r}, "
            f"which is not {_READ_AS[layout.form]}; mend the line, or give another --format"
        )
    keys = parts.take(as_arrow(firsts[keyed]))
    if is_libsvm:
        is_query = pc.match_substring_regex(keys, f"^({'|'.join(words.QUERY_KEYS)})$")
        column_of[keyed] = np.where(as_numpy(is_query.cast(pa.uint8())), -1, leading)
    else:
        coded = keys.dictionary_encode()
        known = {field: leading + at for at, field in enumerate(layout.fields)}
        places = np.array([known.get(key, -1) for key in coded.dictionary.to_pylist()], np.int64)
        column_of[keyed] = places[as_numpy(coded.indices)]
    id_at = firsts if is_libsvm else firsts + keyed
    order = np.argsort(column_of, kind="stable")
    cuts = np.searchsorted(column_of[order], np.arange(leading + len(layout.fields) + 1))
    columns = []
    for position in positions:
        own = order[cuts[position] : cuts[position + 1]]
        columns.append(_by_line(parts.take(as_arrow(id_at[own])), line_of[own], len(lines)))
    return columns


def _by_line(ids: Any, line_of: Array, lines: int) -> Any:
    """A list for each line or, where none has two IDs, a plain column with gaps."""
    offsets = np.searchsorted(line_of, np.arange(lines + 1))
    lengths = np.diff(offsets)
    if lengths.max() > 1:
        return pa.LargeListArray.from_arrays(as_arrow(offsets), ids)
    buffers = [np.packbits(lengths > 0, bitorder="little"), offsets]
    return ids.take(pa.Array.from_buffers(pa.int64(), lines, list(map(pa.py_buffer, buffers))))
