"""Each command: call its function, then say how its result is printed, drawn and saved."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from sim import api
from sim.cli.flags import MonitorOptions, OutputOptions
from sim.cli.watching import progress_bar, reporters
from sim.config.stacks import find_stack
from sim.options import RunOptions
from sim.report.outline import Code, Facts, Outline, printable
from sim.report.steps_file import steps_writer
from sim.report.sweep_outline import result_outline
from sim.report.trace_outline import curves_outline, inspection_outline, trace_facts
from sim.results.documents import SCHEMA, document
from sim.results.runs import Result, Run
from sim.support.declaring import OptionGroup
from sim.support.files import check_output, writing
from sim.support.units import show_bytes
from sim.traces.read import files_of
from sim.wording.advice import of_a_busy_machine
from ssdcache.errors import InputError

Flags = dict[str, Any]
_Group = TypeVar("_Group", bound=OptionGroup)


@dataclass(frozen=True)
class _Outcome:
    """Each part is made only if it is asked for."""

    document: Callable[[], dict[str, Any]]
    outline: Callable[[], Outline]
    charts: Callable[[], Iterable[Any]] = tuple
    runs: Sequence[Run] = ()
    export: Callable[[], Any] = dict
    failures: Sequence[str] = ()
    torchrec_module: Callable[[], str] = str
    page_outline: Callable[[], Outline] | None = None  # if the page has room for more


def execute(flags: Flags, arguments: Sequence[str]) -> int:
    name = flags.pop("command")
    # What `diagnose` reads has the name of a flag of `replay`'s.
    logs = {"log": flags.pop("log")} if name == "diagnose" else {}
    output, monitoring = _taken(flags, OutputOptions), _taken(flags, MonitorOptions)
    flags |= logs
    _check_outputs(output, flags)
    write_steps = steps_writer(Path(output.steps_out)) if output.steps_out else None
    with ExitStack() as stack:
        if monitoring.given():
            flags["reporters"] = stack.enter_context(reporters(monitoring))
        with progress_bar() as progress:
            outcome = _COMMANDS[name](flags | {"progress": progress}, output)
        written = []
        try:
            if write_steps:
                write_steps(outcome.runs)
                written.append(str(output.steps_out))
            for path, text in _text_files(outcome, output, name, arguments):
                with writing(Path(path)) as draft:
                    draft.write_text(text, "utf-8")
                written.append(path)
        finally:
            # A file that cannot be written must not cost the result of a long run.
            _print(outcome, output, written)
    return 1 if outcome.failures else 0


def _text_files(
    outcome: _Outcome, output: OutputOptions, name: str, arguments: Sequence[str]
) -> Iterator[tuple[str, str]]:
    if output.export:
        yield output.export, json.dumps(outcome.export(), allow_nan=False) + "\n"
    if output.export_torchrec and not outcome.failures:
        yield output.export_torchrec, outcome.torchrec_module()
    if output.html:
        from sim.report.page import render_page

        command = shlex.join(["ssdcache", *arguments])
        outline = (outcome.page_outline or outcome.outline)()
        yield output.html, render_page(name, outline, outcome.charts(), command)


def _print(outcome: _Outcome, output: OutputOptions, written: list[str]) -> None:
    if output.json:
        print(json.dumps(outcome.document(), allow_nan=False, indent=2), flush=True)
    else:
        from sim.report.terminal import print_outline

        outline = outcome.outline()
        outline.closing += [Code("Wrote", written)] if written else []
        print_outline(outline)
    # The report has them too, so one screen need not show them twice.
    seen = not output.json and sys.stdout.isatty() and sys.stderr.isatty()
    for failure in () if seen else outcome.failures[:2]:
        print(f"ssdcache: {printable(failure)}", file=sys.stderr)


def _taken(flags: Flags, group: type[_Group]) -> _Group:
    return group(**{name: flags.pop(name) for name in group.declared if name in flags})


def _check_outputs(output: OutputOptions, flags: Flags) -> None:
    paths = [
        Path(path)
        for path in (
            output.html,
            output.steps_out,
            output.export,
            output.export_torchrec,
            flags.get("out"),
        )
        if path
    ]
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise InputError("two outputs have the same path")
    named = [flags.get("tables", ""), flags.get("prices", ""), *flags.get("device", "").split(",")]
    inputs = [
        *files_of(flags.get("trace")),
        *files_of(flags.get("log")),
        *(Path(name) for name in named if Path(name).is_file()),
    ]
    for path in paths:
        check_output(path, inputs)


def _charts(function: str, result: object) -> Callable[[], Iterable[Any]]:
    """Only a page imports that function, since matplotlib is slow to load."""
    return lambda: resolve_name(f"sim.report.{function}")(result)


def _of_runs(
    run: Callable[..., Result], flags: Flags, output: OutputOptions, *more: Code
) -> _Outcome:
    details = flags.get("details", False)
    # The page always has the details, while all else has them only if asked to.
    drawn = run(**flags | {"details": details or bool(output.html)})
    result = drawn if details else drawn.without_details()

    def outline() -> Outline:
        made = result_outline(result, details)
        made.closing += more
        return made

    failed = [
        f"run {number} failed: {run.error}" for number, run in enumerate(result.runs) if run.error
    ]
    return _Outcome(
        result.to_dict,
        outline,
        _charts("charts.result_charts", drawn),
        result.runs,
        failures=failed,
        page_outline=lambda: result_outline(drawn, True, details),
    )


def _demo(flags: Flags, output: OutputOptions) -> _Outcome:
    from sim.cli.demo import TRY_NEXT, prepared_demo, with_demo_defaults

    flags = with_demo_defaults(flags) | {
        "trace": prepared_demo(flags.get("seed"), flags["progress"])
    }
    return _of_runs(api.replay, flags, output, Code("Try next", TRY_NEXT))


def _compare(flags: Flags, output: OutputOptions) -> _Outcome:
    from sim.report.ranking_outline import ranking_outline
    from sim.wording.ranking import failures

    ranking = api.compare(**flags, timelines=bool(output.html))

    return _Outcome(
        ranking.to_dict,
        lambda: ranking_outline(ranking, flags.get("details", False)),
        _charts("ranking_charts.ranking_charts", ranking),
        ranking.runs,
        failures=failures(ranking.runs),
        page_outline=lambda: ranking_outline(ranking, True),
    )


def _mrc(flags: Flags, _: OutputOptions) -> _Outcome:
    details = flags.pop("details")
    curves = api.mrc(**flags)
    return _Outcome(
        curves.to_dict,
        lambda: curves_outline(curves, details),
        _charts("charts.curves_charts", curves),
    )


def _tune(flags: Flags, output: OutputOptions) -> _Outcome:
    from sim.commands.tune.torchrec_module import check_exportable
    from sim.report.tuning_outline import tuning_outline

    if exported := bool(output.export_torchrec):
        for name in RunOptions(stack=flags.get("stack")).values("stack"):
            check_exportable(find_stack(name))
    tuning = api.tune(**flags)
    if output.export and (flags.keys() & {"job_steps", "job_length"} or tuning.trace.sample):
        sampled = ", estimated from the sample" if tuning.trace.sample else ""
        tuning.warnings.append(f"--export has the curves of the recorded steps alone{sampled}.")

    return _Outcome(
        tuning.to_dict,
        lambda: tuning_outline(tuning, flags.get("details", False), exported),
        _charts("tuning_charts.tuning_charts", tuning),
        tuning.runs,
        tuning.offload_stats,
        [] if tuning.recommendation else [tuning.verdict],
        tuning.torchrec_module,
        lambda: tuning_outline(tuning, True, exported),
    )


def _diagnose(flags: Flags, _: OutputOptions) -> _Outcome:
    from sim.report.diagnosis_outline import diagnosis_outline

    found = api.diagnose(**flags)

    return _Outcome(
        found.to_dict,
        lambda: diagnosis_outline(found, flags.get("details", False)),
        _charts("diagnosis_charts.diagnosis_charts", found),
        page_outline=lambda: diagnosis_outline(found, True),
    )


def _inspect(flags: Flags, _: OutputOptions) -> _Outcome:
    found = api.inspect(**flags)
    return _Outcome(
        found.to_dict, lambda: inspection_outline(found), _charts("charts.inspection_charts", found)
    )


def _generate(flags: Flags, _: OutputOptions) -> _Outcome:
    api.generate(**flags)
    return _Outcome(lambda: {"schema": SCHEMA, "out": flags["out"]}, lambda: Outline(_wrote(flags)))


def _convert(flags: Flags, _: OutputOptions) -> _Outcome:
    trace = api.convert(**flags)
    outline = Outline(_wrote(flags), [Facts("", trace_facts(trace))], trace.reading.warnings)
    return _Outcome(lambda: document(trace, out=flags["out"]), lambda: outline)


def _calibrate(flags: Flags, _: OutputOptions) -> _Outcome:
    profile = api.calibrate(**flags)
    check = shlex.join(["ssdcache", "replay", "TRACE", "--device", flags["out"]])
    entries = [(key, str(value)) for key, value in profile.items() if key != "note"]
    warnings = list(of_a_busy_machine(profile.get("busy_cores"), "Calibrate"))
    outline = Outline(
        _wrote(flags),
        [Facts("", entries), Code("Check it against a replay", [check])],
        warnings,
        basis=profile["note"],
    )
    return _Outcome(
        lambda: {"schema": SCHEMA, "out": flags["out"], "profile": profile, "warnings": warnings},
        lambda: outline,
    )


def _wrote(flags: Flags) -> str:
    return f"Wrote {flags['out']} ({show_bytes(Path(flags['out']).stat().st_size)})."


_COMMANDS: dict[str, Callable[[Flags, OutputOptions], _Outcome]] = {
    "demo": _demo,
    "replay": lambda flags, output: _of_runs(api.replay, flags, output),
    "simulate": lambda flags, output: _of_runs(api.simulate, flags, output),
    "compare": _compare,
    "mrc": _mrc,
    "tune": _tune,
    "diagnose": _diagnose,
    "inspect": _inspect,
    "generate": _generate,
    "convert": _convert,
    "calibrate": _calibrate,
}
