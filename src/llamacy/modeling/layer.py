"""One layer of a trace: its attention, its recurrent state and its named activations."""

import math
from typing import TYPE_CHECKING, NamedTuple

from llamacy import _native
from llamacy.errors import UnsupportedError
from llamacy.modeling.rope import Rope
from llamacy.modeling.scope import Scope
from llamacy.modeling.state import GroupKey, Slot
from llamacy.modeling.variant import control_input
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply, apply_all

if TYPE_CHECKING:
    from llamacy.modeling.tracer import Tracer


class RopeTable(NamedTuple):
    """A RoPE with its cosines and sines for each token, `[n_tokens, 2 * n_pairs]`."""

    rope: Rope
    divisors: str | None  # the tensor that divides its frequencies
    tensor: Tensor

    def rotate(self, x: Tensor, head_size: int) -> Tensor:
        interleaved = self.rope.interleaved
        return apply("rope", x=x, table=self.tensor, head_size=head_size, interleaved=interleaved)


class Keys(NamedTuple):
    """What a layer's attention wrote, for a later layer that reads the same."""

    k: Tensor
    v: Tensor
    key: GroupKey
    rope: RopeTable | None
    layer: int
    on_device: bool


class Layer(Scope):
    """One layer of a trace. Its weights are those under "blk.N."."""

    def __init__(
        self, tracer: "Tracer", index: int, stack: str = "", *, drops_rows: bool = False
    ) -> None:
        super().__init__(f"{stack}blk.{index}.", tracer.declared.weights.offload.has_layer(index))
        self.index = index
        self._tracer = tracer
        self._drops_rows = drops_rows
        self._n_states = 0

    @property
    def tracer(self) -> "Tracer":
        return self._tracer

    def mark(self, part: str, x: Tensor, part_size: int = 0) -> Tensor:
        """Names the activation "layer.N.PART", such as what "attn" adds to the residual stream."""
        return self.tracer.mark(f"layer.{self.index}.{part}", x, part_size)

    def output(self, x: Tensor) -> Tensor:
        """Ends the layer: adds any control vector, and names the activation "layer.N.out"."""
        if self.index in self.tracer.variant.steered_layers:
            x = x + self.tracer.input(control_input(self.index), (x.shape[1],))
        return self.mark("out", x)

    def wanted(self, x: Tensor) -> Tensor:
        """Drops the rows that get no output, if no later layer keeps state. That speeds up prompts.

        Call it after attention, on every tensor that is used later. It never changes a result.
        """
        return self.tracer.wanted_rows(x) if self._drops_rows else x

    def recurrent_state(self, size: int) -> Slot:
        """Declares `size` floats that the layer keeps for each sequence, on the host."""
        if size > _native.MAX_DIMENSION:
            raise UnsupportedError(f"a layer's recurrent state has {size} values; that is too many")
        # Two states of one layer may have the same size, so each gets a number of its own.
        self._n_states += 1
        key = GroupKey("recurrent", slot_size=size)
        return self.tracer.declared.state.declare(key, 2 * self.index + self._n_states, False)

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
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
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
            sinks: A score for each head, `[n_head]`, that joins the softmax and has no value.
            gates: The result is multiplied by their sigmoids. A token has one for each head, or
                one for each value.
        """
        # Devices have no kernel for sinks.
        on_device = self.on_device and sinks is None
        if sinks is None:
            self.tracer.declared.weights.offload.check_head_size(head_size)
        key = GroupKey(
            "windowed" if window else "paged", k.shape[1] // head_size, head_size, window
        )
        if rope:
            self.tracer.declared.has_rope = True
            key = key._replace(rope=rope.rope, divisors=rope.divisors)
        keys = self.tracer.keys[self.index] = Keys(k, v, key, rope, self.index, on_device)
        heads = self._attend(q, keys, scale, cap, bias=bias, sinks=sinks)
        if gates is not None:
            gates, heads = apply("sigmoid", x=self.wanted(gates)), self.wanted(heads)
            by_value = gates.shape == heads.shape
            heads = gates * heads if by_value else apply("scale_parts", x=heads, factors=gates)
        return self.mark("attn.heads", heads, head_size)

    def shared_attention(
        self, q: Tensor, owner: int, *, scale: float | None = None, cap: float = 0
    ) -> Tensor:
        """Attends over the keys and values of the earlier layer `owner`, and caches none.

        The head size, the RoPE and the window are that layer's. The rest is as in `attention`.
        """
        keys = self.tracer.keys[owner]
        return self.mark("attn.heads", self._attend(q, keys, scale, cap), keys.key.head_size)

    def _attend(
        self, q: Tensor, keys: Keys, scale: float | None, cap: float, **operands: Tensor | None
    ) -> Tensor:
        declared, key = self.tracer.declared, keys.key
        # Any model may be asked to run with no cache, so it always needs the scratch.
        slot = declared.state.declare_scratch(key.n_heads, key.head_size, keys.on_device)
        if not self.tracer.variant.encoding:
            slot = declared.state.declare(key, keys.layer, keys.on_device)
        # Other layers overwrite the scratch, so there a layer that shares keys writes them again.
        writes = keys.layer == self.index or self.tracer.variant.encoding
        heads = {"q": q, "k": keys.k} if writes else {"q": q}
        wanted = q.shape[0] == "wanted"
        if rope := keys.rope:
            if wanted:
                rope = rope._replace(tensor=self.tracer.wanted_rows(rope.tensor))
            heads = {name: rope.rotate(x, key.head_size) for name, x in heads.items()}
        shared = {
            **operands,
            **slot._asdict(),
            "head_size": key.head_size,
            "window": key.window,
            "scale": scale or 1 / math.sqrt(key.head_size),
            "cap": cap,
        }
        result = apply("attention", **heads, v=keys.v if writes else None, **shared, wanted=wanted)
        tracer, pattern = self.tracer, f"layer.{self.index}.attn.pattern"
        tracer.shapes[pattern] = (q.shape[1] // key.head_size, -1)
        if pattern in tracer.variant.capture:
            if keys.on_device:
                raise UnsupportedError(f"{pattern} is computed only for a layer on the CPU")
            if writes:  # If nothing needs the attention's result, that op does not run.
                apply_all(
                    "store_kv",
                    k=heads["k"],
                    v=keys.v,
                    **slot._asdict(),
                    head_size=key.head_size,
                    window=key.window,
                )
            tracer.activations[pattern] = apply(
                "attention_pattern", q=heads["q"], **shared, n_keys=tracer.variant.n_keys
            )
        return result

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
