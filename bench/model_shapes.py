"""The settings and shapes of published models, cut to a few layers so that they fit in memory.

The later ones have their vocabulary cut in the same proportion, so the head keeps its share of the
work.
"""

from collections.abc import Callable
from functools import partial

from llamacy.selftest.outlines import (
    GEMMA_NORMS,
    Outline,
    attention,
    delta_net,
    ends,
    experts,
    ffn,
    head_norms,
    llama,
    mixture,
    norms,
    sizes,
)


def qwen3_mixture() -> Outline:
    """Four layers of a small Qwen3 mixture."""
    layer = attention(1024, 16, 16, 64) | norms(1024, "attn_norm", "ffn_norm") | head_norms(64)
    settings = sizes(1024, 768, 16, 16, 64) | mixture(32, 4, 768)
    return Outline("qwen3moe", settings, [layer | experts(1024, 32, 768)] * 4, ends(1024, 8192))


def gemma3() -> Outline:
    """Six layers of Gemma 3 1B, of which five have a sliding window."""
    layer = attention(1152, 4, 1, 256) | norms(1152, *GEMMA_NORMS) | head_norms(256)
    settings = sizes(1152, 6912, 4, 1, 256) | {"attention.sliding_window": 512}
    return Outline("gemma3", settings, [layer | ffn(1152, 6912)] * 6, ends(1152, 8192))


def qwen35(*, has_experts: bool) -> Outline:
    """8 of Qwen3.5-2B's 24 layers, or 4 of Qwen3.5-35B-A3B's 40."""
    width, n_head, n_value_heads = (2048, 16, 32) if has_experts else (2048, 8, 16)
    of_state, recurrent = delta_net(width, 16, n_value_heads, 128)
    settings = sizes(width, 6144, n_head, 2, 256) | {
        **of_state,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
    }
    gated = attention(width, n_head, 2, 256) | {"attn_q.weight": (2 * n_head * 256, width)}
    common = norms(width, "attn_norm", "post_attention_norm")
    period = [common | mixer for mixer in [recurrent] * 3 + [gated | head_norms(256)]]
    if not has_experts:
        layers = [layer | ffn(width, 6144) for layer in period * 2]
        return Outline("qwen35", settings, layers, ends(width, 82752))
    settings |= mixture(256, 8, 512) | {"expert_shared_feed_forward_length": 512}
    fed = experts(width, 256, 512) | ffn(width, 512, "_shexp") | norms(width, "ffn_gate_inp_shexp")
    layers = [layer | fed for layer in period]
    return Outline("qwen35moe", settings, layers, ends(width, 24832, tied=False))


def gemma4() -> Outline:
    """10 of Gemma 4 E2B's 35 layers. The last 5 read earlier ones' keys, as its last 20 do."""
    width, n_vocab = 1536, 74880
    windowed, n_ff = ([True] * 4 + [False]) * 2, [6144] * 5 + [12288] * 5
    settings = sizes(width, n_ff, 8, 1, 512) | {
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": 5,
        "embedding_length_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
    }
    common = norms(width, *GEMMA_NORMS, "post_norm") | norms(1, "layer_output_scale")
    common |= {"inp_gate.weight": (256, width), "proj.weight": (width, 256)}
    head_sizes = [256 if has_window else 512 for has_window in windowed]
    layers = [
        common | attention(width, 8, 1, size) | head_norms(size) | ffn(width, own_n_ff)
        for size, own_n_ff in zip(head_sizes, n_ff, strict=True)
    ]
    outer = ends(width, n_vocab) | norms(256, "per_layer_proj_norm", "rope_freqs")
    outer["per_layer_token_embd.weight"] = (n_vocab, 2560)
    outer["per_layer_model_proj.weight"] = (2560, width)
    return Outline("gemma4", settings, layers, outer)


def gpt_oss() -> Outline:
    """2 of gpt-oss-20b's 24 layers."""
    settings = sizes(2880, 2880, 64, 8, 64) | mixture(32, 4, 2880)
    layer = attention(2880, 64, 8, 64) | experts(2880, 32, 2880)
    layer |= {name.replace("weight", "bias"): shape[:-1] for name, shape in layer.items()}
    layer |= norms(2880, "attn_norm", "post_attention_norm") | norms(64, "attn_sinks")
    settings["attention.sliding_window"] = 128
    return Outline("gpt-oss", settings, [layer] * 2, ends(2880, 16768, tied=False))


OUTLINES: dict[str, Callable[[], Outline]] = {
    "dense": partial(llama, 2048, 32, 32, 4, 8192),  # four layers of SmolLM2-1.7B
    "experts": qwen3_mixture,
    "gemma3": gemma3,
    "qwen35": partial(qwen35, has_experts=False),
    "qwen35moe": partial(qwen35, has_experts=True),
    "gemma4": gemma4,
    "gpt-oss": gpt_oss,
}
