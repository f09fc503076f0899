"""From cells of text to int64 IDs, as a kernel. No ID passes through a float.

An integer is itself, with or without a trailing `.0`. Anything else, zero-padded digits and
integers beyond int64 included, is text, and becomes a negative 63-bit hash of its bytes.
"""

from string import punctuation
from typing import Any, NamedTuple

import numpy as np

from sim.traces.formats.text.words import MISSING_WORDS
from ssdcache.arrays import Array
from ssdcache.jit.decorators import inline, kernel
from ssdcache.jit.hashing import mix

# What a piece of text turned out to be. The last four stop the kernel.
INTEGER, TEXT, MISSING, FRACTION, SCIENTIFIC, NOT_HEX, NEW_MARK = range(7)
DETECT, NO_SEPARATOR = -1, -2


_SPACE, _COMMA, _DOT, _MINUS, _PLUS, _ZERO, _SEMICOLON = b" ,.-+0;"
_OPEN, _CLOSE, _BAR, _CARET, _QUOTE, _APOSTROPHE, _A, _E, _Z = b"[]|^\"'aez"
_OPEN_ROUND, _CLOSE_ROUND, _OPEN_CURLY, _CLOSE_CURLY = b"(){}"
_MISSING_CODES = np.array([int.from_bytes(word.encode(), "big") for word in MISSING_WORDS])
_INT64_MAX_DIGITS = np.frombuffer(b"9223372036854775807", np.uint8)
_HEX = np.array([int(c, 16) if c in "0123456789abcdefABCDEF" else -1 for c in map(chr, range(256))])
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONES, _TOP_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
# A bit for each class of bytes: digits, letters, the rest of Unicode, and then each of the marks.
# Words may have the underscore, and the bytes with which UTF-8 also begins punctuation.
_MARKS = b"_\xc2\xd8\xe2\xe3\xef" + b"\t " + punctuation.replace("_", "").encode()
_DIGIT, _LETTER, _NOT_ASCII, _NOT_IN_WORDS = 1, 2, 4, 8 << _MARKS.index(b"\t")
_CLASSES = np.array([_LETTER if chr(byte).isalpha() else _NOT_IN_WORDS for byte in range(256)])
_CLASSES[_ZERO : _ZERO + 10], _CLASSES[128:] = _DIGIT, _NOT_ASCII
_CLASSES[list(_MARKS)] = 8 << np.arange(len(_MARKS))
ALL_MARKS = ~(_DIGIT | _LETTER)
# Within a list, only those matter that may show a suffix, or an array as Python prints it.
SUFFIX_MARKS, _MARKS_IN_LISTS = (int(_CLASSES[list(marks)].sum()) for marks in (b":-", b":-(."))


class Rules(NamedTuple):
    height: int  # 0 if none is declared
    separator: int  # a byte, DETECT or NO_SEPARATOR
    hexadecimal: bool
    has_padding: bool
    padding: int
    prunes: bool  # -1 is no lookup either
    suffix_mark: int  # the byte before a weight or label that follows each ID, or 0
    new_marks: int  # classes of bytes that no ID has had yet; the first that does stops the kernel


