"""The settings that a sweep or a search can vary, and how a run or a change is named by them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from sim.config.setup import Change
from sim.results.runs import Run
from sim.results.summary import Figures
from sim.support.units import counted, in_words, show_bytes, show_ms, show_rate, unit_of_bytes


class Setting(NamedTuple):
    key: str  # in a run's config
    header: str
    phrase: Callable[[Any], str] = str
    cell: Callable[[Any], str] = str
    bytes_of: Callable[[Figures], int] | None = None  # for a size in rows

    def cells(self, run: Run) -> dict[str, str]:
        """By header."""
        cells = {self.header: self.cell(run.config[self.key])}
        if self.bytes_of:
            return {self.header.split()[0]: show_bytes(self.bytes_of(run.config))} | cells
        return cells

    def of(self, run: Run) -> str:
        value = run.config[self.key]
        if self.bytes_of and value:
            return f"an {self.header.split()[0]} of {show_bytes(self.bytes_of(run.config))}"
        return self.phrase(value)


def _count(key: str, header: str, noun: str, form: str = "{}", none: str = "") -> Setting:
    def phrase(count: int | None) -> str:
        return none if none and not count else form.format(counted(count or 0, noun))

    return Setting(key, header, phrase, lambda count: "-" if count is None else f"{count:,}")


def _amount(key: str, header: str, form: str, shown: Callable[[Any], str]) -> Setting:
    return Setting(key, header, lambda amount: form.format(shown(amount)), shown)


_size = partial(_amount, shown=show_bytes)
_time = partial(_amount, shown=show_ms)
# Runs are named by each of these in which they differ.
_PRIMARY = (
    Setting("stack", "Stack"),
    Setting("policy", "Policy"),
    Setting("prefetch", "Prefetch", lambda name: name.replace("none", "no prefetch")),
    Setting("device", "Device"),
    _count("cache_rows", "L1 rows", "row")._replace(bytes_of=lambda config: config.l1_bytes),
    _count("l2_rows", "L2 rows", "row", "an L2 of {}", "no L2")._replace(
        bytes_of=lambda config: config.l2_rows * config.row_bytes
    ),
    _count("drives", "Drives", "drive", none="no drive"),
    _time("step_time_ms", "Compute", "steps of {}"),
)
# These may follow from those before them, as a job's steps do from the step time.
_SECONDARY = (
    _count("ranks", "Ranks", "rank"),
    Setting("sharding", "Sharding", "{} sharding".format),
    _count("ranks_per_host", "On a host", "rank", "{} on a host"),
    Setting("dtype", "Type"),
    Setting("dim", "Dim", "dim {}".format, "{:,}".format),
    Setting("optimizer", "Optimizer"),
    Setting("mode", "Mode", {"train": "training", "infer": "inference"}.__getitem__),
    _count("shards", "Shards", "shard"),
    _count("queue_depth", "In flight", "read", "{} in flight", "the default reads in flight"),
    Setting("io_uring", "io_uring", lambda used: "no io_uring" if used is False else "io_uring"),
    Setting("l2_write_back", "L2 writes", "write-back of {} victims".format),
    Setting("init", "Init", "--init {}".format),
    _count("admit_after", "Admit after", "use", "admission after {}"),
    _count("warm_start", "Warm start", "step", "a warm start of {}", "no warm start"),
    _count("warmup", "Warm-up", "step", "a warm-up of {}", "no warm-up"),
    _count("job_steps", "Job steps", "step", "a job of {}", "the trace alone"),
    _time("backward_time_ms", "Backward", "a backward of {}"),
    _amount("link_bytes_per_second", "Link", "a link of {}", show_rate),
    _size("hbm_budget_bytes", "HBM budget", "an HBM budget of {}"),
    _size("dram_budget_bytes", "DRAM budget", "a DRAM budget of {}"),
)
SETTINGS = {setting.key: setting for setting in _PRIMARY + _SECONDARY}


def varied(runs: Sequence[Run]) -> list[Setting]:
    """Those that tell the runs apart. Columns of text come first."""

    def kinds(settings: Iterable[Setting]) -> int:
        keys = [setting.key for setting in settings]
        return len({tuple(run.config[key] for key in keys) for run in runs})

    found = [setting for setting in _PRIMARY if kinds([setting]) > 1]
    for setting in _SECONDARY:
        # A size may differ only because this setting does, and must not hide it.
        others = [each for each in found if each.key not in ("cache_rows", "l2_rows")]
        if kinds([*others, setting]) > kinds(others):
            found.append(setting)
    return sorted(found, key=lambda setting: setting.cell is not str)


def label(run: Run, settings: Iterable[Setting]) -> str:
    return ", ".join(setting.of(run) for setting in settings)


def use_of_rows(config: Figures) -> str:
    return f"trained with {config.optimizer}" if config.mode == "train" else "read only"


def change_in_words(change: Change) -> str:
    def phrase(name: str, value: Any) -> str:
        if name != "prefetch":
            return SETTINGS[name].phrase(value)
        return f"fetching {'one step' if value.depth == 1 else counted(value.depth, 'step')} ahead"

    return in_words(phrase(name, value) for name, value in change.items())


def change_as_flags(change: Change) -> str:
    """What a user would add to their command."""

    def flag(name: str, value: Any) -> str:
        if name == "io_uring":
            return "--no-io-uring" if value is False else "--io-uring"
        if name in ("prefetch", "device"):
            value = value.name
        elif name == "place":
            value = " --place ".join(rule.text for rule in value)
        elif name.endswith("_budget"):
            unit, size = unit_of_bytes(value & -value)
            value = f"{value // size}{unit}"
        return f"--{name.replace('_', '-')} {value}"

    return " ".join(flag(name, value) for name, value in change.items())
