"""MovieLens ratings without a header: `u.data` with tabs, or `ratings.dat` with `::`."""

import re
from pathlib import Path

from sim.options import ReadOptions
from sim.traces.formats.sheet import Sheet
from sim.traces.formats.text.lines import head_lines
from sim.traces.formats.text.streaming import known_sheet
from ssdcache.errors import InputError

_NOT_IDS = {"rating": "ratings", "timestamp": "times"}
_LINE = re.compile(r"\d+(::|[\t,; ])\d+\1[0-5](?:\.[05])?\1(?:[789]|1\d)\d{8}\s*")


def open_sheet(path: Path, options: ReadOptions) -> Sheet:
    if sheet := recognise(path, head_lines(path, options.encoding), options):
        return sheet
    raise InputError("it is not MovieLens: a user, a movie, a rating and a time on each line")


def recognise(path: Path, head: list[str], options: ReadOptions) -> Sheet | None:
    matches = [_LINE.fullmatch(line) for line in head if line.strip(" \t\n,;:")]
    if not (matches and matches[0] and all(matches)):
        return None
    names = ["userId", "movieId", *_NOT_IDS]
    return known_sheet(path, options, "MovieLens ratings", matches[0][1], names, _NOT_IDS)
