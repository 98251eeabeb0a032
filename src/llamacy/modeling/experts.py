"""Mixtures of experts."""

from dataclasses import dataclass

from llamacy import _native
from llamacy._support.settings import Settings
from llamacy.modeling.scope import Choices, Scope, scaled
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply, apply_all

# GGUF's values of `expert_gating_func`.
SOFTMAX, SIGMOID = 1, 2


@dataclass(frozen=True)
class Experts:
    """A mixture of `count` feed-forward layers, of which each token uses `n_used`."""

    count: int
    n_used: int
    n_ff: int
    normalize: bool  # whether the shares of the chosen experts add up to 1

    @classmethod
    def read(cls, settings: Settings, usual_n_ff: int | None = None) -> "Experts":
        count = settings.integer("expert_count", most=_native.MAX_EXPERTS)
        return cls(
            count=count,
            n_used=settings.integer("expert_used_count", most=count),
            n_ff=settings.integer("expert_feed_forward_length", usual_n_ff),
            normalize=settings.flag("expert_weights_norm", True),
        )

    def scores(self, layer: Scope, x: Tensor) -> Tensor:
        """Returns the router's score of each expert, `[n_tokens, count]`."""
        return layer.linear("ffn_gate_inp", x, self.count)

    def route(self, scores: Tensor) -> tuple[Choices, Tensor]:
        """Returns each token's top experts and their shares, `[n_tokens, n_used]`, by a softmax."""
        chosen, shares = apply_all(
            "route", scores=scores, n_used=self.n_used, normalize=self.normalize
        )
        return Choices(chosen, self.count), shares

    def route_by_sigmoid(
        self, layer: Scope, x: Tensor, scale: float, eps: float
    ) -> tuple[Choices, Tensor]:
        """Is `route` by sigmoids, with any bias on the choice, and with the shares times `scale`.

        `eps` is added to the sum that normalises them.
        """
        chosen, shares = apply_all(
            "sigmoid_route",
            scores=self.scores(layer, x),
            bias=layer.on_host.optional("exp_probs_b.bias", self.count),
            n_used=self.n_used,
            normalize=self.normalize,
            epsilon=eps,
        )
        return Choices(chosen, self.count), scaled(shares, scale)

    def down(
        self, layer: Scope, hidden: Tensor, choices: Choices, shares: Tensor, width: int
    ) -> Tensor:
        """Sums the experts' projections of `hidden` by their shares, to `[n_tokens, width]`."""
        outputs = layer.expert_linear("ffn_down_exps", hidden, choices, width, self.n_ff)
        scales = layer.optional("ffn_down_exps.scale", self.count)
        return apply(
            "mix_experts", x=outputs, experts=choices.experts, shares=shares, scales=scales
        )

    def gated_ffn(
        self, layer: Scope, x: Tensor, activation: str, routed: tuple[Choices, Tensor] | None = None
    ) -> Tensor:
        """Returns the weighted sum of each token's gated experts, in the shape of x.

        The tokens are routed by a softmax of their scores, unless they have been `routed`.
        """
        choices, shares = routed or self.route(self.scores(layer, x))
        # Devices have a kernel only for the usual mixture, which fuses into one op.
        if layer.has("ffn_gate_up_exps.weight") or layer.has("ffn_down_exps.scale"):
            layer = layer.on_host
        gate, up = layer.expert_gate_and_up(x, choices, self.n_ff)  # [n_tokens, n_used * n_ff]
        return self.down(layer, apply(activation, x=gate) * up, choices, shares, x.shape[1])
