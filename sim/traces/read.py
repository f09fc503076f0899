"""Reads a trace: files or arrays, to sheets, to blocks, to steps, to a prepared `Trace`."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sim.options import DEFAULT_BATCH_SIZE, ReadOptions
from sim.support.progress import Progress, silent
from sim.support.units import counted, show_share
from sim.traces.formats import Input, inputs_of
from sim.traces.formats.files import DAMAGE, find_files
from sim.traces.formats.memory import memory_sheet
from sim.traces.prepare import mlperf
from sim.traces.prepare.ahead import one_ahead
from sim.traces.prepare.batching import StepCutter
from sim.traces.prepare.block import Block
from sim.traces.prepare.builder import TraceBuilder
from sim.traces.prepare.extraction import Extractor
from sim.traces.prepare.ordering import sort_blocks
from sim.traces.saved import is_prepared, open_prepared
from sim.traces.trace import Reading, Trace
from ssdcache.checks import one_of
from ssdcache.errors import InputError


def read_trace(source: Any, options: ReadOptions, progress: Progress = silent) -> Trace:
    """`source` is a path, several, arrays, a data frame, or a trace that is already prepared."""
    options = options.only(ReadOptions)
    if options.tables and options.table_rows:
        raise InputError("--tables and --table-rows both give heights; use one of them")
    if options.step_column and options.batch_size:
        raise InputError("--step-column and --batch-size both form steps; use one of them")
    if isinstance(source, Trace):
        return _unchanged(source, options)
    if options.model:
        one_of("--model", options.model, [mlperf.NAME])
    files = files_of(source)
    if not files:
        return _read(
            [Input("arrays", "the arrays", lambda: memory_sheet(source))], [], options, progress
        )
    for file in files:
        with _blaming(str(file)):
            if not file.stat().st_size and len(files) == 1:
                raise InputError("the file is empty")
            if is_prepared(file):
                if len(files) > 1:
                    raise InputError("a prepared trace cannot be joined with other files")
                return _unchanged(open_prepared(file), options)
    return _read(inputs_of(files, options, _blaming), list(map(str, files)), options, progress)


def files_of(source: Any) -> list[Path]:
    """The files that `source` names. Arrays name none."""
    paths = [source] if isinstance(source, str | os.PathLike) else source
    named = isinstance(paths, list | tuple) and all(isinstance(p, str | os.PathLike) for p in paths)
    return find_files(paths) if named else []


def _read(inputs: list[Input], files: list[str], options: ReadOptions, progress: Progress) -> Trace:
    with _blaming(inputs[0].name):
        first = inputs[0].open()
        extractor = Extractor(first, options)
    chosen = extractor.selection

    def blocks() -> Generator[Block, None, None]:
        for number, each in enumerate(inputs):
            with _blaming(each.name):
                yield from extractor.blocks(each.open() if number else first)

    batch_size = options.batch_size or (mlperf.BATCH_SIZE if options.model else DEFAULT_BATCH_SIZE)
    cutter, builder = StepCutter(batch_size, options.max_steps), TraceBuilder()
    with closing(blocks()) as unsorted, closing(one_ahead(unsorted)) as ahead:
        ordered = sort_blocks(ahead, extractor.sort_keys) if extractor.sort_keys else ahead
        for chunk in cutter.chunks(ordered):
            builder.add(chunk, extractor.tables)
            progress("Reading steps", builder.steps, options.max_steps)

    with _blaming(
        inputs[0].name if len(inputs) == 1 else f"{inputs[0].name} and the files after it"
    ):
        if chosen.step and _out_of_order(cutter.labels, named_step=not options.step_column):
            if len(inputs) > 1 or options.order_by:
                raise InputError(
                    f"the values of {chosen.step!r} come back or go down, so the steps are not "
                    f"in order; --order-by {chosen.step} merges and sorts them"
                )
            return _read(inputs, files, options.changed(order_by=chosen.step), progress)
        for parser in extractor.parsers.values():
            parser.check_lists()
        prepared = builder.finish(extractor.tables)
        if not len(prepared["rows"]):
            raise InputError("there are no lookups")
    notes = [*first.notes, *_notes(extractor, options)]
    notes.append(
        f"a step for each value of {chosen.step!r}"
        if chosen.step
        else f"{counted(batch_size, 'sample')} a step"
    )
    reading = Reading(
        format=inputs[0].format,
        files=files,
        options=_as_json(options) | ({} if chosen.step else {"batch_size": batch_size}),
        left_out=chosen.left_out,
        notes=notes,
        warnings=[*first.warnings, *_warnings(extractor, options)],
    )
    return Trace(
        **prepared,
        reading=reading,
        samples=None if chosen.table else cutter.samples,
        skipped_lookups=sum(parser.skipped for parser in extractor.parsers.values()),
        step_time_ms=first.step_time_ms,
    )


def _unchanged(trace: Trace, options: ReadOptions) -> Trace:
    if given := [f"--{name.replace('_', '-')}" for name in _as_json(options)]:
        raise InputError(
            f"the steps and keys of a prepared trace are fixed, so {', '.join(given)} cannot "
            "apply; convert the original again"
        )
    return trace


def _as_json(options: ReadOptions) -> dict[str, Any]:
    given = {
        name: getattr(options, name)
        for name in options.declared
        if getattr(options, name) is not None
    }
    return given | ({"tables": options.tables.path} if options.tables else {})


def _out_of_order(labels: list[Any], named_step: bool) -> bool:
    """Any grouping must keep its groups together. A column named `step` must also count up."""
    steps = np.concatenate(labels or [np.zeros(0, np.int64)])
    if named_step and (steps < 0).any() and (steps >= 0).any():
        raise InputError(
            f"the step column has numbers, but step {(steps < 0).argmax():,} is not one"
        )
    if named_step and (steps >= 0).all():
        return bool((np.diff(steps) < 0).any())
    return len(np.unique(steps)) < len(steps)


def _notes(extractor: Extractor, options: ReadOptions) -> Iterator[str]:
    for parser in extractor.parsers.values():
        if parser.lists:
            yield f"{counted(parser.lists, 'cell')} of {parser.column!r} split as lists"
    if options.order_by:
        yield f"sorted by {extractor.selection.order!r}"


def _warnings(extractor: Extractor, options: ReadOptions) -> Iterator[str]:
    if extractor.expanded:
        yield (
            f"Synthetic: --model expanded each sample from 26 lookups to MLPerf's "
            f"{sum(mlperf.MULTI_HOT_SIZES)}. The added rows are a hash of the real ones."
        )
    if extractor.selection.step and options.batch_size:
        yield f"--batch-size is not used: the column {extractor.selection.step!r} forms the steps."
    for parser in extractor.parsers.values():
        if parser.has_stray_text():
            yield (
                f"Column {parser.column!r} holds integers, but for "
                f"{counted(parser.others, 'cell')} read as "
                "other IDs. Check for a row of totals or units."
            )
        if padding := parser.likely_padding():
            yield (
                f"ID {padding[0]} is {show_share(padding[1])} of the lookups in {parser.column!r}. "
                f"If it is padding, drop it with --padding-id={padding[0]}."
            )


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Put the file's name on whatever goes wrong in reading it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except UnicodeError as error:
        raise InputError(
            f"{name}: it is not text in the expected encoding ({error}); "
            "give --encoding, such as cp1252 or utf-16, or --format"
        ) from error
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise InputError(f"{name}: {cause}") from error
