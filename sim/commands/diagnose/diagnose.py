"""Reads the logs, finds what the job waits for, and compares it with a simulation if asked to."""

from collections.abc import Iterator
from pathlib import Path

from sim.commands.command_line import command_line
from sim.commands.diagnose.causes import findings, is_filling
from sim.commands.diagnose.job_flags import logged_options
from sim.commands.diagnose.lines import statistics_in
from sim.commands.diagnose.means import by_rank, combined
from sim.commands.diagnose.profile import measured_device
from sim.commands.diagnose.series import LogFile, by_cache
from sim.commands.diagnose.windows import logged_cache
from sim.options import Diagnose, LayoutOptions, Simulate, Tune
from sim.results.diagnosis import Diagnosis, LoggedCache
from sim.support.files import check_output, writing
from sim.traces.formats.files import errors_naming, open_bytes
from sim.traces.formats.unread import refuse_foreign, refuse_wide_text
from sim.traces.read import files_of, read_trace
from sim.traces.trace import Trace
from sim.wording import diagnosis as wording
from ssdcache.errors import InputError

_FOR_THE_LOG = {"encoding", "step_time", "details", "progress"}
_FOR_A_PROFILE = {
    "device",
    "drives",
    "ranks",
    "ranks_per_host",
    "shards",
    "io_uring",
    "queue_depth",
}
# What `tune` is to choose anew, and what only steered this command.
_NOT_FOR_TUNE = {"cache", "load_factor", "l2", *LayoutOptions.declared, "details", "progress"}


def diagnose_log(options: Diagnose) -> Diagnosis:
    if not (files := files_of(options.log)):
        raise InputError("the log must be a path, or a list of paths")
    if options.out:
        check_output(Path(options.out), [*files, *files_of(options.trace)])
    logs = _read(files, options)
    series = [each for log in logs for each in log.finish()]
    caches = sorted(map(logged_cache, by_cache(series)), key=lambda cache: cache.rank or 0)
    trace = prediction = device = tune_command = None
    if options.trace is not None:
        if all(cache.measured.unique_indices is None for cache in caches):
            raise InputError(f"the log has no counts to compare with a trace. {wording.SWITCH_ON}")
        trace = read_trace(options.trace, options, options.progress)
    step_ms = trace.step_time_ms if trace and options.step_time is None else options.step_time
    found = findings(caches, step_ms)
    counted = [each for each in found if each.cache.measured.unique_indices is not None]
    if trace:
        from sim.commands.diagnose.prediction import predict

        prediction = predict(trace, [each.cache for each in counted], options)

    silent = [log.path for log in logs if not log.lines]
    warnings = list(wording.warnings(found, sum(log.cut_windows for log in logs), silent))
    warnings += wording.of_a_prediction(prediction, caches) if prediction else _unused(options)
    if options.out:
        own = next((own for own in by_rank(caches) if counted and counted[0].cache in own), [])
        slowest = [each for each in counted if each.cache in own]
        known = [*(log.ranks for log in logs), *(1 + (cache.rank or 0) for cache in caches)]
        device = measured_device(slowest, max(known), prediction, options)
        if device.calibrated and is_filling(slowest[0].cache):
            warnings.append(wording.PROFILED_EARLY)
        with writing(Path(options.out)) as draft:
            draft.write_text(device.to_toml(), "utf-8")
        tune_command = _tune_command(options, trace, [each.cache for each in slowest])
    measured = combined(caches, lambda cache: cache.measured)
    return Diagnosis(
        files=list(map(str, files)),
        verdict=wording.verdict(found, prediction),
        cause=found[0].cause if found else "nothing",
        remedies=list(wording.remedies(found[0])) if found else [],
        measured=measured,
        recent=combined(caches),
        caches=caches,
        findings=found,
        corrections=list(wording.corrections(caches)),
        not_logged=wording.not_logged(caches, measured),
        warnings=warnings,
        trace=trace,
        prediction=prediction,
        device=device,
        tune_command=tune_command,
    )


def _tune_command(options: Diagnose, trace: Trace | None, caches: list[LoggedCache]) -> str:
    """It keeps the flags that describe the job."""
    passed_on = Simulate.declared.keys() - _NOT_FOR_TUNE - (set() if trace else {"encoding"})
    known = dict(logged_options(trace, caches, options)) | options.given()
    flags = {name: value for name, value in known.items() if name in passed_on}
    flags |= {"stack": caches[0].stack, "efficiency": 0.95, "device": options.out}
    return command_line(Tune, options.trace, trace, flags)


def _unused(options: Diagnose) -> Iterator[str]:
    unused = options.given().keys() - _FOR_THE_LOG - (_FOR_A_PROFILE if options.out else set())
    if flags := [option.flag for name, option in Simulate.declared.items() if name in unused]:
        yield f"Without --trace, there is no use for {', '.join(flags)}."


def _read(files: list[Path], options: Diagnose) -> list[LogFile]:
    logs = list(map(LogFile, files))
    for done, log in enumerate(logs):
        options.progress("Reading logs", done, len(logs))
        with errors_naming(log.path):
            for line in statistics_in(log.path, options.encoding):
                log.add(line)
    if not any(log.lines for log in logs):
        with errors_naming(files[0]):
            with open_bytes(files[0]) as opened:
                head = opened.read(512)
            refuse_foreign(head)
            if not options.encoding:
                refuse_wide_text(head)
            raise InputError(
                "it has no line of FBGEMM's StdLogStatsReporter or of ssdcache's LoggingReporter. "
                f"{wording.SWITCH_ON} A trace of IDs is for `ssdcache simulate`"
            )
    return logs
