"""How far a forecast may be off, beyond how far the distributions that fit the trace differ."""

import math
from typing import NamedTuple

# Logarithms of a factor. No trace shows what comes after it, however well it fits.
_FLOOR, _FOR_EACH_DOUBLING, _FOR_DRIFT = 0.03, 0.02, 0.25
_MOST = math.log(4)
# So few misses are noise, and no sign of anything.
_NOISE = 10


class Uncertainty(NamedTuple):
    """Its evidence is the trace's misses, summed over the caches of a job."""

    backtest_misses: float = 0  # for the second half, from the first quarter
    counted: float = 0
    third_quarter: float = 0  # counted
    third_expected: float = 0  # by the model of the whole trace
    fourth_expected: float = 0
    weight: float = 0  # of those below
    drifting: float = 0
    extrapolation: float = 0  # doublings from the longest recorded gap to the one that decides
    epoch_error: float = 0  # the logarithm of a factor

    @property
    def backtest_error(self) -> float:
        return abs(self.backtest_misses - self.counted) / max(self.counted, 1)

    def spread(self, doublings: float) -> float:
        """The logarithm of the factor, for a job that is so many doublings of the trace."""
        reach = math.sqrt(max(doublings, 1) / 2)
        spreads = (
            _FLOOR + _FOR_EACH_DOUBLING * self.extrapolation / max(self.weight, 1),
            self.backtest_bias * reach,
            self.trend_change,
            _FOR_DRIFT * self.drift * reach,
            self.epoch_error / max(self.weight, 1),
        )
        return min(math.hypot(*spreads), _MOST)

    @property
    def backtest_bias(self) -> float:
        return _log_ratio(self.backtest_misses, self.counted)

    @property
    def trend_change(self) -> float:
        fourth = _log_ratio(self.counted - self.third_quarter, self.fourth_expected)
        return abs(fourth - _log_ratio(self.third_quarter, self.third_expected))

    @property
    def drift(self) -> float:
        return self.drifting / max(self.weight, 1)


def widening(side: int, spread: float, best: float = 0, end: float = 0) -> float:
    """The factor that moves one `side` of a range outwards, for a forecast or a sample.

    That `end` may already lie some way from the `best` guess, which is independent of the spread.
    """
    own = abs(_log_ratio(end, best))
    return math.exp(side * (math.hypot(own, spread) - own))


def rows_error(sampled_rows: int, rate: float) -> float:
    """Of the distinct rows that a sample stands for, as a share of them and at 95%."""
    return min(2 * math.sqrt((1 - rate) / max(sampled_rows, 1)), 0.5)


def bounded(best: int, low: int, high: int, slack: int, most: int) -> tuple[int, int]:
    """A count's range. A factor does not widen a small one, so it has room for `slack` more."""
    high = max(min(max(high, best + slack), most), best)
    return min(low, best, max(high - bool(slack), 0)), high


def _log_ratio(first: float, second: float) -> float:
    return math.log((first + _NOISE) / (second + _NOISE))
