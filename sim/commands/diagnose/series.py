"""Sorts a log's lines into windows, and the windows into a series for each cache.

Only UVM's lines name their cache. The SSD class names it in a few of a window's lines, and this
library in none, so there a line belongs to the first cache that has not yet had its event.
"""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from sim.commands.diagnose.lines import Built, Line, Writer, rank_in, seconds_in, writer_of
from sim.results.diagnosis import LIBRARY, UVM
from ssdcache.arrays import Array

Values = dict[str, float]
# FBGEMM logs these when the GPU has finished, which can be a whole window later.
_TIMERS = {"prefetch_duration_ms", "stall_ms"}
_NEEDED = ("unique_indices", "unique_misses")
_MOST_ALIKE = 256  # caches of one process that no line tells apart
_TBES_IN_A_RANK = 1024
_RANKS_APART_SECONDS = 10  # at most, by their clocks


@dataclass(eq=False)
class Series:
    """Windows with rising steps, of one cache in one file."""

    stack: str
    file: Path
    writer: Writer
    cache: str
    tables: str
    begins: int  # among the log's lines
    ends: int = 0
    rank: int | None = None
    rank_is_global: bool = False
    columns: dict[str, "array[float]"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns.get("step", ()))

    def __getitem__(self, name: str) -> Array:
        return np.frombuffer(self.columns.get(name) or np.full(len(self), np.nan))

    def last(self, name: str) -> float:
        return self.columns[name][-1] if name in self.columns else math.nan

    def append(self, values: Values) -> None:
        self.add_columns(values)
        for name, column in self.columns.items():
            column.append(values.get(name, math.nan))

    def add_columns(self, names: Iterable[str]) -> None:
        for name in [name for name in names if name not in self.columns]:
            self.columns[name] = array("d", [math.nan]) * len(self)


@dataclass
class _Source:
    """The lines that have one writer and one cache's name, if any."""

    start: "partial[Series]"
    pending: list[Values] = field(default_factory=list)  # windows that end at one step
    previous: tuple[int, Values] | None = None
    most_figures: int = 0
    series: deque[Series] = field(default_factory=lambda: deque(maxlen=_MOST_ALIKE))


class LogFile:
    """Takes one file's lines in their order."""

    def __init__(self, path: Path) -> None:
        self.lines = self.cut_windows = 0
        self.ranks = 1  # at least, to judge by the caches that were built
        self.path = path
        self._sources: dict[tuple[str, Writer, str, str], _Source] = {}
        self._built: dict[tuple[Writer, str | None], Values] = {}
        self._counted: list[Series] = []
        self._timed: list[Series] = []

    def add(self, line: Line | Built) -> None:
        if isinstance(line, Built):
            writer = writer_of(line.context)
            self.ranks = max(self.ranks, 1 + (_rank_in_number(line.cache or "") or 0))
            self._built[writer, line.cache] = line.values or self._built.pop((writer, None), {})
            return
        self.lines += 1
        if not line.values:
            return
        timer = "" if line.stack == LIBRARY else "".join(_TIMERS.intersection(line.values))
        key = line.stack, writer_of(line.context), line.cache, timer
        if not (source := self._sources.get(key)):
            source = _Source(partial(Series, line.stack, self.path, *key[1:3], line.tables))
            self._sources[key] = source
        if source.previous == (line.step, line.values):  # a logger with two handlers
            return
        source.previous = line.step, dict(line.values)
        if not timer:
            self._to_window(source, line)
        elif line.step:  # the first prefetch also loads kernels
            self._to_series(source, line.values | {"step": line.step}, self._timed)

    def finish(self) -> list[Series]:
        for source in self._sources.values():
            self._close(source, source.pending)
        series = [*self._counted, *_timed_alone(self._counted, self._timed)]
        per_host = 1 + max((each.writer.local_rank or 0 for each in series), default=0)
        for each in series:
            each.rank, each.rank_is_global = _rank_of(each, per_host)
        return series

    def _to_window(self, source: _Source, line: Line) -> None:
        values, pending = line.values, source.pending
        if pending and (pending[0]["step"] != line.step or len(pending) >= _MOST_ALIKE):
            self._close(source, pending)
        # This library's lines end in a number, which may have lost digits.
        if (line.unfinished and source.series) or (
            not line.is_event and len(values) < source.most_figures
        ):
            del values[list(values)[-2]]
            if len(values) == 1:
                return
        source.most_figures = max(source.most_figures, 0 if line.is_event else len(values))
        name, number = next(iter(values)), values.get("tbe_number")
        fitting = (
            each for each in pending if number is None or each.get("tbe_number", number) == number
        )
        window = next((each for each in fitting if name not in each or name == "tbe_number"), None)
        if window is None or not line.is_event:
            if line.stack != LIBRARY:  # whose caches each log on a thread of their own
                self._close(source, [each for each in pending if _has_counts(each)])
            window = {"step": line.step, "line": self.lines}
            if (seconds := seconds_in(line.context)) is not None:
                window["seconds"] = seconds
            source.pending.append(window)
        window |= values

    def _close(self, source: _Source, windows: list[Values]) -> None:
        for window in windows:
            if _has_counts(window):
                self._to_series(source, window, self._counted)
            elif {"calls", "calls_bytes", "requested_indices"} & window.keys():
                self.cut_windows += 1
        source.pending[:] = [each for each in source.pending if each not in windows]

    def _to_series(self, source: _Source, window: Values, kept: list[Series]) -> None:
        number = f"{window.pop('tbe_number'):.0f}" if "tbe_number" in window else ""
        line = int(window.pop("line", self.lines))
        earlier = [
            each
            for each in source.series
            if each.last("step") < window["step"] and (not number or each.cache in ("", number))
        ]
        # A series that ended before another began is of the job before a restart.
        restart = max((each.begins for each in earlier if len(each) > 1), default=0)
        series = min(
            earlier,
            key=lambda each: (
                bool(number) and not each.cache,
                _unlikeness(each, window),
                -each.last("step"),
                each.ends < restart,
            ),
            default=None,
        )
        if series is None:
            series = source.start(begins=line)
            source.series.append(series)
            kept.append(series)
        series.cache, series.ends = series.cache or number, line
        series.append(window | self._built.get((series.writer, series.cache), {}))


