"""A small GGUF file of each architecture, with the same bytes on every machine."""

import numpy as np

from reference import mixed_layers, tiny

N_VOCAB, N_EMBD, N_FF, N_HEAD, HEAD_SIZE = 261, 96, 64, 4, 24
WINDOW = {"attention.sliding_window": 70}
EXPERTS = {"expert_count": 5, "expert_used_count": 3}

# Each is (the architecture, what its layers have, its own settings).
FAMILIES = {
    "llama": ("llama", {"rope_freqs"}, {"rope.freq_base": 500.0}),
    "llama yarn": (
        "llama",
        set(),
        {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.dimension_count": 16},
    ),
    "mistral": ("llama", set(), WINDOW),
    "mixtral": ("llama", {"experts"}, EXPERTS),
    "qwen2": ("qwen2", {"qkv_biases"}, {}),
    "qwen3": ("qwen3", {"head_norms", "tied"}, {}),
    "qwen3moe": ("qwen3moe", {"head_norms", "experts"}, EXPERTS),
    "qwen3moe unnormalised": (
        "qwen3moe",
        {"head_norms", "experts"},
        EXPERTS | WINDOW | {"expert_weights_norm": False},
    ),
    "gemma2": (
        "gemma2",
        {"post_norms", "tied"},
        WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3",
        {"post_norms", "head_norms", "tied"},
        WINDOW | {"block_count": 6, "rope.freq_base": 5000.0, "rope.scaling.factor": 8.0},
    ),
    "phi3": (
        "phi3",
        {"stacked_qkv", "stacked_ffn", "rope_factors"},
        WINDOW | {"rope.scaling.original_context_length": 512, "rope.scaling.attn_factor": 1.2},
    ),
    "smollm3": ("smollm3", {"tied"}, {"block_count": 5}),
    "granite": (
        "granite",
        set(),
        {"embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 5.0, "attention.scale": 0.3},
    ),
    "gpt2": ("gpt2", {"stacked_qkv", "ungated", "biases", "positions", "tied"}, {}),
    "gptneox": ("gptneox", {"stacked_qkv", "ungated", "biases"}, {"rope.dimension_count": 6}),
    "nomic-bert": ("nomic-bert", {"stacked_qkv", "encoder"}, {}),
    "mpnet": ("mpnet", {"encoder", "ungated", "biases", "positions", "distances"}, {}),
    "modern-bert": (
        "modern-bert",
        {"stacked_qkv", "stacked_ffn", "tied", "first_norm_on_embeddings"},
        {"attention.sliding_window": 30},
    ),
    "gemma-embedding": (
        "gemma-embedding",
        {"post_norms", "head_norms", "tied"},
        {"attention.sliding_window": 30},
    ),
}
ENCODERS = ("bert", "nomic-bert", "mpnet", "modern-bert", "gemma-embedding")
_WRITTEN_ELSEWHERE = {"bert": tiny.write_bert, "t5": tiny.write_t5}
NAMES = [*FAMILIES, *_WRITTEN_ELSEWHERE, *mixed_layers.MODELS]


def _layer_shapes(has, kv_width):
    """A norm has one dimension, a matrix two, and a stack of experts three."""
    norms = ["attn_output_norm", "layer_output_norm"] if "encoder" in has else []
    norms = norms or ["attn_norm", "ffn_norm"]
    norms += ["post_attention_norm", "post_ffw_norm"] if "post_norms" in has else []
    shapes = dict.fromkeys(norms, (N_EMBD,)) | {"attn_output": (N_EMBD, N_EMBD)}
    if "head_norms" in has:
        shapes |= {"attn_q_norm": (HEAD_SIZE,), "attn_k_norm": (HEAD_SIZE,)}
    if "stacked_qkv" in has:
        shapes["attn_qkv"] = (N_EMBD + 2 * kv_width, N_EMBD)
    else:
        shapes["attn_q"] = (N_EMBD, N_EMBD)
        shapes["attn_k"] = shapes["attn_v"] = (kv_width, N_EMBD)
    ffn = {"ffn_up": ((1 + ("stacked_ffn" in has)) * N_FF, N_EMBD), "ffn_down": (N_EMBD, N_FF)}
    if not has & {"ungated", "stacked_ffn"}:
        ffn["ffn_gate"] = (N_FF, N_EMBD)
    if "experts" in has:
        count = EXPERTS["expert_count"]
        ffn = {f"{name}_exps": (count, *shape) for name, shape in ffn.items()}
        ffn["ffn_gate_inp"] = (count, N_EMBD)
    return shapes | ffn


def _weight(name, shape, kind):
    if len(shape) == 1:
        return 1 + tiny.floats(name, *shape) / 8
    if "_inp" in name or name in ("position_embd", "token_types", "attn_rel_b"):
        kind = "F32"
    size = 1 if name == "token_embd" else 1 / np.sqrt(shape[-1])
    data = tiny.weight_bytes(name, kind, int(np.prod(shape[:-1])), shape[-1], size)
    return data.reshape(*shape[:-1], -1), kind


def _mixed_weight(name, shape, kind):
    if name.endswith("ssm_a"):
        return -np.abs(tiny.floats(name, *shape)) / 4
    if (
        name.endswith(".bias")
        or "conv1d" in name
        or ".conv." in name
        or ("_shexp" in name and len(shape) == 1)
    ):
        return tiny.floats(name, *shape) / 2
    if name.endswith(("ssm_d", "ssm_norm.weight")):
        return 1 + tiny.floats(name, *shape) / 8
    return _weight(name.removesuffix(".weight"), shape, kind)


def _write_mixed(path, name, kind, untied, changes):
    architecture, (own, layers, outer) = name.split()[0], mixed_layers.MODELS[name]
    settings = {
        "block_count": len(layers),
        "context_length": 2048,
        "embedding_length": N_EMBD,
        "feed_forward_length": N_FF,
        "attention.head_count": N_HEAD,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        **own,
        **changes,
    }
    shapes = {"token_embd.weight": (N_VOCAB, N_EMBD), **outer}
    if untied:
        shapes["output.weight"] = (N_VOCAB, N_EMBD)
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{part}": shape for part, shape in layer.items()}
    tensors = {part: _mixed_weight(part, shape, kind) for part, shape in shapes.items()}
    return _write(path, architecture, settings, tensors)


def _write(path, architecture, settings, tensors):
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    return tiny.write(
        path, {"general.architecture": architecture} | metadata | tiny.vocabulary(), tensors
    )


def write_family(path, name, kind="Q8_0", *, untied=False, **changes):
    """`kind` is the type of the matrices, and `changes` replace settings, with __ for a dot.

    A model with a tied head only repeats its last token, so a test of replies needs one `untied`.
    """
    if name in _WRITTEN_ELSEWHERE:
        return _WRITTEN_ELSEWHERE[name](path)
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    if name in mixed_layers.MODELS:
        return _write_mixed(path, name, kind, untied, changes)
    architecture, has, own = FAMILIES[name]
    layer_norms = architecture in ("gpt2", "gptneox", "nomic-bert", "mpnet", "modern-bert")
    n_kv_head = N_HEAD if layer_norms else 2
    settings = {
        "block_count": 2,
        "context_length": 2048,
        "embedding_length": N_EMBD,
        "feed_forward_length": N_FF,
        "attention.head_count": N_HEAD,
        "attention.head_count_kv": n_kv_head,
        f"attention.layer_norm_{'' if layer_norms else 'rms_'}epsilon": 1e-5,
        **own,
        **changes,
    }
    shapes = {
        f"blk.{layer}.{part}": shape
        for layer in range(settings["block_count"])
        for part, shape in _layer_shapes(has, n_kv_head * HEAD_SIZE).items()
    }
    if "encoder" in has:
        shapes |= {"token_embd_norm": (N_EMBD,), "token_types": (2, N_EMBD)}
    else:
        shapes["output_norm"] = (N_EMBD,)
    if "first_norm_on_embeddings" in has:
        shapes["token_embd_norm"] = shapes.pop("blk.0.attn_norm")
    if "distances" in has:
        del shapes["token_types"]
    biased = [
        part
        for part, shape in shapes.items()
        if "biases" in has
        or (layer_norms and len(shape) == 1)
        or ("qkv_biases" in has and part.endswith(("_q", "_k", "_v")))
    ]
    shapes["token_embd"] = (N_VOCAB, N_EMBD)
    if untied or not has & {"tied", "encoder"}:
        shapes["output"] = (N_VOCAB, N_EMBD)
    if "positions" in has:
        shapes["position_embd"] = (settings["context_length"], N_EMBD)
    if "distances" in has:
        shapes["attn_rel_b"] = (32, N_HEAD)
    if "rope_freqs" in has:
        shapes["rope_freqs"] = (HEAD_SIZE // 2,)
    if "rope_factors" in has:
        shapes["rope_factors_short"] = shapes["rope_factors_long"] = (HEAD_SIZE // 2,)
    tensors = {f"{part}.weight": _weight(part, shape, kind) for part, shape in shapes.items()}
    tensors |= {f"{part}.bias": tiny.floats(f"{part} b", shapes[part][0]) / 4 for part in biased}
    return _write(path, architecture, settings, tensors)
