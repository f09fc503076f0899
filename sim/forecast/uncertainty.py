"""How far a forecast may be off, beyond what the laws that fit the trace disagree on."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sim.support.units import show_share

# Logarithms of a factor. No trace shows what comes after it, however well it fits.
_FLOOR, _FOR_EACH_DOUBLING, _FOR_DRIFT = 0.03, 0.02, 0.25
_NOTABLE = 0.1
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
    weight: float = 0  # of the two below
    drifting: float = 0
    extrapolation: float = 0  # doublings from the longest recorded gap to the one that decides

    @property
    def backtest_error(self) -> float:
        return abs(self.backtest_misses - self.counted) / max(self.counted, 1)

    def spread(self, doublings: float) -> float:
        """The logarithm of the factor, for a job that is so many doublings of the trace."""
        reach = math.sqrt(max(doublings, 1) / 2)
        doubts = (
            _FLOOR + _FOR_EACH_DOUBLING * self.extrapolation / max(self.weight, 1),
            self._missed_by * reach,
            self._course_change,
            _FOR_DRIFT * self._drift * reach,
        )
        return min(math.hypot(*doubts), _MOST)

    def reasons(self) -> Iterator[str]:
        """Each is about the trace."""
        if self._missed_by > _NOTABLE:
            error, way = (
                show_share(self.backtest_error),
                "many" if self.backtest_misses > self.counted else "few",
            )
            yield f"its first quarter foretold {error} too {way} misses for its second half"
        if self._course_change > _NOTABLE:
            yield "it changes course, so that its last quarter does not follow from the third"
        if self._drift > 2 * _NOTABLE:
            yield "its rows drift, each being used mostly in one part of it"

    @property
    def _missed_by(self) -> float:
        return abs(_log_ratio(self.backtest_misses, self.counted))

    @property
    def _course_change(self) -> float:
        fourth = _log_ratio(self.counted - self.third_quarter, self.fourth_expected)
        return abs(fourth - _log_ratio(self.third_quarter, self.third_expected))

    @property
    def _drift(self) -> float:
        return self.drifting / max(self.weight, 1)


def widening(spread: float, best: float, end: float) -> float:
    """The factor for one end of a range, whose own distance and the spread are independent."""
    own = abs(_log_ratio(end, best))
    return math.exp(math.hypot(own, spread) - own)


def _log_ratio(first: float, second: float) -> float:
    return math.log((first + _NOISE) / (second + _NOISE))
