"""Tracing: running a family's forward pass once, on symbols, to record it as a graph.

A forward pass takes its weights and its state from a Tracer and from that tracer's Layers. Taking
one declares it, so the same code says what a file must hold and what a context must keep.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

from llamacy import _native
from llamacy import tensor as lt
from llamacy._support.resource import handle_of
from llamacy._support.settings import Settings
from llamacy.modeling.rope import Rope
from llamacy.modeling.state import GroupKey, Slot, StateLayout
from llamacy.modeling.variant import Variant, control_input, patch_inputs, rows_input, scale_input
from llamacy.modeling.weights import EMBEDDINGS, HEAD, Weights
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply, apply_all
from llamacy.tensor.program import Constant


class Declarations:
    """What tracing has found that a model needs. All the model's traces share one."""

    def __init__(self, weights: Weights, settings: Settings, long_rope: bool) -> None:
        self.weights = weights
        self.settings = settings
        self.long_rope = long_rope
        self.n_vocab = weights.shape(EMBEDDINGS)[0]
        self.state = StateLayout()
        self.adaptable: dict[str, str] = {}  # each name that a LoRA may have, and its real weight
        self.n_positions: int | None = None  # the limit on positions, if the model has one
        self.n_token_types = 0
        self.has_rope = False


class RopeTable(NamedTuple):
    """A RoPE with its cosines and sines for each token, `[n_tokens, 2 * n_pairs]`."""

    rope: Rope
    divisors: str | None  # the tensor that divides its frequencies
    tensor: Tensor

    def rotate(self, x: Tensor, head_size: int) -> Tensor:
        interleaved = self.rope.interleaved
        return apply("rope", x=x, table=self.tensor, head_size=head_size, interleaved=interleaved)


class Scope:
    """The weights under one prefix of GGUF names, and the ops that use them."""

    def __init__(self, prefix: str, on_device: bool) -> None:
        self.prefix = prefix
        self.on_device = on_device

    @property
    def tracer(self) -> "Tracer":
        raise NotImplementedError

    def has(self, name: str) -> bool:
        """Says whether the file has this tensor."""
        return self.prefix + name in self.tracer.declared.weights.entries

    def rows_of(self, name: str) -> int:
        """Returns the rows of a matrix whose size no setting gives."""
        shape = self.tracer.declared.weights.shape(self.prefix + name)
        return shape[0] if len(shape) > 1 else 1

    def weight(self, name: str, *shape: int) -> Tensor:
        """Declares a tensor, which must have this shape in NumPy's order."""
        return self.tracer.take_weight(self.prefix + name, shape, self.on_device)

    def ignore(self, name: str) -> None:
        """Allows a tensor that is known to change nothing."""
        if self.has(name):
            weights, name = self.tracer.declared.weights, self.prefix + name
            weights.declare(name, weights.shape(name), self.on_device)

    def linear(self, name: str, x: Tensor, width: int, *, matrix: str | None = None) -> Tensor:
        """Returns `x @ NAME.weight.T`, `[n, width]`, plus NAME.bias and any adapters.

        The bias is optional. `matrix` names another tensor to use in place of NAME.weight.
        """
        tracer, matrix = self.tracer, matrix or f"{name}.weight"
        y = tracer.product(x, self.weight(matrix, width, x.shape[1]))
        if self.has(f"{name}.bias"):
            y = y + self.weight(f"{name}.bias", width)
        adapted_name = f"{self.prefix}{name}.weight"
        tracer.declared.adaptable[adapted_name] = self.prefix + matrix
        return tracer.adapted(adapted_name, y, lambda a: tracer.product(x, a))

    def rms_norm(self, name: str, x: Tensor, eps: float, *, width: int | None = None) -> Tensor:
        """Applies the RMS norm NAME to each row, or to each part of a row that has this `width`."""
        return lt.rms_norm(x, self.weight(f"{name}.weight", width or x.shape[1]), eps=eps)

    def layer_norm(self, name: str, x: Tensor, eps: float) -> Tensor:
        """Applies the layer norm NAME, which has a weight and a bias, to each row."""
        weight, bias = (self.weight(f"{name}.{part}", x.shape[1]) for part in ("weight", "bias"))
        return lt.layer_norm(x, weight, bias, eps=eps)


class _Keys(NamedTuple):
    """What a layer's attention wrote, for a later layer that reads the same."""

    k: Tensor
    v: Tensor
    key: GroupKey
    rope: RopeTable | None
    layer: int


