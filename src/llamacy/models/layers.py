"""The layers that architectures are made of."""

import math
from collections.abc import Callable

from llamacy import tensor as lt
from llamacy._settings import Settings
from llamacy.errors import ModelFileError
from llamacy.models.dimensions import Dimensions
from llamacy.models.rope import Rotation, rope_frequencies
from llamacy.models.variant import Variant, control_input, patch_inputs, scale_input
from llamacy.models.weights import Weights
from llamacy.tensor import Tensor


class Network:
    """A model being traced into a graph. Each layer checks the shapes of the weights it takes."""

    def __init__(
        self, weights: Weights, settings: Settings, size: Dimensions, variant: Variant
    ) -> None:
        self.settings = settings
        self.size = size
        self.unused = set(weights.entries)
        self.activations: dict[str, Tensor] = {}
        self.rotation: Rotation | None = None
        self.graph = lt.Graph()
        self._weights = weights
        self._variant = variant
        self._inputs: dict[str, Tensor] = {}
        last = (f"layer.{size.n_layer - 1}.", "final_norm")
        watches_the_end = any(name.startswith(last) for name in variant.capture + variant.patch)
        self._keeps_all_rows = variant.pooled or watches_the_end

    def decoder(self, forward: Callable[["Network"], Tensor]) -> lt.Graph:
        # In the order of LC_INPUT_TOKENS and its fellows.
        for name, rows in (
            ("tokens", "tokens"),
            ("positions", "tokens"),
            ("wanted_rows", "wanted"),
        ):
            self._input(name, (rows,), "int32")
        hidden = self.mark("final_norm", self.final_norm(forward(self)))
        if self._variant.pooled:
            self.graph.output("hidden", hidden)
        if self._keeps_all_rows:
            hidden = lt.take_rows(hidden, self._inputs["wanted_rows"])
        if self._variant.embeddings:
            self.graph.output("output_embeddings", hidden)
        self.graph.output("logits", self.head(hidden))
        for name in self._variant.capture:
            self.graph.output(name, self.activations[name])
        return self.graph

    def unembedding(self) -> lt.Graph:
        hidden = self.graph.input("hidden", (None, self.size.n_embd))
        self.graph.output("logits", self.head(self.final_norm(hidden)))
        return self.graph

    def _input(self, name: str, shape: tuple[int | str, ...], dtype: str = "float32") -> Tensor:
        if name not in self._inputs:
            self._inputs[name] = self.graph.input(name, shape, dtype)
        return self._inputs[name]

    def mark(self, name: str, x: Tensor) -> Tensor:
        """An activation that users can capture and patch."""
        if name in self._variant.patch:
            rows, flags = patch_inputs(name)
            patch = (
                self._input(rows, ("tokens", x.shape[1])),
                self._input(flags, ("tokens",), "int32"),
            )
            x = self.graph._apply("replace_rows", (x, *patch))
        self.activations[name] = x
        return x

    def layer_output(self, layer: int, x: Tensor) -> Tensor:
        if layer in self._variant.steered_layers:
            x = x + self._input(control_input(layer), (self.size.n_embd,))
        return self.mark(f"layer.{layer}.out", x)

    def _adapted(self, name: str, y: Tensor, down: Callable[[Tensor], Tensor]) -> Tensor:
        """`down` applies an adapter's A. Adapters stay beside the weights, at full precision."""
        for index, lora in enumerate(self._variant.loras):
            if pair := lora.pairs.get(name):
                scale = self._input(scale_input(index, pair.rank), (pair.rank,))
                y = y + lt.matmul(
                    down(self.graph._adopt(pair.a)) * scale, self.graph._adopt(pair.b)
                )
        return y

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
        """For the last layer: only the rows that are still needed."""
        return x if self._keeps_all_rows else lt.take_rows(x, self._inputs["wanted_rows"])

    def embed(self) -> Tensor:
        if self._variant.from_embeddings:
            return self.mark("embed", self._input("embeddings", ("tokens", self.size.n_embd)))
        name, tokens = "token_embd.weight", self._inputs["tokens"]
        x = lt.take_rows(self.weight(name, self.size.n_vocab, self.size.n_embd), tokens)
        return self.mark("embed", self._adapted(name, x, lambda a: lt.take_rows(a, tokens)))

    def linear(self, name: str, x: Tensor, width: int, tied_to: str | None = None) -> Tensor:
        y = lt.matmul(x, self.weight(f"{tied_to or name}.weight", width, x.shape[1]))
        if self.has(f"{name}.bias"):
            y = y + self.weight(f"{name}.bias", width)
        return self._adapted(f"{name}.weight", y, lambda a: lt.matmul(x, a))

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        return lt.rms_norm(x, self.weight(f"{name}.weight", x.shape[1]), eps=self.size.eps)

    def rope_table(self, *, interleaved: bool) -> Tensor:
        frequencies, magnitude = rope_frequencies(self.settings, self.size.head_size)
        self.rotation = Rotation(frequencies, interleaved)
        divisors = None
        if self.has("rope_freqs.weight"):
            divisors = self.weight("rope_freqs.weight", len(frequencies))
        operands = (self._inputs["positions"], self.graph.constant(frequencies), divisors)
        return self.graph._apply("rope_table", operands, (magnitude,))

    def attention(self, layer: int, x: Tensor, rope_table: Tensor) -> Tensor:
        """The heads' results, before the output projection."""
        size = self.size
        q, k, v = (
            self.linear(f"blk.{layer}.attn_{part}", x, heads * size.head_size)
            for part, heads in (("q", size.n_head), ("k", size.n_kv_head), ("v", size.n_kv_head))
        )
        heads = (size.head_size, bool(self.rotation and self.rotation.interleaved))
        q, k = (self.graph._apply("rope", (each, rope_table), heads) for each in (q, k))
        params = (*heads, layer, 1 / math.sqrt(size.head_size), size.window)
        return self.graph._apply("attention", (q, k, v), params)

    def gated_feed_forward(self, layer: int, x: Tensor) -> Tensor:
        gate = self.linear(f"blk.{layer}.ffn_gate", x, self.size.n_ff)
        up = self.linear(f"blk.{layer}.ffn_up", x, self.size.n_ff)
        return self.linear(f"blk.{layer}.ffn_down", lt.silu(gate) * up, self.size.n_embd)

    def final_norm(self, x: Tensor) -> Tensor:
        return self.rms_norm("output_norm", x)

    def head(self, x: Tensor) -> Tensor:
        """Logits. Without a matrix of its own, the head is tied to the embeddings."""
        tied_to = None if self.has("output.weight") else "token_embd"
        return self.linear("output", x, self.size.n_vocab, tied_to)
