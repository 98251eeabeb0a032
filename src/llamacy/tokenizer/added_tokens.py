"""Finding added tokens in a text, by the rules of `tokenizers`."""

import re
from collections.abc import Mapping

from llamacy._support.patterns import any_of
from llamacy.tokenizer.vocabulary import AddedFlags

_WORD_CHARACTER = re.compile(r"\w")


class AddedTokens:
    """Some added tokens, by their spellings."""

    def __init__(self, ids: Mapping[str, int], flags: AddedFlags) -> None:
        self._ids, self._flags, self._pattern = ids, flags, any_of(ids)

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """Returns the texts around the tokens, and the tokens' ids, of which there is one fewer."""
        texts: list[str] = []
        ids: list[int] = []
        done, flags = 0, self._flags
        for match in self._pattern.finditer(text) if self._ids else ():
            token, (start, end) = self._ids[match[0]], match.span()
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if token not in flags.single_word or not _WORD_CHARACTER.search(neighbours):
                texts.append(text[done:start])
                ids.append(token)
                done = end
        texts.append(text[done:])
        for index, token in enumerate(ids):
            if token in flags.lstrip:
                texts[index] = texts[index].rstrip()
            if token in flags.rstrip:
                texts[index + 1] = texts[index + 1].lstrip()
        return texts, ids
