"""The tokens and merges of a BPE model."""

import itertools
from typing import Any

from llamacy.tokenizer.vocabulary import TokenType, Vocabulary


def _splits(token: str) -> list[tuple[str, str]]:
    return [(token[:cut], token[cut:]) for cut in range(min(len(token), 256) - 1, 0, -1)]


def _merges(vocabulary: Vocabulary, pieces: dict[str, int]) -> list[tuple[str, str]]:
    """Returns the merges, less any that would make a special token out of text."""
    settings = vocabulary.settings
    if vocabulary.family == "gpt2" or "merges" in settings:
        listed = settings.texts("merges") if "merges" in settings else ()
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


def tables(vocabulary: Vocabulary, whole_words: bool) -> dict[str, Any]:
    """Returns the vocabulary and the merges, as `tokenizers` takes them."""
    pieces = dict(zip(vocabulary.tokens, itertools.count()))
    merges = _merges(vocabulary, pieces)
    for token in vocabulary.special if whole_words else ():
        pieces.pop(token, None)
    return {"vocab": pieces, "merges": merges}