@kernel
def parse_cells(
    data: Array, offsets: Array, rules: Rules, ids: Array, sample_of: Array, tally: Any
) -> int:
    """Returns how many IDs there are, or -1 if `ids` is too short. `sample_of` gets their cells.

    On a fault it stops, and says in `tally` which one, and in which cell.
    """
    count = folded = texts = 0
    plain_will_do = not (rules.has_padding or rules.separator >= _ZERO)
    for cell in range(len(offsets) - 1):
        start, end = offsets[cell], offsets[cell + 1]
        if start == end:
            continue
        if rules.hexadecimal:
            kind, value = _parse_hex(data, start, end)
            classes = 0 if kind == INTEGER else _classes(data, start, end)
        else:
            kind, value, classes = _parse_plain(data, start, end)
        new_marks = classes & rules.new_marks
        if kind < MISSING and plain_will_do and count < len(ids) and not new_marks:
            if rules.height and not 0 <= value < rules.height:
                value, folded = value % rules.height, folded + 1
            ids[np.uint64(count)] = value
            sample_of[np.uint64(count)] = cell
            count, texts = count + 1, texts + (kind == TEXT)
            continue
        start, end, separator = _open_list(data, start, end, classes, rules.separator, tally)
        new_marks &= ALL_MARKS if separator == NO_SEPARATOR else _MARKS_IN_LISTS
        nested = separator != NO_SEPARATOR and start < end and data[start] == _OPEN
        nested = nested and data[end - 1] == _CLOSE
        while start < end:
            stop = end if separator == NO_SEPARATOR else _find(data, start, end, separator)
            first, last = _trim(data, start, stop, separator != NO_SEPARATOR, nested)
            start = stop + 1
            if rules.suffix_mark:
                last = _before_suffix(data, first, last, rules.suffix_mark)
            if rules.hexadecimal:
                kind, value = _parse_hex(data, first, last)
            else:
                kind, value = _parse(data, first, last)
            if new_marks and kind in (TEXT, NOT_HEX):
                tally.marks = _classes(data, first, last) & new_marks
                kind = NEW_MARK if tally.marks else kind
            if kind > MISSING:
                tally.fault, tally.cell = kind, cell
                return count
            if kind == MISSING:
                continue
            if (rules.has_padding and value == rules.padding) or (rules.prunes and value == -1):
                tally.skipped += 1
                continue
            if count == len(ids):
                return -1
            if kind == INTEGER and value < 0:
                tally.negatives += 1
                tally.minus_ones += value == -1
            if rules.height and not 0 <= value < rules.height:
                value, folded = _fold(data, first, last, kind, value, rules.height), folded + 1
            ids[count], sample_of[count] = value, cell
            count, texts = count + 1, texts + (kind == TEXT)
    tally.folded, tally.texts = folded, texts
    return count


@inline
def _parse_plain(data: Array, start: int, end: int) -> Any:
    """Most cells are a short integer or one word. Any other gives MISSING, for a closer look."""
    if end - start == 8:  # as hashed IDs mostly are
        first = np.uint64(start)
        word = _four_bytes(data, first) << np.uint64(32) | _four_bytes(data, first + np.uint64(4))
        letters, digits = _bytes_within(word, _A, _Z), _bytes_within(word, _ZERO, _ZERO + 9)
        if (letters | digits == _TOP_BITS) & ((letters != 0) | (data[first] == _ZERO)):
            return TEXT, _hash_word(word, 8), 0
    classes, value, word = 0, 0, np.uint64(0)
    for at in range(np.uint64(start), np.uint64(end)):
        classes |= _CLASSES[data[at]]
        value = 10 * value + (data[at] - _ZERO)
        word = word << np.uint64(8) | np.uint64(data[at])
    if classes == _DIGIT and end - start < 19 and (data[start] != _ZERO or end - start == 1):
        return INTEGER, value, classes
    if classes < _NOT_IN_WORDS and end - start > 4 and (classes > _DIGIT or data[start] == _ZERO):
        value = _hash_word(word, end - start) if end - start <= 8 else _hash(data, start, end)
        return TEXT, value, classes
    return MISSING, 0, classes


@inline
def _classes(data: Array, start: int, end: int) -> Any:
    classes = 0
    for at in range(np.uint64(start), np.uint64(end)):
        classes |= _CLASSES[data[at]]
    return classes


@inline
def _four_bytes(data: Array, at: Any) -> Any:
    """The compiler makes one load of them."""
    high = data[at] << 24 | data[at + np.uint64(1)] << 16
    return np.uint64(high | data[at + np.uint64(2)] << 8 | data[at + np.uint64(3)])


@inline
def _bytes_within(word: Any, lowest: int, highest: int) -> Any:
    """The top bit of each byte that lies in that range of ASCII."""
    from_lowest = word + _ONES * np.uint64(128 - lowest)
    beyond = word + _ONES * np.uint64(127 - highest)
    return from_lowest & ~(beyond | word) & _TOP_BITS


