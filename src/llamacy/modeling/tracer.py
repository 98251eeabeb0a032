"""Tracing: running a family's forward pass once, on symbols, to record it as a graph.

A forward pass takes its weights and its state from a Tracer and from that tracer's Layers. Taking
one declares it, so the same code says what a file must hold and what a context must keep.
"""

import re
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from llamacy import _native
from llamacy import tensor as lt
from llamacy._support.resource import handle_of
from llamacy._support.settings import Settings
from llamacy.errors import UnsupportedError
from llamacy.modeling.layer import Keys, Layer, RopeTable
from llamacy.modeling.rope import Rope
from llamacy.modeling.scope import Adaptable, Choices, Product, Scope, columns, scaled
from llamacy.modeling.state import StateLayout
from llamacy.modeling.variant import Variant, rows_input, scale_input
from llamacy.modeling.weights import EMBEDDINGS, HEAD, Weights
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply
from llamacy.tensor.program import Constant


class Declarations:
    """What tracing has found that a model needs. All the model's traces share one."""

    def __init__(self, weights: Weights, settings: Settings, long_rope: bool) -> None:
        self.weights = weights
        self.settings = settings
        self.long_rope = long_rope
        self.n_vocab = weights.shape(EMBEDDINGS)[0]
        self.state = StateLayout()
        self.adaptable: dict[str, Adaptable] = {}  # by the name that a LoRA has for it
        self.taken: set[str] = set()  # the tensors that a trace has used
        self.n_positions: int | None = None  # the limit on positions, if the model has one
        self.n_token_types = 0
        self.has_rope = False


