"""How an architecture's Hugging Face checkpoints become GGUF, and the parts that several share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamacy._native import MAX_HEAD_SIZE, MAX_LAYERS
from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.modeling.blocks import Heads

Metadata: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read only when its turn to be written comes."""

    type: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]

    def changed(
        self, change: Callable[[NDArray[Any]], NDArray[Any]], shape: tuple[int, ...] | None = None
    ) -> "LazyTensor":
        return LazyTensor(self.type, shape or self.shape, lambda: change(self.read()))


LazyTensors: TypeAlias = dict[str, LazyTensor]

DECODER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
    "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """How a family's Hugging Face folders become GGUF files."""

    # The values of `model_type` in config.json that belong to the family.
    model_types: tuple[str, ...]
    # Turns config.json into the metadata under the architecture's name. An array under a key that
    # ends in ".weight" becomes a tensor.
    settings: Callable[[Settings], Metadata]
    # Each module's GGUF name, with {} for each number. Its weight and bias follow it.
    names: Mapping[str, str] = field(default_factory=DECODER_NAMES.copy)
    # The values of the settings that config.json may leave out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Regular expressions: a start of tensors' names to strip, and whole names to leave out.
    prefix: str = ""
    ignored: str = ""
    # Puts the rows of a weight, a bias or an adapter's B in GGUF's order. It is given the GGUF
    # name, the values, and the metadata under the architecture's name.
    order_rows: Callable[[str, NDArray[Any], Settings], NDArray[Any]] = lambda name, rows, _: rows
    # Makes any other change to the tensors, which have their GGUF names by then, given config.json.
    adjust: Callable[[LazyTensors, Settings], None] = lambda tensors, config: None

    @property
    def left_out(self) -> str:
        """The pattern of the tensors to leave out, with RoPE's frequencies, which settings give."""
        return self.ignored + r"|.*rotary_emb\.inv_freq"

    def gguf_name(self, name: str) -> str:
        """Returns the GGUF name of a checkpoint's tensor."""
        module, _, suffix = re.sub(f"^{self.prefix}", "", name).rpartition(".")
        suffix = {"gamma": "weight", "beta": "bias"}.get(suffix, suffix)
        for pattern, target in self.names.items():
            # A checkpoint of the layers alone, as for embeddings, has no "model." in its names.
            expression = re.escape(pattern.removeprefix("model.")).replace(r"\{\}", r"(\d+)")
            if match := re.fullmatch(expression, module.removeprefix("model.")):
                return f"{target.format(*match.groups())}.{suffix}"
        raise UnsupportedError(f"the tensor {name} has no place in this architecture")


def convert_dimensions(config: Settings, norm: str = "rms_norm_eps") -> Metadata:
    """Returns the sizes that every family has. `norm` is the config's key for the epsilon."""
    n_embd, n_head = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", n_embd // n_head, most=MAX_HEAD_SIZE)
    epsilon = "layer_norm_rms_epsilon" if norm == "rms_norm_eps" else "layer_norm_epsilon"
    return {
        "vocab_size": config.integer("vocab_size"),
        "embedding_length": n_embd,
        "block_count": config.integer("num_hidden_layers", most=MAX_LAYERS),
        "feed_forward_length": config.integer("intermediate_size"),
        "context_length": config.integer("max_position_embeddings"),
        "attention.head_count": n_head,
        "attention.head_count_kv": config.integer("num_key_value_heads", n_head),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        f"attention.{epsilon}": config.number(norm, 1e-6, zero=True),
    }


def respelled(config: Settings, **old_names: str) -> Settings:
    """Returns the config with each usual key taken from its other spelling, where it has that."""
    found = {key: config.raw(old) for key, old in old_names.items() if old in config}
    return Settings({**config.values, **found})


def convert_windows(config: Settings, by_default: Callable[[int], object]) -> Metadata:
    """Returns the sliding window's metadata.

    `by_default` says whether a layer has the window, if `layer_types` does not.
    """
    if "sliding_window" not in config:
        return {}
    layers = range(config.integer("num_hidden_layers", most=MAX_LAYERS))
    kinds = ("full_attention", "sliding_attention")
    listed = config.raw("layer_types") or [kinds[bool(by_default(layer))] for layer in layers]
    if not isinstance(listed, Sequence) or len(listed) != len(layers):
        raise ModelFileError("layer_types must have an entry for each layer")
    if others := [kind for kind in listed if kind not in kinds]:
        raise UnsupportedError(f"the layer type {others[0]!r} is not supported")
    return {
        "attention.sliding_window": config.integer("sliding_window"),
        "attention.sliding_window_pattern": [kind == kinds[1] for kind in listed],
    }


def pair_neighbours(name: str, values: NDArray[Any], settings: Settings) -> NDArray[Any]:
    """Makes neighbours of the two rows of Q and K that rotate together."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return values
    head_size = Heads.read(settings).size
    if head_size % 2 or len(values) % head_size:
        raise ModelFileError(f"{name} has {len(values)} rows, which are not heads of {head_size}")
    halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


def _read_stack(parts: list[LazyTensor]) -> NDArray[Any]:
    return np.stack([part.read() for part in parts])


def stack_experts(tensors: LazyTensors, config: Settings) -> None:
    """Joins `NAME_exps.0.weight`, `NAME_exps.1.weight` and so on into `NAME_exps.weight`."""
    for stem in [name.removesuffix(".0.weight") for name in tensors if "_exps.0.weight" in name]:
        parts: list[LazyTensor] = []
        while part := tensors.pop(f"{stem}.{len(parts)}.weight", None):
            parts.append(part)
        if len({(part.type, part.shape) for part in parts}) > 1:
            raise ModelFileError(f"the experts of {stem} differ in shape or type")
        shape = (len(parts), *parts[0].shape)
        tensors[f"{stem}.weight"] = LazyTensor(parts[0].type, shape, partial(_read_stack, parts))
