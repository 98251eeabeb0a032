"""The range of characters that each token has in its text, by the rules of `tokenizers`."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TypeAlias

from llamacy.tokenizer.vocabulary import TokenType, Vocabulary

Span: TypeAlias = tuple[int, int]

_BYTE_LEVEL_SPACE = "Ġ"


def moved(spans: Iterable[Span], n_inserted: int, start: int) -> list[Span]:
    """Places spans in a text that starts at `start`, without the characters put before it.

    Those count as part of its first character.
    """
    return [
        (start + max(first - n_inserted, 0), start + max(end - n_inserted, 1))
        for first, end in spans
    ]


def spans_of_pieces(vocabulary: Vocabulary, text: str, ids: Sequence[int]) -> list[Span]:
    """Returns the spans of a SentencePiece text's tokens. A byte has its whole character's."""
    starts = list(accumulate((len(character.encode()) for character in text), initial=0))
    character_at = [i for i in range(len(text)) for _ in range(starts[i + 1] - starts[i])]
    spans, done = [], 0
    for token in ids:
        first = character_at[done]
        if vocabulary.kinds[token] == TokenType.UNKNOWN:
            # It stands for a whole run of characters that have no token.
            end = first + 1
            while end < len(text) and text[end] not in vocabulary.ids:
                end += 1
            done = starts[end]
        else:
            is_byte = vocabulary.kinds[token] == TokenType.BYTE
            done += 1 if is_byte else len(vocabulary.tokens[token].encode())
        done = min(done, starts[-1])
        spans.append((first, character_at[done - 1] + 1))
        done = min(done, starts[-1] - 1)
    return spans


def without_spaces(
    vocabulary: Vocabulary, text: str, ids: Sequence[int], spans: Sequence[Span], keeps_first: bool
) -> list[Span]:
    """Takes the spaces at either end out of each token's span, as RoBERTa's tokenizer does.

    With `keeps_first`, one space at the start of the text stays.
    """
    trimmed = []
    for token, (start, end) in zip(ids, spans, strict=True):
        is_added = vocabulary.kinds[token] != TokenType.NORMAL
        spelling = text[start:end] if is_added else vocabulary.tokens[token]
        spelling = spelling.replace(_BYTE_LEVEL_SPACE, " ")
        n_leading, n_trailing = (
            len(spelling) - len(each) for each in (spelling.lstrip(), spelling.rstrip())
        )
        if not (keeps_first and start == 0 and n_leading == 1):
            start = min(start + n_leading, end)
        trimmed.append((start, max(end - n_trailing, start) if end >= n_trailing else end))
    return trimmed