class Tracer(Scope):
    """One trace of a model. Its own weights are those outside the layers."""

    def __init__(self, declared: Declarations, n_embd: int, n_layer: int, variant: Variant) -> None:
        offload = declared.weights.offload
        super().__init__("", offload.has_layer(0))
        self.declared = declared
        self.n_embd = n_embd
        self.variant = variant
        self.graph = lt.Graph()
        self.activations: dict[str, Tensor] = {}
        self.keys: dict[int, _Keys] = {}  # by layer
        self._inputs: dict[str, Tensor] = {}
        program = handle_of(self.graph).program
        program.device_slots, program.starts_on_device = declared.state.device_slots, self.on_device
        last = (f"layer.{n_layer - 1}.", "final_norm")
        watches_the_end = any(name.startswith(last) for name in variant.capture + variant.patch)
        self.keeps_all_rows = variant.pooled or variant.encoding or watches_the_end

    @property
    def tracer(self) -> "Tracer":
        return self

    # ---- For forward passes ----

    def token_embeddings(self, scale: float = 1) -> Tensor:
        """Returns `[n_tokens, n_embd]`. Vectors given in place of tokens are not scaled."""
        if self.variant.from_embeddings:
            return self.input("embeddings", ("tokens", self.n_embd))
        tokens = self.indices("tokens")
        x = lt.take_rows(self.weight(EMBEDDINGS, self.declared.n_vocab, self.n_embd), tokens)
        self.declared.adaptable[EMBEDDINGS] = EMBEDDINGS
        return scaled(self.adapted(EMBEDDINGS, x, lambda a: lt.take_rows(a, tokens)), scale)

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
        name, n_pairs = self._rope_divisors(len(rope.frequencies)), len(rope.frequencies)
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

    def layers(self, count: int, stack: str = "") -> Iterator["Layer"]:
        """Gives each layer in turn. `stack` is what its tensors' names have before "blk."."""
        for index in range(count):
            yield Layer(self, index, stack, is_last=index == count - 1)
        # What follows the layers is on the device, if any layer is.
        self.on_device = self.declared.weights.offload.device is not None

    def mark(self, name: str, x: Tensor) -> Tensor:
        """Names an activation, so that users can capture and patch it. Use the result."""
        if name in self.variant.patch and name not in self.activations:
            rows, flags = patch_inputs(name)
            replacement = self.input(rows, ("tokens", x.shape[1]))
            x = apply("replace_rows", x=x, replacement=replacement, flags=self.indices(flags))
        self.activations[name] = x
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
        return x if x.shape[0] == "wanted" else lt.take_rows(x, self._inputs["wanted_rows"])

    # ---- What training replaces ----

    def _adopt(self, constant: Constant) -> Tensor:
        return Tensor(self.graph, handle_of(self.graph).weight(constant))

    def take_weight(self, name: str, shape: tuple[int, ...], on_device: bool) -> Tensor:
        return self._adopt(self.declared.weights.declare(name, shape, on_device))

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return apply("matmul", x=x, weight_0=weight)

    def adapted(self, name: str, y: Tensor, down: Callable[[Tensor], Tensor]) -> Tensor:
        """Adds each adapter's change to `y`, at full precision. `down` applies an adapter's A."""
        for index, lora in enumerate(self.variant.loras):
            if pair := lora.pairs.get(name):
                scale = self.input(scale_input(index, pair.rank), (pair.rank,))
                changed = y + self.product(down(self._adopt(pair.a)) * scale, self._adopt(pair.b))
                if self.variant.loras_by_row:
                    # Adding zeros to the other rows would not leave their bits alone.
                    rows = cast(str, y.shape[0])
                    flags = self.input(rows_input(index, rows), (rows,), "int32")
                    changed = apply("replace_rows", x=y, replacement=changed, flags=flags)
                y = changed
        return y


