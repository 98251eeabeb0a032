"""The tokens and merges of a BPE model."""

import itertools
from collections.abc import Collection
from typing import Any

from llamacy.tokenizer.vocabulary import TokenType, Vocabulary


def _splits(token: str) -> list[tuple[str, str]]:
    return [(token[:cut], token[cut:]) for cut in range(min(len(token), 256) - 1, 0, -1)]


def _merges(vocabulary: Vocabulary, pieces: dict[str, int], whole: bool) -> list[tuple[str, str]]:
    """None makes a special token, so no text can."""
    settings = vocabulary.settings
    if vocabulary.family == "gpt2" or "merges" in settings:
        listed = settings.texts("merges") if "merges" in settings else ()
        if not whole:
            made = map(str.replace, listed, *map(itertools.repeat, (" ", "", 1)))
            listed = tuple(itertools.compress(listed, map(pieces.__contains__, made)))
        pairs = (merge.partition(" ")[::2] for merge in listed)
        return [(a, b) for a, b in pairs if a + b not in vocabulary.special]
    # SentencePiece joins whichever neighbours make the piece with the best score.
    kinds, scores = (
        vocabulary.kinds.tolist(),
        settings.numbers("scores", len(vocabulary.tokens)).tolist(),
    )
    usable = {
        p: i for p, i in pieces.items() if kinds[i] in (TokenType.NORMAL, TokenType.USER_DEFINED)
    }
    best_first = sorted(usable, key=lambda piece: (-scores[usable[piece]], -len(piece)))
    return [
        (a, b) for piece in best_first for a, b in _splits(piece) if a in usable and b in usable
    ]


def tables(
    vocabulary: Vocabulary, words: Collection[str] | None, whole_words: bool
) -> dict[str, Any]:
    """With `words`, only what can occur in those, which gives them the same ids."""
    numbered = zip(vocabulary.tokens, itertools.count())
    if words is None:
        pieces = dict(numbered)
    else:
        parts = {
            word[start:end]
            for word in words
            for start in range(len(word))
            for end in range(start + 1, min(start + vocabulary.longest, len(word)) + 1)
        }
        parts |= vocabulary.of_kind(TokenType.BYTE, TokenType.UNKNOWN).keys()
        pieces = dict(itertools.compress(numbered, map(parts.__contains__, vocabulary.tokens)))
    merges = _merges(vocabulary, pieces, words is None)
    for token in vocabulary.special if whole_words else ():
        pieces.pop(token, None)
    if words is not None:
        merges = [(a, b) for a, b in merges if a in pieces and b in pieces]
    return {"vocab": pieces, "merges": merges}
