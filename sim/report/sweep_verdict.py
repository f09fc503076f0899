"""A sweep's headline: which setting wins at the same size, and the least that keeps up."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from sim.model.ranking import KEEPS_UP, best_value, is_ideal, step_ms
from sim.model.scope import forecast_hint, scope
from sim.model.verdict import step_in_words
from sim.report.run_outline import scope_of
from sim.report.settings import SETTINGS, label, varied
from sim.results import Result, Run
from sim.support.units import counted, in_words, show_bytes, show_days, show_share

_MOST_SETTINGS = 2


def sweep_scope(runs: Sequence[Run]) -> str:
    """The runs differ in whether they are too short, and agree on the rest."""
    first = runs[0]
    opening = scope({"too_short": False}, first.details, first.config.step_time_ms)
    if len({run.config.job_steps for run in runs}) > 1:
        opening = "Each run is of the whole job, at its own step time."
    if short := sum(run.totals.too_short for run in runs):
        which = f"{short:,} of the {len(runs):,} runs" if short < len(runs) else "these sizes"
        opening = f"The trace is too short for {which}. {forecast_hint(first.details)} {opening}"
    return opening.strip()


def sweep_verdict(result: Result) -> Iterator[str]:
    by_setting: dict[str, list[dict[str, Any]]] = {}
    for contest in result.details.comparisons:
        by_setting.setdefault(contest["setting"], []).append(contest)
    for contests in list(by_setting.values())[:_MOST_SETTINGS]:
        yield _winner(result.runs, contests)
        yield from _too_close(result.runs, contests)
    done = [run for run in result.runs if not run.error]

    def name_of(run: Run) -> str:
        return f"run {result.runs.index(run)} ({label(run, varied(done)) or run.config.policy})"

    lives = {run: life for run in done if (life := run.totals.ssd_life_days)}
    if by_setting.keys() & {"device", "drives"} and len(set(lives.values())) > 1:
        worst, *_, best = sorted(lives, key=lives.__getitem__)
        yield (
            f"A drive lasts from {show_days(lives[worst])} in {name_of(worst)} to "
            f"{show_days(lives[best])} in {name_of(best)}."
        )
    if timed := [run for run in done if run.totals.offload_efficiency is not None]:
        run = best_value(timed)
        name, sizes = name_of(run), [each.config.cache_rows for each in done]
        least = "cheapest" if _alike(sizes) else "smallest"
        if run.totals.offload_efficiency >= KEEPS_UP:
            step = step_in_words(run.config.step_time_ms, run.config.step_time_basis)
            hbm = show_bytes(run.totals.hbm_bytes)
            yield f"The {least} that keeps up with {step} is {name}, with {hbm} of HBM."
        else:
            own = run.verdict.removeprefix(scope_of(run)).lstrip()
            yield f"None keeps up. In the best, {name}, {own[0].lower()}{own[1:]}"
    elif not by_setting:
        low, *_, high = [*sorted(done, key=lambda run: run.config.cache_rows)] * 2
        yield (
            f"From {low.config.cache_rows:,} to {high.config.cache_rows:,} rows, the hit rate goes "
            f"from {show_share(low.totals.hit_rate)} to {show_share(high.totals.hit_rate)}."
        )


def _alike(sizes: Sequence[int]) -> bool:
    return max(sizes) <= 1.1 * min(sizes)


def _too_close(runs: Sequence[Run], contests: list[dict[str, Any]]) -> Iterator[str]:
    """What a win does not show: a lead that a sample cannot prove, or rivals that are as fast."""
    first, best = contests[0], runs[contests[0]["best"]]
    if first["by"] == "misses":
        if 0 < max(c["gain"] for c in contests) < best.details.get("sample", {}).get("error", 0):
            yield "That is within the error of the sample."
    elif len(contests) == 1 and first["against"] is not None:
        setting = [SETTINGS[first["setting"]]]
        level = (runs[n] for n in first["runs"] if KEEPS_UP * step_ms(runs[n]) <= step_ms(best))
        if rivals := {label(run, setting) for run in level} - {label(best, setting)}:
            yield f"It is as fast with {in_words(sorted(rivals))}."


def _winner(runs: Sequence[Run], contests: list[dict[str, Any]]) -> str:
    setting, by_misses = SETTINGS[contests[0]["setting"]], contests[0]["by"] == "misses"

    def named(number: int) -> str:
        ideal = by_misses and is_ideal(runs[number])
        return label(runs[number], [setting]) + ", which knows the future," * ideal

    sizes = [[runs[number].config.cache_rows for number in c["runs"]] for c in contests]
    alike = setting.key != "stack" or all(map(_alike, sizes))
    opening = "At the same size" if alike else "At these sizes"
    decided = [contest for contest in contests if contest["against"] is not None]
    if not decided:
        rivals = in_words(dict.fromkeys(label(runs[n], [setting]) for n in contests[0]["runs"]))
        return f"{opening}, {rivals} {'miss equally often' if by_misses else 'are equally fast'}."

    def where(winner: str, wins: int) -> str:
        if wins == len(contests):
            return "" if wins == 1 else f" in all {wins} cases" if wins > 2 else " in both cases"
        if wins == 1 and len({own[0] for own in sizes}) == len(contests) <= 3:
            [run] = (runs[c["best"]] for c in decided if named(c["best"]) == winner)
            return f" at {counted(run.config.cache_rows, 'row')}"
        return f" in {wins} of {len(contests)} cases"

    winners = Counter(named(contest["best"]) for contest in decided).most_common()
    claims = [f"{name}{' wins' * (not at)}{where(name, n)}" for at, (name, n) in enumerate(winners)]
    [(rival, _)] = Counter(named(contest["against"]) for contest in decided).most_common(1)
    gains = sorted(contest["gain"] for contest in decided if named(contest["against"]) == rival)
    gain = " to ".join(dict.fromkeys(map(show_share, (gains[0], gains[-1]))))
    how = f"{gain} fewer misses than" if by_misses else f"steps {gain} shorter than with"
    return f"{opening}, {in_words(claims)}, with {how} {rival}."
