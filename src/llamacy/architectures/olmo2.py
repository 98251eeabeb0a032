"""OLMo 2 and 3, which normalise what each half of a layer gives, and not what it takes."""

from llamacy._support.settings import Settings
from llamacy.architectures.llama import convert_basics
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    DECODER_NAMES,
    Conversion,
    Metadata,
    convert_dimensions,
    convert_windows,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_two_ropes
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    if config.text("model_type") == "olmo2":
        return convert_basics(config)
    config = config.with_defaults({"sliding_window": 4096, "rope_theta": 500000.0})
    config.require("hidden_act", "silu")
    metadata = convert_dimensions(config) | convert_windows(config, lambda layer: (layer + 1) % 4)
    head_size = metadata["attention.key_length"]
    return metadata | convert_two_ropes(config, head_size, config.number("rope_theta", 500000))


_NAMES = DECODER_NAMES | {
    "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
}


class Olmo2(Decoder):
    name = "olmo2"
    conversion = Conversion(
        model_types=("olmo2", "olmo3"),
        settings=convert_settings,
        names=_NAMES,
        defaults={"rms_norm_eps": 1e-5},
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.global_rope = Rope.read(settings, self.heads.size)
        local_base = settings.number("rope.freq_base_swa", settings.number("rope.freq_base", 10000))
        self.local_rope = Rope.read(settings, self.heads.size, unscaled_base=local_base)
        self.windows = blocks.sliding_windows(settings, self.n_layer, period=4)

    def decoder(self, t: Tracer) -> Tensor:
        global_rope, local_rope = t.rope_table(self.global_rope), t.rope_table(self.local_rope)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            q, k, v = blocks.qkv(layer, x, self.heads)  # [n_tokens, n_q or n_kv * head size]
            # These two norms are over all the heads at once.
            q = layer.rms_norm("attn_q_norm", q, self.eps)
            k = layer.rms_norm("attn_k_norm", k, self.eps)
            window = self.windows[layer.index]
            rope = local_rope if window else global_rope
            heads = layer.attention(q, k, v, self.heads.size, rope=rope, window=window)
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            x = x + layer.mark("attn", layer.rms_norm("post_attention_norm", attended, self.eps))

            fed = blocks.gated_ffn(layer, x, self.n_ff, "silu")
            fed = layer.rms_norm("post_ffw_norm", fed, self.eps)
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