class Layer(Scope):
    """One layer of a trace. Its weights are those under "blk.N."."""

    def __init__(
        self, tracer: Tracer, index: int, stack: str = "", *, is_last: bool = False
    ) -> None:
        super().__init__(f"{stack}blk.{index}.", tracer.declared.weights.offload.has_layer(index))
        self.index = index
        self._tracer = tracer
        self._is_last = is_last

    @property
    def tracer(self) -> Tracer:
        return self._tracer

    def mark(self, part: str, x: Tensor) -> Tensor:
        """Names the activation "layer.N.PART": what "attn" or "ffn" adds to the residual stream."""
        return self.tracer.mark(f"layer.{self.index}.{part}", x)

    def output(self, x: Tensor) -> Tensor:
        """Ends the layer: adds any control vector, and names the activation "layer.N.out"."""
        if self.index in self.tracer.variant.steered_layers:
            x = x + self.tracer.input(control_input(self.index), (x.shape[1],))
        return self.mark("out", x)

    def wanted(self, x: Tensor) -> Tensor:
        """In the last layer, drops the rows that get no output, which saves a prompt some work.

        Call it after attention, on every tensor that is used later. It never changes a result.
        """
        drops = self._is_last and not self.tracer.keeps_all_rows
        return self.tracer.wanted_rows(x) if drops else x

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        head_size: int,
        *,
        rope: RopeTable | None = None,
        window: int = 0,
        scale: float | None = None,
        cap: float = 0,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Caches this layer's keys and values, and attends over each token's sequence.

        Args:
            q: `[n_tokens, n_head * head_size]`, which is also the shape of the result.
            k: `[n_tokens, n_kv_head * head_size]`.
            v: The same shape as `k`.
            head_size: The dimensions of one head.
            rope: What rotates q and k, from `Tracer.rope_table`.
            window: A token sees so many positions, its own included; 0 is all of them.
            scale: The factor on the scores; by default `1 / sqrt(head_size)`.
            cap: Unless it is 0, a scaled score becomes `cap * tanh(score / cap)`.
            bias: Added to the scores, by relative position; see csrc/graph/schema.def.
        """
        self.tracer.declared.weights.offload.check_head_size(head_size)
        key = GroupKey(
            "windowed" if window else "paged", k.shape[1] // head_size, head_size, window
        )
        if rope:
            self.tracer.declared.has_rope = True
            key = key._replace(rope=rope.rope, divisors=rope.divisors)
        keys = self.tracer.keys[self.index] = _Keys(k, v, key, rope, self.index)
        return self._attend(q, keys, scale, cap, bias)

    def shared_attention(
        self, q: Tensor, owner: int, *, scale: float | None = None, cap: float = 0
    ) -> Tensor:
        """Attends over the keys and values of the earlier layer `owner`, and caches none.

        The head size, the RoPE and the window are that layer's. The rest is as in `attention`.
        """
        return self._attend(q, self.tracer.keys[owner], scale, cap, None)

    def _attend(
        self, q: Tensor, keys: _Keys, scale: float | None, cap: float, bias: Tensor | None
    ) -> Tensor:
        declared, key = self.tracer.declared, keys.key
        # Any model may be asked to run with no cache, so it always needs the scratch.
        slot = declared.state.declare_scratch(key.n_heads, key.head_size, self.on_device)
        if not self.tracer.variant.encoding:
            on_device = declared.weights.offload.has_layer(keys.layer)
            slot = declared.state.declare(key, keys.layer, on_device)
        # Other layers overwrite the scratch, so there a layer that shares keys writes them again.
        writes = keys.layer == self.index or self.tracer.variant.encoding
        heads = {"q": q, "k": keys.k} if writes else {"q": q}
        if keys.rope:
            heads = {name: keys.rope.rotate(x, key.head_size) for name, x in heads.items()}
        return apply(
            "attention",
            **heads,
            v=keys.v if writes else None,
            bias=bias,
            **slot._asdict(),
            head_size=key.head_size,
            window=key.window,
            scale=scale or 1 / math.sqrt(key.head_size),
            cap=cap,
        )

    def _encoder_output(self, n_kv_head: int, head_size: int) -> Slot:
        key = GroupKey("encoder output", n_kv_head, head_size)
        return self.tracer.declared.state.declare(key, self.index, self.on_device)

    def store_encoder_output(self, k: Tensor, v: Tensor, head_size: int) -> None:
        """In an encoder's trace, keeps keys and values for this decoder layer's cross-attention."""
        slot = self._encoder_output(k.shape[1] // head_size, head_size)
        apply_all("store_kv", k=k, v=v, **slot._asdict(), head_size=head_size)

    def cross_attention(self, q: Tensor, n_kv_head: int, head_size: int, scale: float) -> Tensor:
        """Attends over what `store_encoder_output` kept for this layer."""
        slot = self._encoder_output(n_kv_head, head_size)
        return apply("attention", q=q, **slot._asdict(), head_size=head_size, scale=scale)


def scaled(x: Tensor, factor: float) -> Tensor:
    """Returns `x * factor`."""
    return x if factor == 1 else apply("scale", x=x, factor=factor)
