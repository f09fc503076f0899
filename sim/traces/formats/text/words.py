"""Splits text whose lines are any number of words, and have no columns."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sim.options import ReadOptions
from sim.traces.formats.nested import as_numpy, strings_of
from sim.traces.formats.text.lines import MAX_LINE_BYTES, open_text
from sim.traces.formats.text.pairs import DECIMAL
from ssdcache.errors import InputError
from ssdcache.recorder import as_arrow

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N")
KEYED = re.compile(rf"[\w.+/-]+:[\w.,+-]*(:{DECIMAL.pattern})?")
# Keys of libsvm that are no index.
QUERY_KEYS = ("qid", "cost")
_COMMENT = re.compile(r"(?<!\S)#.*")
_MOST_TITLES = 3
_PIECE_CHARACTERS = 2**22  # small, as its words take many times its memory

Lines = list[list[str]]


def keyed_blanks(head: list[str], options: ReadOptions) -> str:
    """What separates words with colons, besides spaces. Among spaces, a comma makes a list."""
    if options.delimiter is not None:
        return options.delimiter.strip()
    return "" if any(len(line.split(maxsplit=1)) > 1 for line in head) else ","


def split_head(head: list[str], blanks: str = "") -> tuple[Lines, Lines]:
    """The words of any titles or header, and of the lines below. `blanks` also separate words."""
    lines = [words for line in head if (words := cleaned(line, blanks).split())]
    titles = list(takewhile(_is_title, lines))
    if len(titles) > min(_MOST_TITLES, len(lines) - 1) or any(map(_is_title, lines[len(titles) :])):
        titles = []
    return titles, lines[len(titles) :]


def filled(head: list[str], blanks: str) -> list[str]:
    return [line.rstrip("\n") for line in head if cleaned(line, blanks).strip()]


def split_lines(path: Path, encoding: str | None, titles: int, blanks: str) -> Iterator[Any]:
    """Arrow lists of each line's words. Comments and empty lines are dropped."""
    with open_text(path, encoding) as file:
        while piece := file.read(_PIECE_CHARACTERS):
            if len(rest := file.readline(MAX_LINE_BYTES)) == MAX_LINE_BYTES:
                raise InputError(f"a line is longer than {MAX_LINE_BYTES:,} characters")
            text = strings_of(cleaned(piece + rest, blanks))
            lines = pc.ascii_trim_whitespace(pc.split_pattern(text, "\n").values)
            kept = np.flatnonzero(as_numpy(pc.binary_length(lines)))
            if len(kept) > titles:
                yield pc.ascii_split_whitespace(lines.take(as_arrow(kept[titles:])))
            titles = max(titles - len(kept), 0)


def leading_words(line: list[str]) -> list[str]:
    return list(takewhile(lambda word: ":" not in word, line))


def has_digit(word: str) -> bool:
    return bool(re.search(r"\d", word))


def cleaned(text: str, blanks: str) -> str:
    for blank in blanks:
        text = text.replace(blank, " ")
    return _COMMENT.sub("", text) if "#" in text else text


def _is_title(words: list[str]) -> bool:
    wordy = not has_digit(words[0]) and 2 * sum(map(has_digit, words)) < len(words)
    return wordy and not any(map(KEYED.fullmatch, words))
