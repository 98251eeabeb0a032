"""The recurrent layers that several families share, each with the settings that it reads."""

from dataclasses import dataclass

from llamacy import _native
from llamacy import tensor as lt
from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.modeling.layer import Layer
from llamacy.modeling.scope import split
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply


def read_taps(settings: Settings, key: str) -> int:
    return settings.integer(key, least=2, most=_native.MAX_TAPS)


def causal_conv(
    layer: Layer, name: str, x: Tensor, n_taps: int, activation: str = "identity"
) -> Tensor:
    """Convolves each column of x over its sequence's last `n_taps` tokens, with any bias."""
    width = x.shape[1]
    return apply(
        "causal_conv",
        x=x,
        weight=layer.on_host.weight(f"{name}.weight", width, n_taps),
        bias=layer.on_host.optional(f"{name}.bias", width),
        **layer.recurrent_state((n_taps - 1) * width)._asdict(),
        activation=activation,
    )


def short_conv(layer: Layer, x: Tensor, n_taps: int) -> Tensor:
    """Returns LFM's convolution, which has a gate before it and one after, in the shape of x."""
    n_embd = x.shape[1]
    before, after, values = split(layer.linear("shortconv.in_proj", x, 3 * n_embd), *[n_embd] * 3)
    mixed = after * causal_conv(layer, "shortconv.conv", before * values, n_taps)
    return layer.linear("shortconv.out_proj", layer.wanted(mixed), n_embd)


@dataclass(frozen=True)
class StateSpace:
    """The sizes of a delta net or a Mamba-2 layer, whose files both use the keys `ssm.*`.

    Each of the `n_heads` has a state `[key_size, width / n_heads]`, and shares its keys and queries
    with the others of its key head.
    """

    n_heads: int
    n_key_heads: int
    key_size: int
    width: int
    n_taps: int

    @classmethod
    def read(cls, settings: Settings) -> "StateSpace":
        ssm = settings.under("ssm")
        n_heads = ssm.integer("time_step_rank", most=_native.MAX_HEADS)
        n_key_heads = ssm.integer("group_count")
        width = ssm.integer("inner_size", most=n_heads * _native.MAX_HEAD_SIZE)
        if n_heads % n_key_heads or width % n_heads:
            raise ModelFileError(
                f"{n_heads} recurrent heads cannot share {n_key_heads} key heads and {width} values"
            )
        key_size = ssm.integer("state_size", most=_native.MAX_HEAD_SIZE)
        return cls(n_heads, n_key_heads, key_size, width, read_taps(ssm, "conv_kernel"))

    @property
    def conv_width(self) -> int:
        """The columns of the queries, the keys and the values together."""
        return 2 * self.n_key_heads * self.key_size + self.width

    def _recur(self, layer: Layer, op: str, qkv: Tensor, **operands: Tensor) -> Tensor:
        return apply(
            op,
            x=causal_conv(layer, "ssm_conv1d", qkv, self.n_taps, "silu"),
            step_bias=layer.on_host.vector("ssm_dt.bias", self.n_heads),
            **operands,
            **layer.recurrent_state(self.key_size * self.width)._asdict(),
            n_key_heads=self.n_key_heads,
            key_size=self.key_size,
        )

    def delta_net(self, layer: Layer, x: Tensor, eps: float) -> Tensor:
        """Returns the gated delta net of Qwen3.5, in the shape of x."""
        n_heads = self.n_heads
        widths = {"attn_qkv": self.conv_width, "attn_gate": self.width}
        qkv, gate = layer.linears("attn_qkv_gate", x, widths)
        rates, steps = layer.linears(  # [n_tokens, n_heads]
            "ssm_beta_alpha", x, {"ssm_beta": n_heads, "ssm_alpha": n_heads}
        )
        log_decay = layer.on_host.vector("ssm_a", n_heads)
        heads = self._recur(layer, "delta_rule", qkv, steps=steps, rates=rates, log_decay=log_decay)
        heads = layer.rms_norm("ssm_norm", layer.wanted(heads), eps, width=self.width // n_heads)
        return layer.linear("ssm_out", lt.silu(layer.wanted(gate)) * heads, x.shape[1])

    def mamba2(self, layer: Layer, x: Tensor, eps: float) -> Tensor:
        """Returns a Mamba-2 layer, in the shape of x."""
        widths = self.width, self.conv_width, self.n_heads
        gate, vkq, steps = split(layer.linear("ssm_in", x, sum(widths)), *widths)
        log_decay, skip = (
            layer.on_host.vector(name, self.n_heads, 1) for name in ("ssm_a", "ssm_d")
        )
        heads = self._recur(
            layer, "selective_scan", vkq, steps=steps, log_decay=log_decay, skip=skip
        )
        gated = lt.silu(layer.wanted(gate)) * layer.wanted(heads)  # [n_tokens, width]
        group = self.width // self.n_key_heads
        weight = layer.vector("ssm_norm.weight", self.n_key_heads, group)
        normed = layer.unweighted_norm(gated, eps, width=group) * weight
        return layer.linear("ssm_out", normed, x.shape[1])
