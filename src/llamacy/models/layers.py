"""The layers that architectures are made of."""

import math

from llamacy import tensor as lt
from llamacy._settings import Settings
from llamacy.errors import ModelFileError
from llamacy.models.dimensions import Dimensions
from llamacy.models.rope import rope_frequencies
from llamacy.models.weights import Weights
from llamacy.tensor import Tensor


class Network:
    """A model being traced into a graph. Each layer checks the shapes of the weights it takes."""

    def __init__(self, weights: Weights, settings: Settings, size: Dimensions) -> None:
        self.settings = settings
        self.size = size
        self.unused = set(weights.entries)
        self._weights = weights
        self.graph = lt.Graph()
        # In the order of LC_INPUT_TOKENS and its fellows.
        self.tokens = self.graph.input("tokens", ("tokens",), "int32")
        self.positions = self.graph.input("positions", ("tokens",), "int32")
        self._wanted_rows = self.graph.input("wanted_rows", ("wanted",), "int32")

    def has(self, name: str) -> bool:
        return name in self._weights.entries

    def weight(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise ModelFileError(f"the tensor {name} is missing")
        found = self._weights.entries[name].shape
        if found != shape:
            raise ModelFileError(f"{name} has shape {found}, but the settings imply {shape}")
        self.unused.discard(name)
        return self.graph._adopt(self._weights.tensors[name])

    def wanted(self, x: Tensor) -> Tensor:
        """Only the rows of the tokens that have an output."""
        return lt.take_rows(x, self._wanted_rows)

    def embed(self) -> Tensor:
        table = self.weight("token_embd.weight", self.size.n_vocab, self.size.n_embd)
        return lt.take_rows(table, self.tokens)

    def linear(self, name: str, x: Tensor, width: int) -> Tensor:
        y = lt.matmul(x, self.weight(f"{name}.weight", width, x.shape[1]))
        return y + self.weight(f"{name}.bias", width) if self.has(f"{name}.bias") else y

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        return lt.rms_norm(x, self.weight(f"{name}.weight", x.shape[1]), eps=self.size.eps)

    def rope_table(self) -> Tensor:
        frequencies, magnitude = rope_frequencies(self.settings, self.size.head_size)
        divisors = None
        if self.has("rope_freqs.weight"):
            divisors = self.weight("rope_freqs.weight", len(frequencies))
        operands = (self.positions, self.graph.constant(frequencies), divisors)
        return self.graph._apply("rope_table", operands, (magnitude,))

    def attention(self, layer: int, x: Tensor, rope_table: Tensor, *, interleaved: bool) -> Tensor:
        """The heads' results, before the output projection."""
        size = self.size
        q, k, v = (
            self.linear(f"blk.{layer}.attn_{part}", x, heads * size.head_size)
            for part, heads in (("q", size.n_head), ("k", size.n_kv_head), ("v", size.n_kv_head))
        )
        heads = (size.head_size, interleaved)
        q, k = (self.graph._apply("rope", (each, rope_table), heads) for each in (q, k))
        params = (*heads, layer, 1 / math.sqrt(size.head_size), size.window)
        return self.graph._apply("attention", (q, k, v), params)

    def gated_feed_forward(self, layer: int, x: Tensor) -> Tensor:
        gate = self.linear(f"blk.{layer}.ffn_gate", x, self.size.n_ff)
        up = self.linear(f"blk.{layer}.ffn_up", x, self.size.n_ff)
        return self.linear(f"blk.{layer}.ffn_down", lt.silu(gate) * up, self.size.n_embd)

    def head(self, x: Tensor) -> Tensor:
        """Logits. Without a matrix of its own, the head is tied to the embeddings."""
        name = "output" if self.has("output.weight") else "token_embd"
        return self.linear(name, x, self.size.n_vocab)
