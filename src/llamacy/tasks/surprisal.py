"""The log-probability of each token of a text, and the sums by word."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy._support.progress import Progress
from llamacy._support.resource import handle_of
from llamacy.chat.messages import Messages
from llamacy.engine.request import Reading, TextRequest
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.tasks import inputs
from llamacy.tasks.jobs import Job, ManyInputs
from llamacy.tasks.masks import mask_of
from llamacy.tasks.texts import max_tokens, too_long, values_of
from llamacy.tasks.waiting import finish
from llamacy.tasks.workspace import Target, check_decodes, model_of
from llamacy.tokenizer import vocabulary_of

_SCORES = Reading(head="scores")


class Word(NamedTuple):
    """A word of a text: its characters, where they are, and the sum over its tokens."""

    text: str
    start: int
    end: int
    logprob: float


@dataclass(frozen=True, eq=False)
class TokenLogprobs:
    """The result of `token_logprobs` for one text. All its logarithms are natural ones.

    Attributes:
        text: The text, or None if it was given as ids or as messages.
        tokens: The token ids, `[n_tokens]`, with any BOS and EOS.
        offsets: Each token's start and end in `text`, `[n_tokens, 2]`; or None with that.
        logprobs: Each token's log-probability, `[n_tokens]`. It is NaN for a token that nothing
            predicts: the first, and for a masked model those that begin and end the text.
        entropy: That of the distribution from which each token was predicted, `[n_tokens]`.
        words_start: Where the words begin in `text`, which is after any BOS that it spells.
    """

    text: str | None
    tokens: Ids
    offsets: Ids | None
    logprobs: Floats
    entropy: Floats
    words_start: int = 0

    def words(self) -> list[Word]:
        """Returns the words, which are what stands between spaces, with their tokens' sums.

        A token of spaces counts for the next word, if any. Words that share a token count as one.
        The first word's sum is NaN unless a BOS stands before it, to predict it from.
        """
        if self.text is None or self.offsets is None:
            raise ValueError("words need a text that was given as a str")
        text, start = self.text, self.words_start
        spans = [word.span() for word in re.compile(r"\S+").finditer(text, start)]
        starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
        # A BOS, an added EOS, and spaces at the text's end belong to no word.
        counts = (self.offsets[:, 1] > start) & (self.offsets[:, 0] < (ends[-1] if spans else 0))
        offsets, logprobs = self.offsets[counts], self.logprobs[counts].tolist()
        firsts = np.searchsorted(ends, offsets[:, 0], "right")
        lasts = np.maximum(np.searchsorted(starts, offsets[:, 1]) - 1, firsts)
        groups: list[tuple[int, int, list[float]]] = []  # a first word, a last one, and logprobs
        for first, last, logprob in zip(firsts.tolist(), lasts.tolist(), logprobs, strict=True):
            own: list[float] = []
            if groups and first <= groups[-1][1]:
                first, earlier_last, own = groups.pop()
                last = max(last, earlier_last)
            own.append(logprob)
            groups.append((first, last, own))
        ranges = [(spans[first][0], spans[last][1], own) for first, last, own in groups]
        return [Word(text[start:end], start, end, math.fsum(own)) for start, end, own in ranges]


class _Masked(TextRequest):
    """A text with one token hidden. A text has many of these, so they share its ids."""

    def __init__(self, tokens: Ids, index: int, mask_id: int) -> None:
        super().__init__(tokens, [index], _SCORES, targets=tokens[index : index + 1])
        self._mask_id = mask_id

    def input_ids(self) -> Ids:
        ids = self.tokens.copy()
        ids[self.rows] = self._mask_id
        return ids


def _window_starts(n_tokens: int, width: int, stride: int) -> range:
    return range(0, max(n_tokens - width, 0) + stride, stride)


def _added_bos(model: Model) -> int | None:
    """Returns the BOS that the tokenizer adds, if any. Ids are scored without a tokenizer too."""
    try:
        vocabulary = vocabulary_of(model.tokenizer)
    except UnsupportedError:
        return None
    return vocabulary.bos if vocabulary.add_bos else None


class _Text(Job[TokenLogprobs]):
    """A text that a decoder reads in windows. Each scores the tokens that the one before lacked."""

    def __init__(
        self, model: Model, given: Any, width: int, stride: int | None, parse_special: bool
    ) -> None:
        self._text = given if isinstance(given, str) else None
        self._ids, self._offsets = inputs.ids_and_offsets(model, given, parse_special)
        if len(self._ids) > width and stride is None:
            raise too_long(len(self._ids), width, "a stride would score it in windows")
        self._model, self._width, self._stride = model, width, stride or width
        self._first, self._n_scored = 1, 0  # the scored tokens are so many from that index

    def _requests(self) -> Iterator[TextRequest]:
        ids, done = self._ids, 1
        # Later windows repeat the BOS in place of their first token.
        repeats_bos = len(ids) > self._width and ids[0] == _added_bos(self._model)
        for start in _window_starts(len(ids), self._width, self._stride) if len(ids) > 1 else ():
            end = min(start + self._width, len(ids))
            # The last token predicts nothing in its window.
            window = ids[start : end - 1].copy()
            if repeats_bos:
                window[0] = ids[0]
            yield TextRequest(
                window, np.arange(done, end) - start - 1, _SCORES, targets=ids[done:end]
            )
            done = end

    def requests(self) -> list[TextRequest]:
        return list(self._requests())

    def result(self, requests: Sequence[TextRequest]) -> TokenLogprobs:
        scores, done = np.full((2, len(self._ids)), np.nan, np.float32), self._first
        for values in map(values_of, requests):
            scores[:, done : done + len(values)] = values.T
            done += len(values)
        self._n_scored = done - self._first
        start = 0
        if self._offsets is not None and self._ids[0] == self._model.tokenizer.bos_id:
            start = int(self._offsets[0, 1])
        return TokenLogprobs(self._text, self._ids, self._offsets, scores[0], scores[1], start)

    def is_finite(self, result: TokenLogprobs) -> bool:
        return int(np.isfinite(result.logprobs).sum()) == self._n_scored


class _MaskedText(_Text):
    """A text whose tokens are hidden in turn, each in the window where it is most central."""

    def _requests(self) -> Iterator[TextRequest]:
        ids, vocabulary = self._ids, vocabulary_of(self._model.tokenizer)
        self._first, end = int(ids[0] == vocabulary.bos), len(ids) - int(ids[-1] == vocabulary.eos)
        opening, inner, closing = ids[: self._first], ids[self._first : end], ids[end:]
        width, mask_id = self._width - len(opening) - len(closing), mask_of(self._model, "")[1]
        stride, done = min(self._stride, width), 0
        for start in (starts := _window_starts(len(inner), width, stride)):
            window = np.concatenate([opening, inner[start : start + width], closing])
            last = len(inner) if start == starts[-1] else start + (width + stride) // 2
            for index in range(done, last):
                yield _Masked(window, len(opening) + index - start, mask_id)
            done = last


def texts_to_score(
    m: Target, texts: Any, stride: int | None, parse_special: bool, errors: str
) -> ManyInputs[TokenLogprobs]:
    model, width = model_of(m), max_tokens(m)
    definition = handle_of(model).definition
    if definition.is_encoder_decoder:
        raise UnsupportedError("token_logprobs needs a decoder-only model; score() takes this one")
    if definition.decodes:
        check_decodes(m)
    else:
        mask_of(model, "token_logprobs")
    if width < 3:
        raise ValueError(f"token_logprobs needs room for 3 tokens, and the context holds {width}")
    if stride is not None:
        stride = arguments.integer("stride", stride, 1, width - 1)
    job = _Text if definition.decodes else _MaskedText

    def prepare(index: int, text: Any) -> _Text:
        return job(model, text, width, stride, parse_special)

    return ManyInputs(m, texts, prepare, "text", errors)


def token_logprobs(
    m: Target,
    texts: str | IdsLike | Messages | Iterable[Any],
    *,
    stride: int | None = None,
    parse_special: bool = False,
    progress: Progress = None,
) -> Any:
    """Scores each token of a text. It returns a TokenLogprobs, or a list of them for many texts.

    A decoder predicts a token from those before it. A masked model predicts it from all the others,
    in a pass for each token, which gives pseudo-log-likelihoods.

    Args:
        m: A Model or an Engine; or a Context, to choose the adapters, and by `n_ctx` the window.
        texts: A text, its token ids or a list of messages, or an iterable of those.
        stride: A text that is too long is scored in windows as long as the model takes, which start
            so many tokens apart. If the tokenizer adds a BOS, each has that as its first token.
            Without a stride, such a text raises as in `embed`.
        parse_special: Whether the spelling of a special token in a text becomes that token.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    return finish(
        texts_to_score(m, texts, stride, parse_special, "raise").results(progress, "Scoring")
    )
