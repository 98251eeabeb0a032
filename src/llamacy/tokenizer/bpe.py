"""Byte-pair encoding, for byte-level and SentencePiece vocabularies.

The merging is ours, and not that of `tokenizers`, to shorten the time to the first token. That
library holds the GIL while it checks and indexes every merge, which takes several times as long as
loading a small model's weights. Ours is ready once it has hashed the file's strings.
"""

import numpy as np
from numpy.typing import NDArray

from llamacy._native import BytePairEncoder, StringTable
from llamacy.tokenizer.vocabulary import TokenType, Vocabulary


def _ranks_by_score(vocabulary: Vocabulary) -> NDArray[np.int64]:
    """Ranks the tokens that SentencePiece may merge: the best score first, then the longest."""
    count = len(vocabulary.tokens)
    scores = vocabulary.settings.numbers("scores", count).astype(float)
    lengths = np.fromiter(map(len, vocabulary.tokens), np.int64, count)
    ranks = np.empty(count, np.int64)
    ranks[np.lexsort((-lengths, -scores))] = np.arange(count)
    ranks[~np.isin(vocabulary.kinds, (TokenType.NORMAL, TokenType.USER_DEFINED))] = -1
    return ranks


def build_encoder(vocabulary: Vocabulary, *, whole_words: bool = False) -> BytePairEncoder:
    """Returns a vocabulary's encoder. With `whole_words`, a word that is a token is not merged."""
    settings, tokens = vocabulary.settings, StringTable(vocabulary.tokens)
    merges, ranks = None, np.empty(0, np.int64)
    if vocabulary.family == "gpt2" or "merges" in settings:
        merges = StringTable(settings.texts("merges") if "merges" in settings else ())
    else:
        ranks = _ranks_by_score(vocabulary)
    # A byte-level vocabulary leaves out a byte that it has no token for, as `tokenizers` does.
    byte_tokens, unknown = [-1] * 256, -1
    if vocabulary.family == "llama":
        byte_tokens = [tokens.find(f"<0x{byte:02X}>") for byte in range(256)]
        unknown = next(iter(vocabulary.of_kind(TokenType.UNKNOWN).values()), -1)
    special = {tokens.find(str(token)) for token in vocabulary.special}
    return BytePairEncoder(tokens, merges, ranks, special, byte_tokens, unknown, whole_words)
