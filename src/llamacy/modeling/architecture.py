"""What the file of a model family defines: one subclass of Decoder, of Encoder, or of both."""

from abc import ABC, abstractmethod
from typing import ClassVar

from llamacy import _native
from llamacy._support.settings import Settings
from llamacy.errors import UnsupportedError
from llamacy.modeling.conversion import Conversion
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


class Architecture:
    """A family of models, with the settings of one file.

    `__init__` reads the settings, which are the GGUF metadata under the family's name. A file with
    a setting that nothing reads, or a tensor that nothing traces, is refused.
    """

    name: ClassVar[str]  # GGUF's `general.architecture`, and the module's name with _ for -
    conversion: ClassVar[Conversion]
    classifier_pooling = "cls"  # which of a text's hidden states a classifier of texts reads
    # The tokens between the two texts of a pair, or None if the kind of vocabulary tells.
    n_separators: int | None = None

    def __init__(self, settings: Settings) -> None:
        self.n_embd = settings.integer("embedding_length")
        # Of the decoder, if there is an encoder too.
        self.n_layer = settings.integer("block_count", most=_native.MAX_LAYERS)
        self.n_ctx_train = settings.integer("context_length")

    def classifier(self, t: Tracer, x: Tensor) -> Tensor:
        """Traces the way from hidden states to scores, `[n, n_labels]`."""
        return t.linear("cls.output", x, t.rows_of("cls.output.weight"))


class Decoder(Architecture, ABC):
    """A family that predicts the next token."""

    classifier_pooling = "last"

    @abstractmethod
    def decoder(self, t: Tracer) -> Tensor:
        """Traces the way from the tokens to the last layer's output, `[n_tokens, n_embd]`."""

    @abstractmethod
    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        """Traces the way from there to the hidden states that users see as embeddings."""

    def head(self, t: Tracer, x: Tensor) -> Tensor:
        """Traces the way from hidden states to logits, `[n_wanted, n_vocab]`."""
        return t.logits(x)

    def mtp_head(self, t: Tracer) -> tuple[Tensor, Tensor] | None:
        """Traces the file's head for multi-token prediction, if it has one.

        The head takes each token with the input "hidden", the hidden state that predicted it. It
        returns its own hidden states and the logits of the tokens that follow.
        """
        return None


class Encoder(Architecture, ABC):
    """A family that reads whole texts."""

    @abstractmethod
    def encoder(self, t: Tracer) -> Tensor:
        """Traces the way from the tokens to their hidden states, `[n_tokens, n_embd]`."""

    def mask_head(self, t: Tracer, x: Tensor) -> Tensor:
        """Traces the way from hidden states to the logits of masked tokens, `[n, n_vocab]`."""
        raise UnsupportedError(f"a {self.name} model has no head for masked tokens")
