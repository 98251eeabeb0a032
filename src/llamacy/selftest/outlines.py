"""The settings and the shapes of the tensors that a random model is written from."""

from typing import Any, NamedTuple, TypeAlias

Shapes: TypeAlias = dict[str, tuple[int, ...]]


class Outline(NamedTuple):
    architecture: str
    settings: dict[str, Any]
    layers: list[Shapes]
    outer: Shapes


def sizes(width: int, n_ff: Any, n_head: int, n_kv_head: int, head_size: int) -> dict[str, Any]:
    return {
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": n_ff,
        "attention.head_count": n_head,
        "attention.head_count_kv": n_kv_head,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }


def mixture(count: int, n_used: int, n_ff: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": n_used, "expert_feed_forward_length": n_ff}


def norms(width: int, *names: str) -> Shapes:
    return {f"{name}.weight": (width,) for name in names}


def attention(width: int, n_head: int, n_kv_head: int, size: int) -> Shapes:
    return {
        "attn_q.weight": (n_head * size, width),
        "attn_k.weight": (n_kv_head * size, width),
        "attn_v.weight": (n_kv_head * size, width),
        "attn_output.weight": (width, n_head * size),
    }


def head_norms(size: int) -> Shapes:
    return norms(size, "attn_q_norm", "attn_k_norm")


def ffn(width: int, n_ff: int, suffix: str = "") -> Shapes:
    matrices = {"gate": (n_ff, width), "up": (n_ff, width), "down": (width, n_ff)}
    return {f"ffn_{part}{suffix}.weight": shape for part, shape in matrices.items()}


def experts(width: int, count: int, n_ff: int) -> Shapes:
    stacks = {name: (count, *shape) for name, shape in ffn(width, n_ff, "_exps").items()}
    return stacks | {"ffn_gate_inp.weight": (count, width)}


def ends(width: int, n_vocab: int, *, tied: bool = True) -> Shapes:
    names = ["token_embd"] if tied else ["token_embd", "output"]
    return {f"{name}.weight": (n_vocab, width) for name in names} | norms(width, "output_norm")


def delta_net(
    width: int, n_key_heads: int, n_heads: int, size: int
) -> tuple[dict[str, Any], Shapes]:
    """Returns the settings and the shapes of Qwen3.5's recurrent layer."""
    n_values, n_mixed = size * n_heads, size * (n_heads + 2 * n_key_heads)
    settings = {
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": n_key_heads,
        "ssm.time_step_rank": n_heads,
        "ssm.inner_size": n_values,
    }
    return settings, {
        "attn_qkv.weight": (n_mixed, width),
        "attn_gate.weight": (n_values, width),
        "ssm_alpha.weight": (n_heads, width),
        "ssm_beta.weight": (n_heads, width),
        "ssm_conv1d.weight": (n_mixed, 4),
        "ssm_a": (n_heads,),
        "ssm_dt.bias": (n_heads,),
        "ssm_norm.weight": (size,),
        "ssm_out.weight": (width, n_values),
    }


GEMMA_NORMS = ("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm")


def llama(width: int, n_head: int, n_kv_head: int, n_layer: int, n_vocab: int) -> Outline:
    """Returns a Llama with heads of 64, whose feed-forward layers are four times as wide."""
    layer = attention(width, n_head, n_kv_head, 64) | norms(width, "attn_norm", "ffn_norm")
    settings = sizes(width, 4 * width, n_head, n_kv_head, 64)
    return Outline(
        "llama", settings, [layer | ffn(width, 4 * width)] * n_layer, ends(width, n_vocab)
    )
