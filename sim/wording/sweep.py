"""A sweep's headline: which setting wins at the same size, and the least that keeps up."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sim.model.ranking import KEEPS_UP, best_value, fastest, is_optimum, outlay, speed_kept, traffic
from sim.results.runs import Comparison, Result, Run
from sim.support.ratios import complement
from sim.support.units import in_words, show_bytes, show_days, show_share
from sim.wording.scope import forecast_hint, length_of_job, sentences, share_of_rows
from sim.wording.settings import SETTINGS, label, varied
from sim.wording.verdict import step_in_words

_MOST_SETTINGS = 2


def sweep_scope(runs: Sequence[Run]) -> str:
    """The runs differ in whether they are too short, and agree on the rest."""
    first, too_short = runs[0], ""
    length = length_of_job(first, first.config.step_time_ms)
    if len({run.config.job_steps for run in runs}) > 1:
        by_pace = len({run.config.step_time_ms for run in runs}) > 1
        length = f"Each run is of the whole job, at its own {'step time' if by_pace else 'length'}."
    if short := sum(run.totals.too_short for run in runs):
        which = f"{short:,} of the {len(runs):,} runs" if short < len(runs) else "these sizes"
        too_short = f"The trace is too short for {which}. {forecast_hint(bool(first.replay))}"
    return sentences(too_short, length, share_of_rows(first))


def sweep_verdict(result: Result) -> Iterator[str]:
    by_setting: dict[str, list[Comparison]] = {}
    for comparison in result.comparisons:
        by_setting.setdefault(comparison.setting, []).append(comparison)
    for comparisons in list(by_setting.values())[:_MOST_SETTINGS]:
        yield _winner(result.runs, comparisons)
        yield from _too_close(result.runs, comparisons)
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
        name = name_of(run)
        if speed_kept(run) >= KEEPS_UP:
            step = step_in_words(run.config.step_time_ms, run.config.step_time_basis)
            hbm = f"{show_bytes(run.totals.hbm_bytes)} of HBM"
            if run.config.ranks > 1:
                hbm += " a rank"
            yield f"The {_least(run, timed)} that keeps up with {step} is {name}, with {hbm}."
        else:
            own = run.verdict.removeprefix(run.scope).lstrip()
            yield f"None keeps up. In the best, {name}, {own[0].lower()}{own[1:]}"
    elif not by_setting:
        low, *_, high = sorted(done + done, key=lambda run: run.config.cache_rows)
        span = f"From {show_bytes(low.config.l1_bytes)} to {show_bytes(high.config.l1_bytes)} of L1"
        if [setting.key for setting in varied(done)] != ["cache_rows"]:
            low, *_, high = sorted(done + done, key=lambda run: run.totals.hit_rate or 0)
            span = f"From {name_of(low)} to {name_of(high)}"
        rates = (show_share(run.totals.hit_rate) for run in (low, high))
        yield f"{span}, the hit rate goes from {' to '.join(rates)}."


def _least(best: Run, runs: Sequence[Run]) -> str:
    """It has the least HBM, which is not the lowest price if another saves drives or DRAM."""
    _, dram, drives = outlay(best, best.config.drives)
    others = (outlay(run, run.config.drives) for run in runs if speed_kept(run) >= KEEPS_UP)
    if any(own_drives < drives or own_dram < 0.9 * dram for _, own_dram, own_drives in others):
        return "one with the least HBM"
    return "cheapest" if _alike([run.config.cache_rows for run in runs]) else "smallest"


def _alike(sizes: Sequence[int]) -> bool:
    return max(sizes) <= 1.1 * min(sizes)


def _too_close(runs: Sequence[Run], comparisons: list[Comparison]) -> Iterator[str]:
    """What a win does not show: a lead that a sample cannot prove, or rivals that are as fast."""
    first, best = comparisons[0], runs[comparisons[0].best]
    if first.by != "step time":
        if 0 < max(c.gain for c in comparisons) < (best.sample.error if best.sample else 0):
            yield "That is within the error of the sample."
    elif len(comparisons) == 1 and first.against is not None:
        setting = [SETTINGS[first.setting]]
        level = {label(run, setting): run for run in fastest([runs[n] for n in first.runs])}
        level.pop(label(best, setting), None)
        if level:
            saved = complement(traffic(best), min(map(traffic, level.values()))) or 0
            why = f", but the winner has {show_share(saved)} fewer reads and writes"
            why = why if saved > 1 - KEEPS_UP else ""
            yield f"It is as fast with {in_words(sorted(level))}{why}."


def _winner(runs: Sequence[Run], comparisons: list[Comparison]) -> str:
    setting, by_misses = SETTINGS[comparisons[0].setting], comparisons[0].by == "misses"

    def named(number: int) -> str:
        name = label(runs[number], [setting])
        foresees = setting.key == "policy" and is_optimum(runs[number])
        return f"{name}, which knows the future," if foresees else name

    sizes = [[runs[number].config.cache_rows for number in c.runs] for c in comparisons]
    alike = setting.key not in ("stack", "sharding") or all(map(_alike, sizes))
    opening = "At the same size" if alike else "At these sizes"
    decided = [comparison for comparison in comparisons if comparison.against is not None]
    if not decided:
        rivals = in_words(dict.fromkeys(label(runs[n], [setting]) for n in comparisons[0].runs))
        return f"{opening}, {rivals} {'miss equally often' if by_misses else 'are equally fast'}."

    def where(winner: str, wins: int) -> str:
        if wins == len(comparisons):
            return "" if wins == 1 else f" in all {wins} cases" if wins > 2 else " in both cases"
        if wins == 1 and len({own[0] for own in sizes}) == len(comparisons) <= 3:
            [run] = (runs[c.best] for c in decided if named(c.best) == winner)
            return f" at {show_bytes(run.config.l1_bytes)}"
        return f" in {wins} of {len(comparisons)} cases"

    winners = Counter(named(comparison.best) for comparison in decided).most_common()
    first, *others = (f"{name} wins{where(name, n)}" for name, n in winners)
    beaten = [
        ((named(c.against), c.by), c.gain)
        for c in comparisons
        if c.against is not None and named(c.best) == winners[0][0]
    ]
    [((rival, by), _)] = Counter(kind for kind, _ in beaten).most_common(1)
    gains = sorted(gain for kind, gain in beaten if kind == (rival, by))
    gain = " to ".join(dict.fromkeys(map(show_share, (gains[0], gains[-1]))))
    how = f"steps {gain} shorter than with" if by == "step time" else f"{gain} fewer {by} than"
    return "; ".join([f"{opening}, {first}, with {how} {rival}", *others]) + "."
