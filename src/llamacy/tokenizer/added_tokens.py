"""Finding added tokens in a text, by the rules of `tokenizers`."""

import re
from collections.abc import Iterator, Mapping

from llamacy._support.patterns import any_of
from llamacy.tokenizer.vocabulary import AddedFlags

_WORD_CHARACTER, _SPACES = re.compile(r"\w"), re.compile(r"\s+")


class AddedTokens:
    """Some added tokens, by their spellings."""

    def __init__(self, ids: Mapping[str, int], flags: AddedFlags) -> None:
        self._ids, self._flags, self._pattern = ids, flags, any_of(ids)

    def cut(self, text: str) -> Iterator[tuple[int, int, int | None]]:
        """Yields the start and end of each token with its id, and of each text between with None.

        A token's range has the spaces that it absorbs.
        """
        done, flags = 0, self._flags
        for match in self._pattern.finditer(text) if self._ids else ():
            token, (start, end) = self._ids[match[0]], match.span()
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if token in flags.single_word and _WORD_CHARACTER.search(neighbours):
                continue
            if token in flags.lstrip:
                start = done + len(text[done:start].rstrip())
            if token in flags.rstrip and (spaces := _SPACES.match(text, end)):
                end = spaces.end()
            if done < start:
                yield done, start, None
            yield start, end, token
            done = end
        if done < len(text):
            yield done, len(text), None
