"""Tells from their first lines libsvm, libffm, slots, and users with their items."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

from sim.options import ReadOptions
from sim.traces.formats.files import natural_key
from sim.traces.formats.text.lines import head_lines
from sim.traces.formats.text.pairs import CLOCK, DECIMAL, seconds_are_ids
from sim.traces.formats.text.words import (
    KEYED,
    QUERY_KEYS,
    Lines,
    filled,
    has_digit,
    keyed_blanks,
    leading_words,
    split_head,
)

# In fewer lines, first words could rise or differ by chance.
ENOUGH_LINES = 8
_PLAIN = re.compile(r"[\w-]+:?")
_ENDS_IN_A_DATE = re.compile(r"\d([-/.])\d\d?\1\d+$")


def word_format(path: Path, options: ReadOptions) -> str | None:
    """The format that the first lines show, if it is one of words."""
    if options.header or options.delimiter == "" or options.list_separator in (" ", "\t", ":"):
        return None
    head = head_lines(path, options.encoding)
    titles, lines = split_head(head)
    asked = {str(name).lower() for name in options.columns or () if not str(name).isdigit()}
    # Such a line heads the columns of a table, or its only column.
    if any(len(title) == 1 or asked & set(map(str.lower, title)) for title in titles[-1:]) or (
        titles and "\t" in head[0]
    ):
        return None
    # Tabs between several plain words and spaces between the rest make a table with lists.
    is_table = any(re.search(r"\t[^:]*\t.*\S \S", line[:1000]) for line in head[:5])
    if options.delimiter in (None, " ", "\t") and not is_table and _is_keyed(lines):
        return keyed_format(lines)
    if blanks := keyed_blanks(head, options):
        titles, lines = split_head(head, blanks)
        # With as many in each line, they are the cells of a table.
        if not titles and len(set(map(len, lines))) > 1 and _is_keyed(lines):
            return keyed_format(lines)
    return "user-items" if _is_user_items(head, options) else None


def keyed_format(lines: Lines) -> str:
    pairs = pairs_of(lines)
    if all(len(pair) == 3 for pair in pairs):
        return "libffm"
    names = Counter(
        key for line in lines for key in {pair[0] for pair in pairs_of([line])} if not key.isdigit()
    )
    has_slot = max(names.values(), default=0) > 0.9 * len(lines)
    has_weights = any(len(pair) == 3 for pair in pairs)
    if has_slot or has_weights or _repeats_keys(lines) or seconds_are_ids(pairs):
        return "slots"
    return "libsvm"


def pairs_of(lines: Lines) -> Lines:
    split = (word.split(":") for line in lines for word in line if ":" in word)
    return [parts for parts in split if parts[0] not in QUERY_KEYS]


def counts_up(words: list[str]) -> bool:
    """By one or, over enough lines, by any steps."""
    keys = list(map(natural_key, words))
    if len(keys) < 3 or not all(len(key) == 3 for key in keys):
        return False
    rises = [later[1] - earlier[1] for earlier, later in pairwise(keys)]
    return min(rises) > 0 and (max(rises) == 1 or len(keys) >= ENOUGH_LINES)


def _repeats_keys(lines: Lines) -> bool:
    """A slot may have many IDs in a line, but an index has one value."""
    own = [{(pair[0], pair[1]) for pair in pairs_of([line])} for line in lines]
    return sum(len(dict(pairs)) for pairs in own) < 0.8 * sum(map(len, own))


def _is_keyed(lines: Lines) -> bool:
    """Whether lines have any plain words first, and then words such as `3:1`."""
    tails = [line[len(leading_words(line)) :] for line in lines]
    words = [word for tail in tails for word in tail]
    if 2 * sum(map(bool, tails)) <= len(lines) or all(map(CLOCK.fullmatch, words)):
        return False
    if _ENDS_IN_A_DATE.search(" ".join(leading_words(lines[0]))[-20:]):  # its time of day follows
        return False
    # A few faulty words must not turn the file into a table: the reader will point them out.
    for some in (words, [word for tail in tails for word in tail[:1] + tail[-1:]]):
        if sum(bool(KEYED.fullmatch(word)) for word in some) < 0.9 * len(some):
            return False
    # One such word to a line is more often an ID with a prefix, such as user:17.
    return max(map(len, tails)) > 1 or (
        all(len(line) == 2 and DECIMAL.fullmatch(line[0]) for line in lines)
        and all(DECIMAL.fullmatch(part) for word in words for part in word.split(":"))
    )


def _is_user_items(head: list[str], options: ReadOptions) -> bool:
    lines = split_head(head, ",;")[1]
    if not all(_PLAIN.fullmatch(word) for line in lines for word in line[:100]):
        return False
    written = [line.strip(" ") for line in filled(head, ",;")][-len(lines) :]
    marks = [mark for mark in " \t,;" if any(mark in line for line in written)]
    if (
        len(marks) != 1
        or options.delimiter not in (None, *marks)
        or options.list_separator in marks
    ):
        return False
    widths = {len(line) for line in lines}
    # Other marks than spaces make tables too, in which a cell may be empty or a row damaged.
    if marks != [" "] and (len(widths) < 3 or len({line.count(marks[0]) for line in written}) < 3):
        return False
    firsts = [line[0] for line in lines]
    prefixes = {natural_key(word)[0] for word in firsts}
    stand_apart = len(prefixes) == 1 and not any(
        natural_key(word)[0] in prefixes for line in lines for word in line[1:3]
    )
    has_digits = all(has_digit(line[-1]) for line in lines)
    return len(widths) > 1 and has_digits and (counts_up(firsts) or stand_apart)
