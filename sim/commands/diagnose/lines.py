"""Finds the statistics among a log's lines, and reads from a logger's prefix who wrote them."""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sim.config.cache import WAYS
from sim.results.diagnosis import FIGURES, LIBRARY, SSD, UVM
from sim.traces.formats.files import open_bytes

COUNTS = (
    *("calls", "requested_indices", "unique_indices", "unique_misses"),
    *("conflict_unique_misses", "conflict_misses"),
)
_LONGEST_LINE = 2**20  # a longer one is read in pieces
_OWN_NAMES = {*FIGURES, "row_bytes", "cache_rows", "l2_lookups", "l2_hits"}
# Each event's name here. Those in microseconds end in `_us`, whatever unit their line claims.
_EVENTS = {
    **{f"ssd_tbe.prefetch.cache_stats.num_{name}": name for name in COUNTS},
    **{f"ssd_tbe.prefetch.cache_stats_by_data_size.num_{name}": f"{name}_bytes" for name in COUNTS},
    "tbe.prefetch_duration_us": "prefetch_duration_ms",
    "ssd.io_duration.read_us": "io_read_ms",
    "ssd.io_duration.write.fwd_rocksdb_read_us": "io_l2_write_ms",
    "ssd.io_duration.write.fwd_l1_eviction_us": "io_l1_write_ms",
    "ssd.io_duration.write.bwd_l1_cnflct_miss_write_back_us": "io_pad_write_ms",
    "ssd.mem_usage.memtable": "memtable_bytes",
    "ssd.mem_usage.block_cache": "block_cache_bytes",
    "ssd.mem_usage.estimate_table_reader": "table_readers_bytes",
    "l2_cache.hit_rate_pct": "l2_hit_rate_pct",
    "l2_cache.perf.get.num_lookups": "l2_lookups",
    "l2_cache.perf.get.num_cache_misses": "l2_misses",
    "l2_cache.perf.get.total_duration_us": "get_ms",
    "l2_cache.perf.get.cache_lookup_wait_filling_thread_duration_us": "write_wait_ms",
    **{f"ssdcache.{name}": name for name in _OWN_NAMES},
}
_UVM_EVENTS = {
    **{f"tbe.prefetch.cache_stats_by_data_size.num_{name}": f"{name}_bytes" for name in COUNTS},
    "tbe.prefetch_input_count": "sampled_lookups",
    "total_prefetch_duration": "prefetch_duration_ms",
    "bwd_wait_for_prefetch": "stall_ms",
}

_compile = partial(re.compile, flags=re.ASCII)
_NUMBER = r"(?>-?\d+\.?\d*(?:e[-+]?\d+)?)"
# A table's name may hold anything, but a line that was cut off must not run into the next one.
_FBGEMM = _compile(
    r"\[Batch #(\d{1,15})\]\[TBE:([^\]]{0,200})\]"
    r"\[Table:((?:[^\[\]]++|\]|\[(?!Batch #\d+\]\[TBE:))*)\] "
    rf"The event (\S{{1,200}}) (?:took|used) ({_NUMBER}) (?:ms|us|bytes)"
)
_OWN = _compile(
    r"steps (\d{1,15})-(\d{1,15})([^:]{0,80}): "
    rf'(?:([\w.]++) = ({_NUMBER})(?![^\s"\\])|((?:\w++=[\w.+-]++ ?)++))'
)
_PAIR = _compile(rf"\b(\w++)=({_NUMBER})(?!\S)")
# What FBGEMM's constructors log. The SSD class gives its number in a later line.
_BUILT = _compile(
    r"(?:\[TBE=([\w-]{1,200})\] )?Using (?:on-device cache|cache for SSD) with admission algorithm "
    r"\S+ (\d{1,15}) sets(?:, stored on \w+ with (\d{1,6}) shards)?|tbe_unique_id: (\d{1,15})"
)
_TBE_NUMBER = _compile(r"tbe_id(\d{1,15})\.")
_COLOUR = _compile(r"(?:\x1b|\\u001[bB])\[[\d;]*[a-zA-Z]")
_SAYS = r"""[\s"':=_#\\\[-]{0,4}(\d{1,6})(?!\d)"""
_RANK = _compile(rf"rank(?<![a-z]rank)(?<!local.rank)(?<!node.rank)(?<!group.rank){_SAYS}")
_LOCAL_RANK = _compile(rf"\[[a-z_]+(\d{{1,4}})\]:|(?i:local.rank){_SAYS}")
_TASK = _compile(r'(?:^|: ?") *(\d{1,5}):(?!\d)|\[\d+,(\d{1,5})\]<std')  # of srun or mpirun
_PROCESS = _compile(
    r'[IWE]\d{4,8} [\d:.]{8,18} +(\d{1,20}) |(?:pid|process)"?[=:] ?(\d{1,20})'
    # As kubectl and Docker Compose number their containers, or a script its GPUs.
    r"|^(?:\[pod/[\w.-]{1,250}-(?=\d+/)|[\w.-]{1,250}-(?=\d+ +\| )|\[(?i:gpu) ?)(\d{1,6})"
)
_TIME = _compile(r"(?<!\d)(\d\d):(\d\d):(\d\d(?:[.,]\d+)?)|(?<![\d.])(1\d{9}(?:\.\d+)?)(?!\d)")


