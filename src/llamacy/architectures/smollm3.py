"""SmolLM3: Llama with no RoPE in some layers."""

import numpy as np

from llamacy._support.settings import Settings
from llamacy.architectures.llama import convert_basics
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.conversion import (
    Conversion,
    Metadata,
    convert_windows,
    pair_neighbours,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    metadata = convert_basics(config)
    n_layer = metadata["block_count"]
    rotated = (np.arange(n_layer) + 1) % config.integer("no_rope_layer_interval", 4)
    if "no_rope_layers" in config:
        rotated = config.numbers("no_rope_layers", n_layer)
    if config.flag("use_sliding_window", False):
        metadata |= convert_windows(config, lambda layer: not rotated[layer])
    return metadata | {"attention.rope_pattern": list(map(bool, rotated))}


class SmolLM3(Decoder):
    name = "smollm3"
    conversion = Conversion(
        model_types=("smollm3",),
        inert=r"layer_types|max_window_layers|sliding_window|no_rope_layer_interval",
        settings=convert_settings,
        defaults={"rope_theta": 2e6, "tie_word_embeddings": True},
        order_rows=pair_neighbours,
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.rms_epsilon(settings)
        self.rope = Rope.read(settings, self.heads.size, interleaved=True)
        self.windows = blocks.sliding_windows(settings, self.n_layer)
        self.rotated = (np.arange(self.n_layer) + 1) % 4  # 0 for each layer without RoPE
        if "attention.rope_pattern" in settings:
            self.rotated = settings.numbers("attention.rope_pattern", self.n_layer)

    def decoder(self, t: Tracer) -> Tensor:
        table = t.rope_table(self.rope)
        x = t.mark("embed", t.token_embeddings())  # [n_tokens, n_embd]
        for layer in t.layers(self.n_layer):
            normed = layer.rms_norm("attn_norm", x, self.eps)
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q or n_kv * head size]
            rope = table if self.rotated[layer.index] else None
            heads = layer.attention(
                q, k, v, self.heads.size, rope=rope, window=self.windows[layer.index]
            )
            x, heads = layer.wanted(x), layer.wanted(heads)
            attended = layer.linear("attn_output", heads, self.n_embd)  # [n_tokens, n_embd]
            x = x + layer.mark("attn", attended)

            normed = layer.rms_norm("ffn_norm", x, self.eps)
            fed = blocks.gated_ffn(layer, normed, self.n_ff, "silu")
            x = layer.output(x + layer.mark("ffn", fed))
        return x

    def final_norm(self, t: Tracer, x: Tensor) -> Tensor:
        return t.rms_norm("output_norm", x, self.eps)
