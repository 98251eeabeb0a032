"""Cutting a long text into pieces that have, together, the ids of the whole.

`tokenizers` takes 150 bytes for each character, aborts the process if it cannot have them, and
cannot be interrupted. So it is given a little at a time.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator

PIECE_LENGTH = 1 << 15
MAX_PIECE_LENGTH = 1 << 22

# Every pre-tokenizer ends a word at these places, unless a few characters nearby say otherwise:
# after a letter or a digit, before a space, and after a line.
_WORD_ENDS = re.compile(r"(?<=[^\W_])(?=\W)|(?<=\S)(?= )|(?<=\S\n)(?=\S)|(?<=\S\r\n)(?=\S)")


def _next_cut(text: str, start: int, reach: int, is_safe: Callable[[str, str], bool]) -> int:
    at = start + PIECE_LENGTH
    while at < len(text):
        if at - start > MAX_PIECE_LENGTH:
            raise ValueError(
                f"from index {start}, the text has no break between words for more than the limit "
                f"of {MAX_PIECE_LENGTH} characters"
            )
        if not (match := _WORD_ENDS.search(text, at, at + PIECE_LENGTH)):
            at += PIECE_LENGTH - 1
            continue
        at = match.start()
        is_mark = unicodedata.category(text[at]).startswith("M")
        if not is_mark and is_safe(text[at - reach : at], text[at : at + reach]):
            return at
        at += 1 if is_mark else reach // 4 + 1
    return len(text)


def piece_ranges(
    text: str, reach: int, is_safe: Callable[[str, str], bool]
) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each piece.

    `is_safe` is given `reach` characters from each side of the end of a word, and says whether they
    have the same ids apart as together.
    """
    start = 0
    while start < len(text):
        end = _next_cut(text, start, reach, is_safe)
        yield start, end
        start = end
