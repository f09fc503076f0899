"""The report of `diagnose`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from sim.report.outline import Code, Fact, Facts, Grid, Outline, Section, grid
from sim.report.trace_outline import trace_facts
from sim.results.diagnosis import LIBRARY, SSD, UVM, Diagnosis, Finding, Prediction, is_time
from sim.results.summary import Figures
from sim.support.units import (
    counted,
    in_words,
    listing,
    show_bytes,
    show_ms,
    show_number,
    show_share,
)
from sim.wording.diagnosis import NAMES, name_of
from sim.wording.scope import sentences

_MOST_CACHES = 16  # without --details
_SOFTWARE = {LIBRARY: "this library", SSD: "FBGEMM's SSD class", UVM: "FBGEMM's UVM cache"}


def diagnosis_outline(diagnosis: Diagnosis, details: bool) -> Outline:
    sections: list[Section] = [Facts("", list(_facts(diagnosis, details)))]
    if diagnosis.caches:
        sections.append(_means(diagnosis))
    if diagnosis.prediction:
        sections.append(_comparison(diagnosis.prediction))
    if len(findings := diagnosis.findings) > 1:
        shown = findings if details else findings[:_MOST_CACHES]
        title = "Recent steps, by cache"
        title += "" if shown == findings else f" (the gravest {len(shown)}; --details shows all)"
        sections.append(grid(title, map(_cache_row, shown), text_columns=2))
    if lacking := list(_not_logged(diagnosis)):
        sections.append(Facts("Not in the log", lacking))
    if (device := diagnosis.device) and diagnosis.tune_command:
        costs = [(key, str(device.profile()[key])) for key in device.measured.split(", ")]
        sections.append(Facts(f"Wrote {device.name}", [*costs, ("note", device.note)]))
        sections.append(Code("Size the job on these costs", [diagnosis.tune_command]))
    basis = sentences(
        "The figures are the log's. The verdict goes by the later half of its windows.",
        *diagnosis.corrections,
    )
    return Outline(diagnosis.verdict, sections, diagnosis.warnings, basis)


def _facts(diagnosis: Diagnosis, details: bool) -> Iterator[Fact]:
    caches = diagnosis.caches
    log = listing((Path(file).name for file in diagnosis.files), 3)
    if caches:
        windows = max((cache.windows for cache in caches), key=len)
        software = in_words(dict.fromkeys(_SOFTWARE[cache.stack] for cache in caches))
        log += (
            f": {counted(int(windows['steps'].sum()), 'step')} in {counted(len(windows), 'window')}"
            f", from {counted(len(caches), 'cache')} of {software}"
        )
    yield "Log", log
    if {cache.rank for cache in caches if cache.stack == SSD and cache.measured.hit_rate} == {0}:
        yield "Ranks", "The counts are those of rank 0, the only one on which FBGEMM logs them."
    if diagnosis.trace:
        yield from trace_facts(diagnosis.trace, brief=not details)


def _shown(figures: Figures, name: str) -> str:
    if name.endswith("_rate"):
        return show_share(figures[name])
    return show_ms(figures[name]) if is_time(name) else show_number(figures[name])


def _means(diagnosis: Diagnosis) -> Grid:
    rows = [
        [label, _shown(diagnosis.measured, name), _shown(diagnosis.recent, name)]
        for name, label in NAMES.items()
        if diagnosis.measured[name] is not None
    ]
    return Grid("A mean step", ["", "whole log", "recent"], rows)


def _comparison(prediction: Prediction) -> Grid:
    measured, predicted = prediction.measured, prediction.predicted
    rows = [
        [
            label,
            _shown(measured, name),
            _shown(predicted, name),
            f"{predicted[name] / measured[name] - 1:+,.1%}" if measured[name] else "",
        ]
        for name, label in NAMES.items()
        if predicted[name] is not None
    ]
    steps = counted(prediction.steps, "step")
    over = f"the same {steps}" if prediction.same_steps else f"the trace's last {steps}"
    title = f"Measured beside predicted, for {over} (times {prediction.run.basis.times})"
    return Grid(title, ["", "measured", "predicted", "error"], rows)


def _cache_row(finding: Finding) -> dict[str, str]:
    cache = finding.cache
    names = "hit_rate", "unique_misses", "unique_indices", "prefetch_duration_ms"
    return {
        "cache": name_of(cache),
        "cause": finding.cause.replace("_", " "),
        **{NAMES[name]: _shown(cache.recent, name) for name in (*names, "read_duration_ms")},
        "row": show_bytes(cache.row_bytes),
    }


def _not_logged(diagnosis: Diagnosis) -> Iterator[Fact]:
    alike = defaultdict(list)
    for name, advice in diagnosis.not_logged.items():
        if name in NAMES and diagnosis.caches:
            alike[advice].append(NAMES[name])
    for advice, names in alike.items():
        yield names[0], sentences(advice, f"Likewise {in_words(names[1:])}." if names[1:] else "")
