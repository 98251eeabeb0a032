"""LFM3: LFM2 with windowed layers, a gate on each head, and a norm after each half of a layer."""

from dataclasses import replace

from llamacy._support.settings import Settings
from llamacy.architectures import lfm2
from llamacy.modeling import blocks
from llamacy.modeling.conversion import Metadata, layer_types
from llamacy.modeling.layer import Layer
from llamacy.modeling.recurrent import short_conv
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_two_ropes
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor

_KINDS = ("sliding_attention", "conv", "full_attention", "conv")


def convert_settings(config: Settings) -> Metadata:
    kinds = layer_types(config, _KINDS, lambda layer: _KINDS[layer % 4] if layer else "conv")
    metadata = lfm2.convert_layers(config, kinds)
    return (
        metadata
        | convert_two_ropes(config, metadata["attention.key_length"], 10000)
        | {
            "attention.sliding_window": config.integer("sliding_window", 0, least=0),
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds],
        }
    )


_NAMES = {
    "model.embedding_norm": "output_norm",
    "model.layers.{}.self_attn.gate_proj": "blk.{}.attn_gate",
    "model.layers.{}.self_attn.g_proj": "blk.{}.attn_gate",
    "model.layers.{}.post_operator_norm": "blk.{}.post_attention_norm",
    "model.layers.{}.post_ffn_norm": "blk.{}.post_ffw_norm",
}
_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.5}
_DEFAULTS = {
    "head_dim": 128,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "rope_parameters": {"full_attention": _GLOBAL_ROPE},
}


class Lfm3(lfm2.Lfm2):
    name = "lfm3"
    conversion = replace(
        lfm2.Lfm2.conversion,
        model_types=("lfm3", "lfm3_vl"),
        inert=r"block_\w+|use_(attention_gate|sandwich_norm)",
        settings=convert_settings,
        names={**lfm2.Lfm2.conversion.names, **_NAMES},
        absent=lambda settings, _: ["model.layers.{}.self_attn.out_proj"],
        defaults={**lfm2.Lfm2.conversion.defaults, **_DEFAULTS},
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        local_base = settings.number("rope.freq_base_swa")
        self.local_rope = Rope.read(settings, self.heads.size, unscaled_base=local_base)
        self.windows = blocks.sliding_windows(settings, self.n_layer)

    def decoder(self, t: Tracer) -> Tensor:
        global_rope, local_rope = t.rope_table(self.rope), t.rope_table(self.local_rope)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            if self.attends[layer.index]:
                window = self.windows[layer.index]
                rope = local_rope if window else global_rope
                heads = self.attention(layer, normed, rope, window)
                mixed = layer.linear("attn_output", layer.wanted(heads), self.n_embd)
            else:
                mixed = short_conv(layer, normed, self.n_taps)
            mixed = self.any_norm(layer, "post_attention_norm", mixed)
            x = layer.wanted(x) + layer.mark("attn", mixed)

            fed = self.feed_forward(layer, layer.rms_norm("ffn_norm", x, self.eps))
            x = layer.output(x + layer.mark("ffn", self.any_norm(layer, "post_ffw_norm", fed)))
        return x

    def any_norm(self, layer: Layer, name: str, x: Tensor) -> Tensor:
        return layer.rms_norm(name, x, self.eps) if layer.has(f"{name}.weight") else x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