@inline
def _before_suffix(data: Array, start: int, end: int, mark: int) -> int:
    """Where the ID ends. IDs have dashes of their own, so only `-0` and `-1` are labels."""
    if mark == _MINUS:
        is_label = end - start > 2 and data[end - 2] == mark and data[end - 1] | 1 == _ZERO + 1
        return end - 2 if is_label else end
    for at in range(end - 1, start, -1):
        if data[at] == mark:
            return at
    return end


@inline
def _open_list(data: Array, start: int, end: int, classes: int, separator: int, tally: Any) -> Any:
    """The cell without its brackets, and what separates its elements if it is a list."""
    start, end = _trim(data, start, end, False, False)
    if separator == NO_SEPARATOR:
        return start, end, separator
    has_comma = classes & _CLASSES[_COMMA] != 0
    if end - start >= 2 and _is_bracketed(data, start, end, has_comma):
        tally.lists += 1
        if separator == DETECT:
            separator = _COMMA if has_comma else _SPACE
        return start + 1, end - 1, separator
    if separator != DETECT:
        return start, end, separator
    separator = _detect_separator(data, start, end, classes)
    if separator != NO_SEPARATOR:
        tally.lists += 1
        tally.doubtful_lists += _could_be_a_number(data, start, end, separator)
    return start, end, separator


@inline
def _is_bracketed(data: Array, start: int, end: int, has_comma: bool) -> Any:
    """Python's tuples and PostgreSQL's arrays are lists too, but `(no genres listed)` is not."""
    first, last = data[start], data[end - 1]
    if first == _OPEN_ROUND and last == _CLOSE_ROUND:
        return has_comma or _every_word_has_a_digit(data, start + 1, end - 1)
    return (first == _OPEN and last == _CLOSE) or (first == _OPEN_CURLY and last == _CLOSE_CURLY)


@inline
def _detect_separator(data: Array, start: int, end: int, classes: int) -> Any:
    """Prose has commas and spaces too, so they separate only what does not read as words."""
    spaced = classes & _CLASSES[_SPACE] != 0 and _find(data, start, end, _SPACE) < end
    for separator in (_BAR, _CARET, _COMMA, _SEMICOLON, _SPACE):
        if classes & _CLASSES[separator] and (spaced or separator != _SPACE):
            is_sure = separator in (_BAR, _CARET) or not spaced
            return (
                separator if is_sure or _every_word_has_a_digit(data, start, end) else NO_SEPARATOR
            )
    return NO_SEPARATOR


@inline
def _every_word_has_a_digit(data: Array, start: int, end: int) -> bool:
    while start < end:
        stop = _find(data, start, end, _SPACE)
        digits = 0
        for at in range(start, stop):
            digits += _is_digit(data[at])
        if stop > start and not digits:
            return False
        start = stop + 1
    return True


@inline
def _could_be_a_number(data: Array, start: int, end: int, separator: int) -> Any:
    """Whether it reads as 1,234,567 or, with a decimal comma, as 17850,0."""
    first = start + (data[start] == _MINUS)
    at = _skip_digits(data, first, end)
    grouped, groups = 0 < at - first <= 3, 0
    while first < at < end and data[at] == separator:
        stop = _skip_digits(data, at + 1, end)
        grouped &= stop - at == 4
        at, groups = stop, groups + 1
    return at == end and (grouped or (groups == 1 and separator == _COMMA))


@inline
def _parse(data: Array, start: int, end: int) -> Any:
    if start == end or _is_missing_word(data, start, end):
        return MISSING, 0
    first = start + (data[start] == _MINUS)
    point = _skip_digits(data, first, end)
    if point == first:
        return TEXT, _hash(data, start, end)
    if point < end:
        stop = _skip_digits(data, point + 1, end) if data[point] == _DOT else point
        if _is_exponent(data, stop, end, stop > point):
            return SCIENTIFIC, 0
        if stop < end:
            return TEXT, _hash(data, start, end)
        for at in range(point + 1, end):
            if data[at] != _ZERO:
                return FRACTION, 0
    if data[first] == _ZERO and point - first > 1:
        return TEXT, _hash(data, start, point)
    if not _fits(data, first, point, first > start):
        return INTEGER, _hash(data, start, point)
    value = 0
    for at in range(first, point):
        value = 10 * value + (data[at] - _ZERO)
    return INTEGER, -value if first > start else value


