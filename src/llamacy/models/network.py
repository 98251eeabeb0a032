"""A model being traced: its inputs, its weights, and the places where users reach into it."""

from collections.abc import Callable
from typing import NamedTuple

from llamacy import tensor as lt
from llamacy._arguments import Floats
from llamacy._settings import Settings
from llamacy.errors import ModelFileError
from llamacy.models.dimensions import Dimensions
from llamacy.models.variant import Variant, control_input, patch_inputs, scale_input
from llamacy.models.weights import Weights
from llamacy.tensor import Tensor


class Rope(NamedTuple):
    table: Tensor
    interleaved: bool
    frequencies: Floats
    divisors: str | None  # the name of a tensor


class Network:
    """Each layer checks the shapes of the weights that it takes, and notes here what it needs."""

    def __init__(
        self,
        weights: Weights,
        settings: Settings,
        size: Dimensions,
        variant: Variant,
        long_rope: bool,
    ) -> None:
        self.settings = settings
        self.size = size
        self.variant = variant
        self.long_rope = long_rope
        self.graph = lt.Graph()
        self.graph._program.n_host_layers = weights.offload.n_host_layers
        self.used: set[str] = set()
        self.adaptable: set[str] = set()
        self.activations: dict[str, Tensor] = {}
        self.ropes: dict[int, Rope] = {}  # by layer
        self.n_positions: int | None = None
        self.n_token_types = 0
        self._weights = weights
        self._inputs: dict[str, Tensor] = {}
        last = (f"layer.{size.n_layer - 1}.", "final_norm")
        watches_the_end = any(name.startswith(last) for name in variant.capture + variant.patch)
        self._keeps_all_rows = variant.pooled or variant.encoding or watches_the_end

    def trace(
        self, body: Callable[[], Tensor], head: Callable[["Network", Tensor], Tensor]
    ) -> lt.Graph:
        # In the order of LC_INPUT_TOKENS and its fellows.
        self.indices("tokens")
        self.indices("positions")
        self._input("wanted_rows", ("wanted",), "int32")
        return self.finish(self.mark("final_norm", body()), head)

    def finish(self, hidden: Tensor, head: Callable[["Network", Tensor], Tensor]) -> lt.Graph:
        """From the final norm to the outputs."""
        if self.variant.pooled:
            self.graph.output("hidden", self._classify(hidden) if self.variant.ranked else hidden)
        if self._keeps_all_rows:
            hidden = lt.take_rows(hidden, self._inputs["wanted_rows"])
        if self.variant.embeddings:
            self.graph.output("output_embeddings", hidden)
        if not self.variant.encoding:
            self.graph.output("logits", head(self, hidden))
        for name in self.variant.capture:
            self.graph.output(name, self.activations[name])
        return self.graph

    def _input(self, name: str, shape: tuple[int | str, ...], dtype: str = "float32") -> Tensor:
        if name not in self._inputs:
            self._inputs[name] = self.graph.input(name, shape, dtype)
        return self._inputs[name]

    def indices(self, name: str) -> Tensor:
        """An input with an integer for each token."""
        return self._input(name, ("tokens",), "int32")

    def op(self, name: str, *operands: Tensor | None, params: tuple[float, ...] = ()) -> Tensor:
        return self.graph._apply(name, operands, params)

    def scaled(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else self.op("scale", x, params=(factor,))

    def mark(self, name: str, x: Tensor) -> Tensor:
        """An activation that users can capture and patch."""
        if name in self.variant.patch and name not in self.activations:
            rows, flags = patch_inputs(name)
            x = self.op(
                "replace_rows", x, self._input(rows, ("tokens", x.shape[1])), self.indices(flags)
            )
        self.activations[name] = x
        return x

    def layer_output(self, layer: int, x: Tensor) -> Tensor:
        if layer in self.variant.steered_layers:
            x = x + self._input(control_input(layer), (self.size.n_embd,))
        return self.mark(f"layer.{layer}.out", x)

    def _adapted(self, name: str, y: Tensor, down: Callable[[Tensor], Tensor]) -> Tensor:
        """`down` applies an adapter's A. Adapters stay beside the weights, at full precision."""
        self.adaptable.add(name)
        for index, lora in enumerate(self.variant.loras):
            if pair := lora.pairs.get(name):
                scale = self._input(scale_input(index, pair.rank), (pair.rank,))
                y = y + lt.matmul(
                    down(self.graph._adopt(pair.a)) * scale, self.graph._adopt(pair.b)
                )
        return y

    def has(self, name: str) -> bool:
        return name in self._weights.entries

    def rows_of(self, name: str) -> int:
        if not self.has(name):
            raise ModelFileError(f"the tensor {name} is missing")
        return self._weights.entries[name].shape[0]

    def weight(self, name: str, *shape: int) -> Tensor:
        self.rows_of(name)
        found = self._weights.entries[name].shape
        if found != shape:
            raise ModelFileError(f"{name} has shape {found}, but the settings imply {shape}")
        self.used.add(name)
        return self.graph._adopt(self._weights.tensors[name])

    def wanted(self, x: Tensor) -> Tensor:
        """For the last layer: only the rows that are still needed."""
        return x if self._keeps_all_rows else lt.take_rows(x, self._inputs["wanted_rows"])

    def token_embeddings(self, scale: float = 1) -> Tensor:
        """Or those that the caller gave in their place, which are not scaled."""
        if self.variant.from_embeddings:
            return self._input("embeddings", ("tokens", self.size.n_embd))
        name, tokens = "token_embd.weight", self.indices("tokens")
        x = lt.take_rows(self.weight(name, self.size.n_vocab, self.size.n_embd), tokens)
        return self.scaled(self._adapted(name, x, lambda a: lt.take_rows(a, tokens)), scale)

    def position_embeddings(self) -> Tensor:
        self.n_positions = self.size.n_ctx_train
        table = self.weight("position_embd.weight", self.n_positions, self.size.n_embd)
        return lt.take_rows(table, self.indices("positions"))

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return lt.matmul(x, weight)

    def linear(self, name: str, x: Tensor, width: int, tied_to: str | None = None) -> Tensor:
        y = self.product(x, self.weight(f"{tied_to or name}.weight", width, x.shape[1]))
        if self.has(f"{name}.bias"):
            y = y + self.weight(f"{name}.bias", width)
        return self._adapted(f"{name}.weight", y, lambda a: self.product(x, a))

    def norm(self, name: str, x: Tensor, width: int | None = None) -> Tensor:
        """Over each part of a row that has this `width`."""
        width = width or x.shape[1]
        weight = self.weight(f"{name}.weight", width)
        if self.size.centered_norms:
            return lt.layer_norm(x, weight, self.weight(f"{name}.bias", width), eps=self.size.eps)
        return lt.rms_norm(x, weight, eps=self.size.eps)

    def head(self, x: Tensor) -> Tensor:
        """Logits. Without a matrix of its own, the head is tied to the embeddings."""
        tied_to = None if self.has("output.weight") else "token_embd"
        return self.linear("output", x, self.size.n_vocab, tied_to)

    def _classify(self, x: Tensor) -> Tensor:
        if self.has("cls.weight"):
            x = self.op("tanh", self.linear("cls", x, self.rows_of("cls.weight")))
        if self.has("cls.output.weight"):
            x = self.linear("cls.output", x, self.rows_of("cls.output.weight"))
        return x
