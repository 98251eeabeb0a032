"""The two kinds of work that the scheduler runs: decoding a sequence, and reading a whole text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamacy import _native
from llamacy._support.arguments import Floats, Ids
from llamacy._support.resource import Resource
from llamacy.engine.probe import Probe
from llamacy.modeling.loaded import LoadedModel
from llamacy.runtime.adapters import Adapters

NO_IDS = np.empty(0, np.int32)
NO_ADAPTERS = Adapters()


class Draw(NamedTuple):
    """One choice of a token, with the fields of the engine's lc_draw."""

    settings: _native.SamplingSettings
    logits: Floats  # [n_vocab]
    allowed: bytes | bytearray  # a bit for each token, or empty if all are allowed
    recent: Ids  # for the repetition penalty
    generated: Ids  # for the presence and frequency penalties
    seed: int
    step: int


class Drafting(NamedTuple):
    """Says that a request's tokens may be guessed ahead, and with which draft model, if any."""

    model: Resource[LoadedModel] | None = None


class Request(ABC):
    """One unit of work. If it fails by a fault of its own, that is left in `error`."""

    error: Exception | None = None
    n_cached: int | None = None  # the tokens of its prompt that were cached when it first started

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether it has its whole result."""


class Reading(NamedTuple):
    """What becomes of a text's hidden states and activations. The texts of a step share one."""

    mean: bool = False  # whether the hidden states are averaged into one row
    head: str = ""  # what they then go through, if anything; see `Definition.trace_head`
    reduce: Callable[[Floats], NDArray[Any]] | None = None  # shortens each row of the head's
    capture: tuple[str, ...] = ()
    pool: str | None = None  # "mean" or "last", for one row of each activation


class TextRequest(Request):
    """A text to encode whole, with no cache. It gets `values` and `activations`.

    Args:
        tokens: Its token ids, `[n_tokens]`.
        rows: The rising indices of the tokens whose hidden states are read.
        reading: What becomes of those.
        token_types: Each token's segment, if it has two.
        targets: For the head "scores", the token that each row predicts.
    """

    def __init__(
        self,
        tokens: Ids,
        rows: ArrayLike,
        reading: Reading,
        token_types: Ids | None = None,
        targets: Ids = NO_IDS,
    ) -> None:
        self.tokens, self.rows, self.reading = tokens, np.asarray(rows, np.intp), reading
        self.token_types, self.targets = token_types, targets
        self.values: NDArray[Any] | None = None
        self.activations: dict[str, Floats] = {}

    @property
    def done(self) -> bool:
        return self.values is not None

    def input_ids(self) -> Ids:
        """Returns the ids to encode."""
        return self.tokens


class DecodingRequest(Request):
    """A sequence to decode, which consumes logits and may append tokens in response.

    Args:
        tokens: The token ids so far, `[n_tokens]`.
        first_wanted: The index of the first token whose logits it still needs.
        encoder_input: The token ids for the encoder of an encoder-decoder model, or None.
    """

    adapters = NO_ADAPTERS  # added to the context's own
    fork_lengths: tuple[int, ...] = ()  # the lengths of prefixes that later requests will copy
    n_history = 0  # the tokens that a chat's next turn is sure to start with, if that is known
    worth_caching = True  # whether to keep its sequence once it is done
    drafting: Drafting | None = None
    probe: Probe | None = None
    last_seq_id = 0
    max_tokens = 0  # the most that it generates
    n_generated = 0
    watched = False  # whether its caller is told of each new token
    streamed = False  # whether a reader is waiting for each new token
    n_read = 0  # of the generated tokens of a streamed request

    def __init__(self, tokens: Ids, first_wanted: int, encoder_input: Ids | None) -> None:
        self.tokens = tokens
        self.first_wanted = first_wanted
        self.encoder_input = NO_IDS if encoder_input is None else encoder_input

    @property
    def done(self) -> bool:
        return self.first_wanted >= len(self.tokens)

    def draw_from(self, logits: Floats) -> Draw | None:
        """Says how to choose a token from `logits`, `[1, n_vocab]`, if the request samples."""
        return None

    def draw_ahead(self, logits: Floats, tokens: Ids) -> Draw:
        """Says how to guess what follows `tokens`, which are the request's and then drafts.

        Only a request that has `drafting` is asked.
        """
        raise NotImplementedError

    def forced_tokens(self) -> Sequence[int]:
        """Returns the tokens that spell the text that must come next, if a constraint has any."""
        return ()

    @abstractmethod
    def consume(self, logits: Floats, token: int | None) -> None:
        """Receives the next wanted logits, `[n_rows, n_vocab]`, and the token of any draw.

        The scheduler advances `first_wanted` past those rows afterwards.
        """

    @abstractmethod
    def restart(self) -> None:
        """Goes back to the start, because Ctrl-C may have left `consume` half done."""
