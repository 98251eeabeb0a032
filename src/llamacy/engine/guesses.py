"""The guesses of one request's next tokens, and how often guesses like them were right."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llamacy._support.arguments import Floats, Ids
from llamacy.engine.request import DecodingRequest


class Kind(NamedTuple):
    """A class of guesses, with the share of them that is taken to be right before any is seen."""

    source: str
    prior: float


FORCED = Kind("constraint", 0.9)
# A repeat is known by the length of the n-gram that it has in common with the earlier text.
_REPEATS = {
    length: Kind("n-gram", prior)
    for length, prior in {1: 0.17, 2: 0.33, 3: 0.5, 4: 0.62, 6: 0.75, 9: 0.86, 16: 0.94}.items()
}
_LONGEST = max(_REPEATS)
_REPEAT_OF = [_REPEATS[max(n for n in _REPEATS if n <= max(i, 1))] for i in range(_LONGEST + 1)]
# N-grams are sought among so many of the latest tokens.
_SEARCHED_TOKENS = 1 << 15
# A prior counts for so many guesses, and each guess for less than the next.
_PRIOR_WEIGHT = 6
_FADING = 0.97
# The most hidden states that wait for an MTP head.
_MOST_UNREAD = 64


def _last_match(text: bytes, n_tokens: int, end: int) -> int:
    """Returns where the text's last `n_tokens` last occur in `text[:end]`, as an end; or 0."""
    size = 4 * n_tokens
    ngram = text[-size:]
    while (start := text.rfind(ngram, 0, end)) > 0 and start % 4:
        end = start + size - 1
    return start + size if start >= 0 else 0


def repeats(tokens: Ids) -> Iterator[tuple[int, Kind]]:
    """Yields what followed the latest of the longest earlier matches of the end of `tokens`."""
    text = tokens.tobytes()
    length, end = 0, len(text) - 4
    for n_tokens in _REPEATS:
        if not (found := _last_match(text, n_tokens, end)):
            break
        length, end = n_tokens, found
    # A repeat that reaches the end of the text goes round again.
    while length:
        for token in tokens[end // 4 : end // 4 + _LONGEST].tolist():
            yield token, _REPEAT_OF[min(length, _LONGEST)]
            length += 1


class Guesses:
    """`tokens` follow the request's, and `chances[i]` is that of all up to i being right."""

    def __init__(self, request: DecodingRequest) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.chances: list[float] = []
        self._kinds: list[tuple[Kind, ...]] = []  # of each token
        self._start = len(request.tokens)
        self._counts: dict[Kind, tuple[float, float]] = {}  # the right ones, and all
        self._free: Iterator[tuple[int, Kind]] | None = None
        self._next_free: tuple[int, Kind] | None = None
        # For an MTP head: each token that it has yet to read, with the state that predicted it.
        self.unread: deque[tuple[int, Floats]] = deque(maxlen=_MOST_UNREAD)
        self._hidden: tuple[int, Floats] | None = None

    # ---- What has been learnt ----

    def rate(self, kind: Kind) -> float:
        """Returns the chance that a guess of this kind is right, if those before it are."""
        n_right, n_all = self._counts.get(kind, (0, 0))
        return (n_right + _PRIOR_WEIGHT * kind.prior) / (n_all + _PRIOR_WEIGHT)

    def fade(self, kind: Kind) -> None:
        """Moves a rate toward its prior, so that a kind that is out of use gets another try."""
        self._count(kind, 0, 0)

    def _count(self, kind: Kind, n_right: int, n_all: int) -> None:
        before = self._counts.get(kind, (0, 0))
        self._counts[kind] = _FADING * before[0] + n_right, _FADING * before[1] + n_all

    def record_hidden(self, rows: Floats) -> None:
        """Takes a step's hidden states, the first of which predicts the request's next token."""
        self._file_hidden()
        self._hidden = len(self.request.tokens), rows

    def _file_hidden(self) -> None:
        if self._hidden:
            (start, rows), self._hidden = self._hidden, None
            self.unread += zip(self.request.tokens[start:].tolist(), rows, strict=False)

    def start_over(self) -> None:
        """Learns from the tokens that came, even of guesses that were not tried, and drops all."""
        came = self.request.tokens[self._start :][: len(self.tokens)].tolist()
        for token, guess, kinds in zip(came, self.tokens, self._kinds, strict=False):
            for kind in kinds:
                self._count(kind, token == guess, 1)
            if token != guess:
                break
        self._file_hidden()
        self._start = len(self.request.tokens)
        self.tokens, self.chances, self._kinds = [], [], []
        forced = self.request.forced_tokens()
        self._free = ((token, FORCED) for token in forced) if forced else None
        self._next_free = None

    # ---- Guessing ----

    @property
    def chance(self) -> float:
        """The chance that all the guesses so far are right."""
        return self.chances[-1] if self.chances else 1.0

    @property
    def has_room(self) -> bool:
        # A reply's last token is never decoded.
        return self.request.n_generated + len(self.tokens) + 1 < self.request.max_tokens

    def text(self) -> Ids:
        """Returns the request's tokens and then the guesses."""
        tokens = self.request.tokens
        return np.concatenate([tokens, np.array(self.tokens, np.int32)]) if self.tokens else tokens

    def free_guess(self) -> tuple[int, Kind] | None:
        """Returns a guess of the next token that needs no model: a forced one, or a repeat."""
        if self._free and not self._next_free:
            self._next_free = next(self._free, None)
        if not self._next_free:
            text = self.text()[-_SEARCHED_TOKENS:]
            if len(source := self.request.encoder_input):
                text = np.concatenate([source, text])
            self._free = repeats(text)
            self._next_free = next(self._free, None)
        return self._next_free

    def add(self, token: int, *kinds: Kind) -> None:
        """Adds a guess, whose chance is that of the first of its kinds."""
        self.chances.append(self.chance * self.rate(kinds[0]))
        self.tokens.append(token)
        self._kinds.append(kinds)
        if not self._next_free or self._next_free[0] != token:
            self._free = None
        self._next_free = None
