"""Words such as `3:17`, in which either side could be the ID."""

import re

DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
CLOCK = re.compile(r"([01]?\d|2[0-4])(:[0-5]\d){1,2}([.,]\d+)?( ?[AP]M)?")


def seconds_are_ids(pairs: list[list[str]]) -> bool:
    """Slots are few and their IDs many. Weights are fractions, ones or a few small counts."""
    like_ids = [pair for pair in pairs if _is_like_an_id(pair[1])]
    if not all(DECIMAL.fullmatch(pair[1]) or pair[1] == "nan" for pair in like_ids):
        return True
    firsts, seconds = ({pair[side] for pair in like_ids} for side in (0, 1))
    return id_share(pairs) > 0.5 and len(seconds) > len(firsts)


def id_share(pairs: list[list[str]]) -> float:
    """Of the second parts that are no fractions, the share that is not 0 or 1 either."""
    whole = [pair[1] for pair in pairs if not is_fraction(pair[1])]
    return sum(map(_is_like_an_id, whole)) / max(len(whole), 1)


def is_fraction(word: str) -> bool:
    """Or at least written as one."""
    return bool(DECIMAL.fullmatch(word)) and not word.lstrip("+-").isdigit()


def _is_like_an_id(word: str) -> bool:
    return word not in ("", "0", "1", "-1") and not is_fraction(word)
