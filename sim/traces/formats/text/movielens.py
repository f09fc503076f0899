"""MovieLens ratings without a header: `u.data` with tabs, or `ratings.dat` with `::`."""

import re
from pathlib import Path

from sim.traces.formats.sheet import Sheet
from sim.traces.formats.text.sniffing import head_lines
from sim.traces.formats.text.streaming import known_sheet
from sim.traces.options import ReadOptions
from ssdcache.errors import InputError

_NOT_IDS = {"rating": "ratings", "timestamp": "times"}
_LINE = re.compile(r"\d+(::|[\t,; ])\d+\1[0-5](?:\.[05])?\1(?:[789]|1\d)\d{8}\s*")


def fits(path: Path, options: ReadOptions) -> bool:
    return _delimiter(path, options) is not None


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    delimiter = _delimiter(path, options)
    if delimiter is None:
        raise InputError("it is not MovieLens: a user, a movie, a rating and a time on each line")
    names = ["userId", "movieId", *_NOT_IDS]
    return known_sheet(path, options, "MovieLens ratings", delimiter, names, _NOT_IDS)


def _delimiter(path: Path, options: ReadOptions) -> str | None:
    lines = [line for line in head_lines(path, options.encoding) if line.strip(" \t\n,;:")]
    matches = [_LINE.fullmatch(line) for line in lines]
    return matches[0][1] if matches and matches[0] and all(matches) else None
