"""Which columns of a sheet are tables, and which say how samples form steps."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from sim.options import ReadOptions
from sim.support.names import Names, words_of
from sim.support.units import listing
from sim.tables import check_table_count
from sim.traces.formats.sheet import Sheet
from sim.traces.prepare import mlperf
from sim.traces.prepare.column_names import STEP_NAME, promises_ids
from sim.traces.prepare.guessing import Guess, guess_columns
from sim.traces.prepare.log_columns import find_log, suspect_log
from ssdcache.errors import InputError

_MOST_DOUBTS_SHOWN = 6


@dataclass(frozen=True)
class Selection:
    features: list[str]
    left_out: dict[str, str]
    step: str | None
    order: str | None
    table: str | None  # in a long log: the column that names each lookup's table
    guessed: bool = False
    dispensable: frozenset[str] = frozenset()  # chosen by a guess, so a fault only drops them
    warnings: list[str] = field(default_factory=list)


def select(sheet: Sheet, options: ReadOptions, unfit: Mapping[str, str]) -> Selection:
    """`unfit` has the columns that an earlier try guessed wrongly, and what it found in them."""
    names, index = sheet.names, Names(sheet.names)
    step = index.match_one(options.step_column) if options.step_column else index.find("step")
    order = index.match_one(options.order_by) if options.order_by else None
    log = find_log(sheet, options, [name for name in names if name != step])
    wanted = [log.ids] if log else options.columns or (options.tables and options.tables.features)
    features = index.match_all(wanted or ())
    if not (step or options.batch_size):
        # Elsewhere, such a name is too often that of a feature.
        own = (name for name in (names if log else sheet.partitions) if name not in features)
        step = next((name for name in own if STEP_NAME.fullmatch(words_of(name))), None)
    table = log.table if log else None
    roles = {order: "the order of samples", step: "steps", table: "table names"}
    if not wanted:
        return _guessed(sheet, options, Selection([], {}, step, order, None), roles, unfit)
    check_table_count(len(features))
    chosen = set(features)
    left_out = {name: roles.get(name, "not asked for") for name in names if name not in chosen}
    selection = Selection(features, left_out, step, order, table)
    if log and not log.sure:
        selection.warnings.append(
            f"This was read as a log with a line for each lookup, which is a guess. Confirm it "
            f"with {log.flags} or, if each line is a sample, give "
            f"{_columns_flag([log.table, log.ids], names)}."
        )
    return selection


def _guessed(
    sheet: Sheet,
    options: ReadOptions,
    frame: Selection,
    roles: dict[str | None, str],
    unfit: Mapping[str, str],
) -> Selection:
    free = [name for name in sheet.names if name not in roles]
    guesses, heads = guess_columns(sheet, free)
    guesses = _with_doubts_settled(guesses, options)
    guesses |= {
        name: Guess("not all IDs", f"is not all IDs ({why})") for name, why in unfit.items()
    }
    features = [name for name in free if not guesses[name].reason]
    reasons = {name: roles.get(name) or guesses[name].reason for name in sheet.names}
    left_out = {name: reason for name, reason in reasons.items() if reason}
    if not features:
        seen = listing(f"{name} ({reason})" for name, reason in left_out.items())
        raise InputError(f"no column looks like IDs: {seen}; choose with --columns")
    check_table_count(len(features))
    warnings = list(_doubts(guesses, sheet.names))
    if log := suspect_log(sheet, free, features, heads, has_steps=frame.step is not None):
        warnings.insert(
            0,
            "Each line was read as a sample, but this may be a log with a line for each lookup. "
            f"If so, give {log.flags}; if not, give {_columns_flag(features, sheet.names)}.",
        )
    certain = sheet.all_ids or _tables_counted(options) is not None
    dispensable = frozenset(name for name in features if not (certain or promises_ids(name)))
    return Selection(features, left_out, frame.step, frame.order, None, True, dispensable, warnings)


def _tables_counted(options: ReadOptions) -> int | None:
    """How many tables the user expects, if their flags say."""
    heights = mlperf.HEIGHTS if options.model else options.table_rows or ()
    return len(heights) if len(heights) > 1 else None


def _with_doubts_settled(guesses: dict[str, Guess], options: ReadOptions) -> dict[str, Guess]:
    """Doubtful columns are taken after all if no other is left, or if the heights count them."""
    taken = sum(not guess.reason for guess in guesses.values())
    doubtful = {name: Guess("", g.doubt) for name, g in guesses.items() if g.reason and g.doubt}
    if not taken or _tables_counted(options) == taken + len(doubtful):
        return guesses | doubtful
    return guesses


def _doubts(guesses: dict[str, Guess], names: list[str]) -> Iterator[str]:
    doubts = [
        f"{name!r} {guess.doubt}, {'so it was left out' if guess.reason else 'but was taken'}"
        for name, guess in guesses.items()
        if guess.doubt
    ]
    if not doubts:
        return
    if len(doubts) > _MOST_DOUBTS_SHOWN:
        doubts[_MOST_DOUBTS_SHOWN:] = [f"{len(doubts) - _MOST_DOUBTS_SHOWN:,} more are in doubt"]
    taken = [name for name, guess in guesses.items() if not guess.reason]
    sure = [name for name in taken if not guesses[name].doubt]
    yield (
        f"Check which columns hold IDs: {'; '.join(doubts)}. To use only the likely ones, give "
        f"{_columns_flag(sure or taken, names)}, and add any other that is a table."
    )


def _columns_flag(chosen: list[str], names: list[str]) -> str:
    """Ready to paste. A name that a comma list cannot hold is given by its position."""
    index = Names(names)
    spelled = (str(index.position(n)) if "," in n or n != n.strip() else n for n in chosen)
    return f"--columns {shlex.quote(','.join(spelled))}"
