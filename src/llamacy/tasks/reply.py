"""The request that generates one reply, a token at a time."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from llamacy._support.arguments import Floats, Ids
from llamacy._support.warn import warn
from llamacy.chat.parts import Parsed
from llamacy.engine.probe import Probe
from llamacy.engine.request import DecodingRequest, Drafting, Draw
from llamacy.runtime.adapters import Adapters
from llamacy.tasks.reply_text import ReplyText
from llamacy.tasks.sampling import Chooser, no_choice
from llamacy.tasks.stream import Completion, with_parts
from llamacy.tasks.token_scores import TokenScore, as_arrays, token_score
from llamacy.tokenizer import Tokenizer, codec_of

if TYPE_CHECKING:
    from llamacy.chat.reply_parser import ReplyParser
    from llamacy.tasks.constraint import Constraint
    from llamacy.tasks.guide import Grammars, Guide

_Answer = TypeVar("_Answer")


class ReplySettings(NamedTuple):
    """The settings that all the replies of one call share.

    `max_length` is the most tokens of a sequence, and `max_tokens` the most of a reply. With
    `starts_text` a reply begins a new text, so SentencePiece's leading space is stripped from it.
    """

    tokenizer: Tokenizer
    decoder_start_id: int | None
    max_length: int
    max_tokens: int
    chooser: Chooser
    adapters: Adapters
    stop: tuple[str, ...]
    logprobs: int | None
    constraint: "Constraint | None"  # of `generate`
    grammars: "Grammars | None"  # of `chat`
    starts_text: bool
    drafting: Drafting | None
    pydantic_class: Any = None


def _warn_unless_valid(pydantic_class: Any, text: str) -> None:
    """A class may ask for more than its schema can say, in a validator of its own."""
    try:
        pydantic_class.model_validate_json(text)
    except ValueError as error:
        warn(f"a reply follows the schema, but fails its class's own checks: {error}")


class Reply(DecodingRequest):
    """A request that samples a token from each row of logits, until the reply ends.

    `pieces` has its text so far, and `scores` any log-probabilities, an end token's included.
    """

    def __init__(
        self, settings: ReplySettings, prompt: Ids, n_history: int, seed: int, probe: Probe | None
    ) -> None:
        start = settings.decoder_start_id
        tokens = prompt if start is None else np.array([start], np.int32)
        super().__init__(tokens, 0, None if start is None else prompt)
        self.adapters, self.n_history = settings.adapters, n_history
        self.drafting, self.probe = None if probe else settings.drafting, probe
        self.max_tokens = min(settings.max_tokens, settings.max_length - len(tokens))
        self.prompt, self._n_given = prompt, len(tokens)
        self._settings, self._seed = settings, seed
        # The given tokens and the generated ones, with room for more. It is copied when it is full.
        self._buffer = tokens
        self.restart()

    def restart(self) -> None:
        self.tokens, self.n_generated = self._buffer[: self._n_given], 0
        # A reply with no room for a token wants no logits, so it is done from the start.
        self.first_wanted = self._n_given - (self.max_tokens > 0)
        self.pieces: list[str] = []
        self._text = ReplyText(self._settings.stop)
        self.scores: list[TokenScore] = []
        self._constraint: Constraint | Guide | None = None
        self._ended = False

    def parser(self) -> "ReplyParser | None":
        """Returns a new parser for the text, if this is the reply of a chat."""
        settings = self._settings
        if not settings.grammars:
            return None
        return settings.grammars.rules.parser(settings.tokenizer, self.prompt, self._seed)

    def _new_constraint(self) -> "Constraint | Guide | None":
        grammars, constraint = self._settings.grammars, self._settings.constraint
        if grammars and grammars.are_needed and (parser := self.parser()):
            return grammars.guide(parser)
        return constraint and constraint.copy()

    def _ask(self, method: Callable[[], _Answer]) -> _Answer:
        try:
            return method()
        except KeyboardInterrupt:
            # That may have broken the constraint, and the reply may be another thread's.
            self.restart()
            raise

    def draw_from(self, logits: Floats) -> Draw:
        settings = self._settings
        self._constraint = self._constraint or self._new_constraint()
        allowed = self._ask(self._constraint.allowed) if self._constraint else b""
        return settings.chooser.draw(logits, allowed, self.tokens, self.n_generated, self._seed)

    def draw_ahead(self, logits: Floats, tokens: Ids) -> Draw:
        # With the random number of the true draw, a guess is likelier to agree with it.
        step = len(tokens) - self._n_given
        return self._settings.chooser.draw(logits, b"", tokens, step, self._seed)

    def forced_tokens(self) -> Sequence[int]:
        return self._ask(self._constraint.forced_tokens) if self._constraint else ()

    def consume(self, logits: Floats, token: int | None) -> None:
        if token is None or token < 0:
            raise no_choice()
        settings, tokenizer = self._settings, self._settings.tokenizer
        self._ended = token in tokenizer.eos_ids
        if settings.logprobs is not None:
            self.scores.append(token_score(logits[0], token, settings.logprobs))
        if not self._ended:
            starts_text = settings.starts_text and self.n_generated == 0
            self._append(token)
            self._add_piece(self._text.add(codec_of(tokenizer).reply_bytes(token, starts_text)))
            self._ended = self._text.stopped
            if self._constraint and not self._ended:
                self._ended = self._constraint.advance(token)
        if self._ended or self.n_generated == self.max_tokens:
            # The last token is never decoded.
            self._add_piece(self._text.finish())
            self._constraint = None
        else:
            self.tokens = self._buffer[: self._n_given + self.n_generated]

    def _append(self, token: int) -> None:
        length = self._n_given + self.n_generated
        if length == len(self._buffer):
            self._buffer = np.concatenate([self._buffer, np.empty(length + 32, np.int32)])
        self._buffer[length] = token
        self.n_generated += 1

    def _add_piece(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)

    def finish_reason(self, has_calls: bool) -> str:
        return ("tool_calls" if has_calls else "stop") if self._ended else "length"

    def completion(self) -> Completion:
        text = "".join(self.pieces)
        tokens = self._buffer[self._n_given : self._n_given + self.n_generated].copy()
        n_top, pydantic_class = self._settings.logprobs, self._settings.pydantic_class
        logprobs = {} if n_top is None else as_arrays(self.scores[: len(tokens)], n_top)
        parts = parser.parse_whole(text) if (parser := self.parser()) else Parsed(text)
        reason = self.finish_reason(bool(parts.tool_calls))
        if reason == "stop" and pydantic_class:
            _warn_unless_valid(pydantic_class, parts.content)
        completion = Completion(text, tokens, len(self.prompt), reason, self._seed, **logprobs)
        return with_parts(
            completion, parts, pydantic_class, self.probe.activations() if self.probe else {}
        )
