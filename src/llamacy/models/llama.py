"""Llama, and the models of its shape: Mistral, SmolLM and others."""

from typing import Any

from numpy.typing import NDArray

from llamacy._arguments import Floats
from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.models.architecture import Architecture
from llamacy.models.dimensions import convert_dimensions
from llamacy.models.layers import Network
from llamacy.models.rope import convert_rope
from llamacy.tensor import Tensor


def forward(net: Network) -> Tensor:
    x = net.embed()
    rope_table = net.rope_table(interleaved=True)
    for layer in range(net.size.n_layer):
        heads = net.attention(layer, net.rms_norm(f"blk.{layer}.attn_norm", x), rope_table)
        if layer == net.size.n_layer - 1:
            x, heads = net.wanted(x), net.wanted(heads)
        attended = net.linear(f"blk.{layer}.attn_output", heads, net.size.n_embd)
        x = x + net.mark(f"layer.{layer}.attn", attended)
        fed = net.gated_feed_forward(layer, net.rms_norm(f"blk.{layer}.ffn_norm", x))
        x = net.layer_output(layer, x + net.mark(f"layer.{layer}.ffn", fed))
    return x


def convert_settings(config: Settings) -> tuple[dict[str, Any], dict[str, Floats]]:
    if (activation := config.text("hidden_act", "silu")) != "silu":
        raise UnsupportedError(f"the activation {activation!r} is not supported; llama has silu")
    metadata = convert_dimensions(config)
    # Mistral has a window unless its config says null.
    if config.text("model_type") == "mistral" and config.values.get("sliding_window", True):
        metadata["attention.sliding_window"] = config.integer("sliding_window", 4096)
    rope, tensors = convert_rope(config, metadata["attention.key_length"])
    return metadata | rope, tensors


def rearrange(name: str, values: NDArray[Any], head_size: int) -> NDArray[Any]:
    """GGUF makes neighbours of the two rows of Q and K that rotate together."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return values
    if head_size % 2 or len(values) % head_size:
        raise ModelFileError(f"{name} has {len(values)} rows, which are not heads of {head_size}")
    halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


ARCHITECTURE = Architecture(
    name="llama",
    forward=forward,
    model_types=("llama", "mistral"),
    checkpoint_names={
        "model.embed_tokens": "token_embd",
        "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
        "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
        "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
        "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "model.norm": "output_norm",
        "lm_head": "output",
    },
    convert_settings=convert_settings,
    rearrange=rearrange,
)
