"""Which columns of a sheet are tables, and which say how samples form steps."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sim.options import ReadOptions
from sim.support.names import Names, words_of
from sim.support.units import listing
from sim.tables import check_table_count
from sim.traces.formats.sheet import Sheet, guess_warning
from sim.traces.prepare import mlperf
from sim.traces.prepare.column_names import STEP_NAME, promises_ids
from sim.traces.prepare.guessing import Guess, guess_columns
from sim.traces.prepare.log_columns import LogColumns, find_log, likeliest_log, names_tables
from ssdcache.errors import InputError

_MOST_SHOWN = 6


@dataclass(frozen=True)
class Selection:
    features: list[str]
    left_out: dict[str, str]
    step: str | None = None
    order: str | None = None
    table: str | None = None  # in a long log: the column that names each lookup's table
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
        return replace(_guessed(sheet, options, roles, unfit), step=step, order=order)
    check_table_count(len(features))
    chosen = set(features)
    left_out = {name: roles.get(name, "not asked for") for name in names if name not in chosen}
    selection = Selection(features, left_out, step, order, table)
    if log and not log.sure:
        choices = {_flags(log, names): "to confirm it"}
        choices[f"--columns {_typed([log.table, log.ids], names)}"] = "if each line is a sample"
        guess = "That this is a log with a line for each lookup is a guess"
        selection.warnings.append(guess_warning(guess, choices))
    return selection


def _guessed(
    sheet: Sheet, options: ReadOptions, roles: dict[str | None, str], unfit: Mapping[str, str]
) -> Selection:
    free = [name for name in sheet.names if name not in roles]
    guesses, heads = guess_columns(sheet, free, separator_of(options))
    guesses = _with_enough_tables(guesses, options)
    guesses |= {name: Guess("not all IDs") for name in unfit}
    features = [name for name in free if not guesses[name].reason]
    reasons = {name: roles.get(name) or guesses[name].reason for name in sheet.names}
    left_out = {name: reason for name, reason in reasons.items() if reason}
    if not features:
        seen = listing(f"{name} ({reason})" for name, reason in left_out.items())
        raise InputError(f"no column looks like IDs: {seen}; choose with --columns")
    check_table_count(len(features))
    warnings = []
    doubts = {name: unfit.get(name, g.reason) for name, g in guesses.items() if not g.said}
    if not options.model and (doubts or (not sheet.all_ids and any(map(names_tables, features)))):
        taken = listing(map(repr, features), _MOST_SHOWN)
        guess = f"Which columns hold IDs is a guess: it took {taken}"
        if dropped := [f"{name!r} ({why})" for name, why in doubts.items() if why]:
            guess += f", and left out {', '.join(dropped[:_MOST_SHOWN])}"
        choices = {f"--columns {_typed(features, sheet.names)}": "to confirm it (or name others)"}
        if log := likeliest_log(features, heads):
            choices[_flags(log, sheet.names)] = "if it is a log with a line for each lookup"
        lines = {} if left_out else sheet.other_readings
        warnings.append(guess_warning(guess, choices | lines))
    certain = sheet.all_ids or _tables_counted(options) is not None
    dispensable = frozenset(name for name in features if not (certain or promises_ids(name)))
    return Selection(features, left_out, guessed=True, dispensable=dispensable, warnings=warnings)


def _tables_counted(options: ReadOptions) -> int | None:
    """How many tables the user expects, if their flags say."""
    heights = mlperf.HEIGHTS if options.model else options.table_rows or ()
    return len(heights) if len(heights) > 1 else None


def _with_enough_tables(guesses: dict[str, Guess], options: ReadOptions) -> dict[str, Guess]:
    """Weak guesses give way if no other column is left, or if the heights count them."""
    taken = sum(not guess.reason for guess in guesses.values())
    weak = {name: Guess() for name, guess in guesses.items() if guess.weak}
    return guesses | weak if not taken or _tables_counted(options) == taken + len(weak) else guesses


def separator_of(options: ReadOptions) -> str | None:
    """None leaves it to each cell."""
    return None if options.list_separator == "auto" else options.list_separator


def _flags(log: LogColumns, names: list[str]) -> str:
    return f"--table-column {_typed([log.table], names)} --id-column {_typed([log.ids], names)}"


def _typed(chosen: list[str], names: list[str]) -> str:
    """Ready to paste. A name that a shell or a comma list would change is given by its position."""
    index, glob = Names(names), re.split(r"\W", os.path.commonprefix(chosen))[0] + "*"  # noqa: RUF071
    if len(chosen) > _MOST_SHOWN and index.match_all([glob]) == chosen:
        return shlex.quote(glob)
    plain = re.compile(r"\w([^,]*[^,\s])?")
    typed = (
        n if plain.fullmatch(n) and n.isprintable() else str(index.position(n)) for n in chosen
    )
    return shlex.quote(",".join(typed))