def by_cache(series: list[Series]) -> Iterator[list[Series]]:
    """Joins the series of a log that was rotated, or of a job that was restarted."""
    alike: defaultdict[object, list[list[Series]]] = defaultdict(list)
    for each in _without_copies(series):
        # A UVM cache has a new name after each restart.
        caches = alike[each.stack, each.rank, each.tables if each.stack == UVM else each.cache]
        if own := next((own for own in caches[-_MOST_ALIKE:] if _follows(each, own[-1])), None):
            own.append(each)
        else:
            caches.append([each])
    for own in (own for caches in alike.values() for own in caches):
        by_step = sorted(own, key=lambda each: each["step"][0])
        rotated = (np.diff(np.concatenate([each["step"] for each in by_step])) > 0).all()
        yield by_step if rotated else own


def _has_counts(window: Values) -> bool:
    return all({name, f"{name}_bytes"} & window.keys() for name in _NEEDED)


def _unlikeness(series: Series, window: Values) -> int:
    """Caches differ in their lookups, which hardly change from one window to the next."""
    name = "requested_indices"
    apart = abs(math.log((series.last(name) + 1) / (window.get(name, math.nan) + 1)))
    return 0 if math.isnan(apart) else int(5 * apart)


def _timed_alone(counted: list[Series], timed: list[Series]) -> Iterator[Series]:
    """Puts each timer's samples beside their counts, and yields those of ranks that have none."""

    def owner(series: Series) -> object:
        return (series.writer.rank, series.cache) if series.stack == UVM else series.writer

    owned: defaultdict[object, list[Series]] = defaultdict(list)
    for each in counted:
        owned[each.stack, owner(each)].append(each)
    counts_uvm = any(each.stack == UVM for each in counted)
    for timer in timed:
        [name] = _TIMERS.intersection(timer.columns)
        own = owned[timer.stack, owner(timer)]
        for each in own[-_MOST_ALIKE:]:
            steps, at, ours = np.intersect1d(each["step"], timer["step"], return_indices=True)
            if len(steps) and np.isnan(each[name][at]).all():
                each.add_columns([name])
                each[name][at] = timer[name][ours]
                break
        # Where other UVM tables are counted, these have no cache.
        if not own and not (timer.stack == UVM and counts_uvm):
            own.append(timer)
            yield timer


def _rank_of(series: Series, per_host: int) -> tuple[int | None, bool]:
    rank, task, local_rank, _ = series.writer
    in_number = None if series.stack == UVM else _rank_in_number(series.cache)
    if rank is not None or in_number:
        return in_number if rank is None else rank, True
    if local_rank is not None:
        return (task or 0) * per_host + local_rank, task is not None
    for found in (task, rank_in(series.file.name), rank_in(series.file.parent.name), in_number):
        if found is not None:
            return found, True
    return None, False


def _rank_in_number(cache: str) -> int | None:
    return int(cache) // _TBES_IN_A_RANK if cache.isdecimal() and len(cache) < 16 else None


def _without_copies(series: list[Series]) -> Iterator[Series]:
    """The same lines may reach us by two handlers or in two files, and not always with a rank."""
    seen: defaultdict[object, list[Series]] = defaultdict(list)
    copies = set()
    for each in sorted(series, key=lambda each: each.rank is None):
        names = "step", "unique_misses", "unique_misses_bytes", "prefetch_duration_ms"
        same = seen[each.stack, each.cache, hash(b"".join(each[n].tobytes() for n in names))]
        if any(
            each.rank in (None, other.rank)
            and (each.file, each.writer) != (other.file, other.writer)
            for other in same[:_MOST_ALIKE]
        ):
            copies.add(each)
        else:
            same.append(each)
    return (each for each in series if each not in copies)


def _follows(series: Series, earlier: Series) -> bool:
    apart = series["step"][0] > earlier.last("step") or series.last("step") < earlier["step"][0]
    if apart and series.file != earlier.file and series.cache == earlier.cache:
        return True
    began, ended = earlier["seconds"][0], earlier.last("seconds")
    if began <= series["seconds"][0] < ended - 1:
        return False
    if series.file != earlier.file:
        return series.rank_is_global or began + _RANKS_APART_SECONDS < ended < series["seconds"][0]
    is_named = bool(series.cache) and series.cache == earlier.cache
    return series.begins > earlier.ends and (len(earlier) > 1 or is_named)