@inline
def _parse_hex(data: Array, start: int, end: int) -> Any:
    value, valid = 0, end - start <= 15
    for at in range(start, end):
        digit = _HEX[data[np.uint64(at)]]
        valid &= digit >= 0
        value = value << 4 | digit
    return (INTEGER if valid else NOT_HEX), value


@inline
def _fold(data: Array, start: int, end: int, kind: int, value: int, height: int) -> Any:
    """The ID modulo the height. An integer too long for int64 is folded digit by digit."""
    if kind == TEXT or end - start < len(_INT64_MAX_DIGITS):
        return value % height
    first = start + (data[start] == _MINUS)
    remainder = 0
    for at in range(first, _skip_digits(data, first, end)):
        remainder = (10 * remainder + (data[at] - _ZERO)) % height
    return -remainder % height if first > start else remainder


@inline
def _is_missing_word(data: Array, start: int, end: int) -> Any:
    if end - start > 4 or _is_digit(data[start]):
        return False
    word = 0
    for at in range(start, end):
        word = word << 8 | data[at]
    found = False
    for missing in _MISSING_CODES:
        found |= word == missing
    return found


@inline
def _is_exponent(data: Array, start: int, end: int, after_point: bool) -> Any:
    """`e+11` is one. `e11` is one only after a point: 12e45678 is a hexadecimal ID."""
    if end - start < 2 or data[start] | 0x20 != _E:
        return False
    signed = data[start + 1] == _PLUS or data[start + 1] == _MINUS
    first = start + 1 + signed
    return (
        (signed or after_point) and 0 < end - first <= 3 and _skip_digits(data, first, end) == end
    )


@inline
def _fits(data: Array, start: int, end: int, negative: bool) -> Any:
    most = len(_INT64_MAX_DIGITS)
    if end - start != most:
        return end - start < most
    for at in range(most):
        limit = _INT64_MAX_DIGITS[at] + (negative and at == most - 1)
        if data[start + at] != limit:
            return data[start + at] < limit
    return True


@inline
def _hash(data: Array, start: int, end: int) -> Any:
    state = np.uint64(0)
    for first in range(start, end, 8):
        word = np.uint64(0)
        for at in range(first, min(first + 8, end)):
            word = word << np.uint64(8) | np.uint64(data[np.uint64(at)])
        state = mix(state) ^ word
    return _hash_word(state, end - start)


@inline
def _hash_word(word: Any, length: int) -> Any:
    return np.int64(mix(word + np.uint64(length) * _GOLDEN) | np.uint64(1 << 63))


@inline
def _trim(data: Array, start: int, end: int, quotes: bool, brackets: bool) -> Any:
    while start < end and _is_trimmed(data[start], quotes, brackets):
        start += 1
    while start < end and _is_trimmed(data[end - 1], quotes, brackets):
        end -= 1
    return start, end


@inline
def _is_trimmed(byte: int, quotes: bool, brackets: bool) -> Any:
    is_bracket = brackets and byte in (_OPEN, _CLOSE)
    return byte <= _SPACE or (quotes and byte in (_QUOTE, _APOSTROPHE)) or is_bracket


@inline
def _find(data: Array, start: int, end: int, byte: int) -> int:
    while start < end and data[start] != byte:
        start += 1
    return start


@inline
def _skip_digits(data: Array, start: int, end: int) -> int:
    while start < end and _is_digit(data[np.uint64(start)]):
        start += 1
    return start


@inline
def _is_digit(byte: int) -> Any:
    return (byte >= _ZERO) & (byte <= _ZERO + 9)