class Writer(NamedTuple):
    """What tells a process's lines from the others' in one file."""

    rank: int | None = None
    task: int | None = None
    local_rank: int | None = None
    process: int | None = None


class Line(NamedTuple):
    stack: str
    context: str  # what the logger wrote around the message
    step: int
    values: dict[str, float]
    cache: str = ""
    tables: str = ""
    is_event: bool = True  # or else a whole window
    unfinished: bool = False  # the file ends with its last number


class Built(NamedTuple):
    """What a constructor's line says of its cache."""

    context: str
    cache: str | None
    values: dict[str, float]


def statistics_in(path: Path, encoding: str | None) -> Iterator[Line | Built]:
    # A progress bar's carriage return must not part a line from its rank.
    with io.TextIOWrapper(open_bytes(path), encoding or "utf-8-sig", "replace", "\n") as file:
        for line in iter(partial(file.readline, _LONGEST_LINE), ""):
            text = line.replace("\xa0", " ")  # as in a log that was copied from a web page
            if "[Batch #" in text:
                yield from (_of_fbgemm(*found) for found in _matches(_FBGEMM, text))
            elif "steps " in text:
                yield from filter(None, (_of_ours(*found) for found in _matches(_OWN, text)))
            elif "admission algorithm" in text or "tbe_unique_id: " in text:
                yield from (_built(*found) for found in _matches(_BUILT, text))


def writer_of(context: str) -> Writer:
    if (rank := rank_in(context)) is not None:
        return Writer(rank)
    task, local_rank = _last(_TASK, context), _last(_LOCAL_RANK, context)
    if task is None and local_rank is None:
        return Writer(process=_last(_PROCESS, context))
    return Writer(task=task, local_rank=local_rank)


def rank_in(text: str) -> int | None:
    return _last(_RANK, text.lower())


def seconds_in(context: str) -> float | None:
    """Only differences within a day mean anything, which spares reading the many kinds of date."""
    if not (found := _TIME.search(context)):
        return None
    hours, minutes, seconds, epoch = found.groups()
    return float(epoch or 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", ".")))


def _last(pattern: re.Pattern[str], text: str) -> int | None:
    """The last, since a line that was cut off leaves its prefix before the next one's."""
    found = pattern.findall(text)
    return int("".join(found[-1])) if found else None


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each with its context. A structured logger may put its fields after the message."""
    text = _COLOUR.sub("", text) if "\x1b" in text or "\\u001" in text else text
    found, start = list(pattern.finditer(text)), 0
    for match in found:
        after = text[match.end() :] if match is found[-1] and '"' in text[: match.start()] else ""
        yield match, text[start : match.start()] + after
        start = match.end()


def _of_fbgemm(match: re.Match[str], context: str) -> Line:
    step, cache, tables, event, number = match.groups()
    if event in _UVM_EVENTS:
        return Line(UVM, context, int(step), _value(_UVM_EVENTS, event, number), cache, tables)
    numbered = _TBE_NUMBER.search(event)
    values = _value(_EVENTS, event.replace(numbered[0], "") if numbered else event, number)
    if numbered:
        values["tbe_number"] = int(numbered[1])
    return Line(SSD, context, int(step), values, cache, tables)


def _of_ours(match: re.Match[str], context: str) -> Line | None:
    first, last, labels, event, number, pairs = match.groups()
    if event:
        values = _value(_EVENTS, event, number)
    else:
        listed = dict(_PAIR.findall(pairs))
        labels += f" rank={listed['rank']}" if "rank" in listed else ""
        values = {n: float(v) for n, v in listed.items() if n in _OWN_NAMES and _is_amount(v)}
    if not values or int(first) > int(last):
        return None
    values["first_step"] = int(first)
    unfinished = match.end() == len(match.string)
    return Line(LIBRARY, context + labels, int(last), values, "", "", bool(event), unfinished)


def _built(match: re.Match[str], context: str) -> Built:
    uuid, sets, shards, number = match.groups()
    values = {"cache_rows": float(int(sets) * WAYS)} if sets else {}
    return Built(context, uuid or number, values | ({"shards": int(shards)} if shards else {}))


def _value(names: dict[str, str], event: str, number: str) -> dict[str, float]:
    if event not in names or not _is_amount(number):
        return {}
    return {names[event]: float(number) / (1e3 if event.endswith("_us") else 1)}


def _is_amount(number: str) -> bool:
    """FBGEMM's counts are negative in a window in which its counters were reset."""
    return float(number) == 0 or 1e-18 < float(number) < 1e18
