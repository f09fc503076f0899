"""What a column's name says of its contents."""

import re
from typing import NamedTuple

from sim.support.names import words_of

TIMES, LABELS, ROW_NUMBERS, DENSE = "times", "labels", "row numbers", "dense features"
STEP_NAME = re.compile(r"(global_|train_)?(step|batch|iter(ation)?)(_(id|idx|index|no|num(ber)?))?")


class Hint(NamedTuple):
    reason: str  # why the column holds no IDs; empty if the name promises that it does
    sure: bool = True


# Matched against a name's words, in lower case and joined by `_`. The first match decides.
_HINTS = {
    r"|unnamed_\d+|index(_level_\d+)?|level_0|idx|row(_id|_?num(ber)?|_no)?": Hint(ROW_NUMBERS),
    STEP_NAME.pattern: Hint("step numbers", sure=False),
    r".*(_ids?|user_?id|item_?id|code|key|token|bucket|type|cat(egory)?)|cat_\d+": Hint(""),
    r"[aiu]id|user|items?|movie|product|customer|sku": Hint(""),
    r"(.*_)?(labels?|target|y|click(ed)?|is_click|clk|nonclk|conversion|ctr)(_\d+)?": Hint(LABELS),
    r"(.*_)?(ratings?|scores?|stars|overall)": Hint("ratings"),
    r"(.*_)?(durations?(_.*)?|dwell|elapsed|latency|(play|watch|stay)_?time(_ms)?)": Hint(
        "durations"
    ),
    r"(.*_)?(ts|time|timestamps?|time_stamp|datetime|date|at|hour|hourmin|day|dt|ds)": Hint(TIMES),
    r".*_(ms|us|ns|secs?|(milli)?seconds|millis|minutes|hours|days)|timestamp_.*": Hint(TIMES),
    r"i_\d+|(int|float|cont)_\d+|(.*_)?(dense|numerical|continuous)(_.*)?": Hint(DENSE),
    r"(.*_)?(price|quantity|qty|amount|count|cnt|weights?|ratio|rate|pct|percent)s?": Hint(DENSE),
    r"(.*_)?(year|month|week|minute)|(time|date)_.*|times": Hint(TIMES, sure=False),
    r"(n|num|count|cnt|total)_.*|.*_(num|times|total)|(.*_)?(len|length|size|bytes)": Hint(
        "counts", sure=False
    ),
}
_FEEDBACK = re.compile(
    r"(is|has)_.*|(.*_)?(like|follow|share|forward|comment|view|show|buy|purchase|finish|read"
    r"|cart|fav|favou?rite|collect|install|played|skip|converted)(s|e?d)?"
)
_LIST = re.compile(r"(?<=.)(_(list|seq|sequence|array|element|hist|history))+$")


def hint_of(name: str) -> Hint | None:
    words = _words(name)
    hint = _match(words)
    if hint is None and (bare := _LIST.sub("", words)) != words:
        hint = _match(bare)
        # A list of clicks is as often the items that were clicked.
        return None if hint and hint.reason in (LABELS, ROW_NUMBERS) else hint
    return hint


def promises_ids(name: str) -> bool:
    return hint_of(name) == Hint("")


def promises_lists(name: str) -> bool:
    words = _words(name)
    return promises_ids(name) and bool(_LIST.search(words) or re.search(r"^hist(ory)?_|s$", words))


def names_feedback(name: str) -> bool:
    """Such a column holds labels, counts or the IDs of items; only its values can tell."""
    words = _LIST.sub("", _words(name))
    return bool(_FEEDBACK.fullmatch(words)) or _match(words) == Hint(LABELS)


def _words(name: str) -> str:
    # Upper- and lower-case headers have lost their word breaks, as in UNITPRICE.
    return re.sub(r"(?<=[a-z]{4})(price|date|timestamp|rating|id)$", r"_\1", words_of(name))


def _match(words: str) -> Hint | None:
    return next((hint for pattern, hint in _HINTS.items() if re.fullmatch(pattern, words)), None)