class Tracer(Scope):
    """One trace of a model. Its own weights are those outside the layers."""

    def __init__(self, declared: Declarations, n_embd: int, variant: Variant) -> None:
        offload = declared.weights.offload
        super().__init__("", offload.has_layer(0))
        self.declared = declared
        self.n_embd = n_embd
        self.variant = variant
        self.graph = lt.Graph()
        self.activations: dict[str, Tensor] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # of one token's part of each activation
        self.keys: dict[int, Keys] = {}  # by layer
        self._inputs: dict[str, Tensor] = {}
        self._wanted: dict[int, Tensor] = {}  # by the value that they are rows of
        self._ones: dict[int, Tensor] = {}  # by width
        program = handle_of(self.graph).program
        program.device_slots, program.starts_on_device = declared.state.device_slots, self.on_device

    @property
    def tracer(self) -> "Tracer":
        return self

    # ---- For forward passes ----

    def token_embeddings(self, scale: float = 1) -> Tensor:
        """Returns `[n_tokens, n_embd]`. Vectors given in place of tokens are not scaled."""
        if self.variant.from_embeddings:
            return self.input("embeddings", ("tokens", self.n_embd))
        return scaled(self.look_up(EMBEDDINGS, self.declared.n_vocab, self.n_embd), scale)

    def look_up(self, name: str, n_rows: int, width: int) -> Tensor:
        """Returns each token's row of a table of embeddings, `[n_tokens, width]`."""
        if self.variant.from_embeddings:
            raise UnsupportedError(f"this model needs token ids for {name}, so takes no vectors")
        tokens = self.indices("tokens")
        x = lt.take_rows(self.weight(name, n_rows, width), tokens)
        if name != EMBEDDINGS:
            return x
        self.declared.adaptable[name] = Adaptable(name, (n_rows, width))
        return self.adapted(name, x, lambda a: lt.take_rows(a, tokens), self.product)

    def ones(self, width: int) -> Tensor:
        if width not in self._ones:
            self._ones[width] = self.graph.constant(np.ones(width, np.float32))
        return self._ones[width]

    def position_embeddings(self, n_positions: int) -> Tensor:
        """Returns `[n_tokens, n_embd]` from a learnt table, which also limits the positions."""
        self.declared.n_positions = n_positions
        table = self.weight("position_embd.weight", n_positions, self.n_embd)
        return lt.take_rows(table, self.indices("positions"))

    def add_token_types(self, x: Tensor) -> Tensor:
        """Adds the embedding of each token's segment, as in BERT, if the file has those."""
        if not self.has(name := "token_types.weight"):
            return x
        self.declared.n_token_types = count = self.rows_of(name)
        return x + lt.take_rows(self.weight(name, count, self.n_embd), self.indices("token_types"))

    def rope_table(self, rope: Rope) -> RopeTable:
        """Computes a RoPE's angles once, for every layer that uses it."""
        n_pairs = len(rope.frequencies)
        name = self._rope_divisors(n_pairs) if rope.is_scaled else None
        table = apply(
            "rope_table",
            positions=self.indices("positions"),
            frequencies=self.graph.constant(rope.frequencies),
            divisors=self.weight(name, n_pairs) if name else None,
            magnitude=rope.magnitude,
        )
        return RopeTable(rope, name, table)

    def _rope_divisors(self, n_pairs: int) -> str | None:
        """Names the tensor that holds Llama 3's or LongRoPE's scaling, if there is one."""
        declared, short, long = (
            self.declared,
            "rope_factors_short.weight",
            "rope_factors_long.weight",
        )
        if not self.has(long) and declared.settings.raw("rope.scaling.type") != "longrope":
            return "rope_freqs.weight" if self.has("rope_freqs.weight") else None
        self.weight(short if declared.long_rope else long, n_pairs)
        if not declared.long_rope:
            declared.n_positions = declared.settings.integer("rope.scaling.original_context_length")
        return long if declared.long_rope else short

    def layers(self, count: int, stack: str = "", n_caching: int = 0) -> Iterator[Layer]:
        """Gives each layer in turn. `stack` is what its tensors' names have before "blk.".

        With `n_caching`, only so many keep state, and the rest serve only the tokens' own outputs.
        """
        if not n_caching or self.declared.weights.offload.device or self.variant.encoding:
            n_caching = count
        first_to_drop_rows = max(n_caching - 1, self._layers_that_need_all_rows(count))
        for index in range(count):
            yield Layer(self, index, stack, drops_rows=index >= first_to_drop_rows)
        # What follows the layers is on the device, if any layer is.
        self.on_device = self.declared.weights.offload.device is not None

    def _layers_that_need_all_rows(self, n_layer: int) -> int:
        variant = self.variant
        watched = " ".join(variant.capture + variant.patch)
        if variant.pooled or "final_norm" in watched:
            return n_layer
        return max((int(index) + 1 for index in re.findall(r"layer\.(\d+)", watched)), default=0)

    def keep_layers_from(self, first: int) -> None:
        """Allows the layers that only guess further tokens, and so change no result."""
        for name in self.declared.weights.entries:
            if (index := re.match(r"blk\.(\d{1,9})\.", name)) and int(index[1]) >= first:
                self.on_host.ignore(name)

    def mark(self, name: str, x: Tensor, part_size: int = 0) -> Tensor:
        """Names an activation, so that users can capture and patch it. Use the result.

        With `part_size`, they see each row as parts of that size, such as heads.
        """
        if name in self.variant.patch and name not in self.activations:
            x = apply("patch", x=x, index=self.variant.patch.index(name))
        self.activations[name] = x
        self.shapes[name] = (x.shape[1] // part_size, part_size) if part_size else (x.shape[1],)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """Applies the head, or the token embeddings if the file has no head of its own."""
        matrix = HEAD if self.has(HEAD) else EMBEDDINGS
        return self.linear("output", x, self.declared.n_vocab, matrix=matrix)

    # ---- For the code around them ----

    def input(self, name: str, shape: tuple[int | str, ...], dtype: str = "float32") -> Tensor:
        if name not in self._inputs:
            self._inputs[name] = self.graph.input(name, shape, dtype)
        return self._inputs[name]

    def indices(self, name: str) -> Tensor:
        """Returns an input that has an integer for each token."""
        return self.input(name, ("tokens",), "int32")

    def start(self) -> None:
        """Declares the inputs that the engine fills in, which must be the graph's first."""
        for name, symbol in _native.MODEL_INPUTS.items():
            self.input(name, (symbol,), "int32")

    def wanted_rows(self, x: Tensor) -> Tensor:
        """Takes the rows of the tokens that get outputs, unless that has been done."""
        if x.shape[0] != "wanted" and x.value not in self._wanted:
            self._wanted[x.value] = lt.take_rows(x, self._inputs["wanted_rows"])
        return self._wanted.get(x.value, x)

    # ---- What training replaces ----

    def _adopt(self, constant: Constant) -> Tensor:
        return Tensor(self.graph, handle_of(self.graph).weight(constant))

    def take_weight(
        self, name: str, shape: tuple[int, ...], on_device: bool, flat: bool = False
    ) -> Tensor:
        self.declared.taken.add(name)
        return self._adopt(self.declared.weights.declare(name, shape, on_device, flat))

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return apply("matmul", x=x, weight_0=weight)

    def expert_product(
        self,
        choices: Choices,
        x: Tensor,
        stack: Tensor,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Tensor:
        """Returns each chosen expert's `x @ matrix.T * scale + bias`, side by side."""
        operands = {"experts": choices.experts, "weight": stack, "bias": bias, "scales": scales}
        return apply("expert_matmul", x=x, **operands, width=choices.width_of(stack))

    def adapted(
        self, name: str, y: Tensor, down: Callable[[Tensor], Tensor], up: Product
    ) -> Tensor:
        """Adds each adapter's change to `y`, in float32. `down` applies its A, and `up` its B."""
        for index, lora in enumerate(self.variant.loras):
            if pair := lora.pairs.get(name):
                scale = self.input(scale_input(index, pair.rank), (pair.rank,))
                low = down(self._adopt(pair.a))
                if low.shape[1] == pair.rank:
                    low = low * scale
                else:  # It has a part for each of a token's experts.
                    low = apply("scale_parts", x=low, factors=columns(scale, 0, 1))
                changed = y + up(low, self._adopt(pair.b))
                if self.variant.loras_by_row:
                    # Adding zeros to the other rows would not leave their bits alone.
                    rows = cast(str, y.shape[0])
                    flags = self.input(rows_input(index, rows), (rows,), "int32")
                    changed = apply("replace_rows", x=y, replacement=changed, flags=flags)
                y = changed
        return y
