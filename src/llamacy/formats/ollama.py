"""The GGUF files that Ollama publishes, some of which differ from llama.cpp's."""

import re
from collections.abc import Mapping
from typing import Any

from llamacy.errors import UnsupportedError
from llamacy.gguf.shards import Shards

# Ollama keeps the parts for images and sound in the model's file.
_OTHER_TENSORS = re.compile(r"(v|a|mm|mtp)\..*")
_OTHER_KEYS = re.compile(r"(vision|audio|mm)\..*|\w+_token_id|(rope\.)?mrope_\w+")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
}
# By architecture, patterns for the ends of tensors' names, and what llama.cpp has there.
_TENSORS = {
    "gptoss": {
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
    "qwen35": {r"\.ssm_dt$": ".ssm_dt.bias"},
    "qwen35moe": {r"\.ssm_dt$": ".ssm_dt.bias"},
    "lfm2": {r"^output_norm\.": "token_embd_norm."},
}
_YARN = {"rope.scaling.type": "yarn"}


def _gemma3_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Ollama's own code has these. Only the models with a long context scale their RoPE."""
    defaults = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    is_long = str(given.get("context_length")) == "131072"
    return defaults | ({"rope.scaling.factor": 8.0} if is_long else {})


def respell(shards: Shards) -> None:
    """Gives one of Ollama's files the keys and tensors of llama.cpp's. Others do not change."""
    name = str(shards.metadata.get("general.architecture"))
    own = {
        key.removeprefix(f"{name}."): value
        for key, value in shards.typed_metadata().items()
        if key.startswith(f"{name}.")
    }
    tensors = {each: each for each in shards.tensors if not _OTHER_TENSORS.fullmatch(each)}
    for pattern, replacement in _TENSORS.get(name, {}).items():
        tensors = {old: re.sub(pattern, replacement, new) for old, new in tensors.items()}
    has_others = any(key.startswith(("vision.", "mm.")) for key in own)
    lacks_epsilon = name == "gemma3" and "attention.layer_norm_rms_epsilon" not in own
    is_same = list(tensors.values()) == list(shards.tensors) and not own.keys() & _KEYS.keys()
    if is_same and not has_others and not lacks_epsilon:
        return
    if not own.pop("ssm.v_head_reordered", True):
        raise UnsupportedError("this file's recurrent heads are not in llama.cpp's order")
    own = {_KEYS.get(key, key): each for key, each in own.items() if not _OTHER_KEYS.fullmatch(key)}
    if name == "gemma3":
        own = _gemma3_defaults(own) | own
    elif name == "gptoss":
        own = _YARN | own
    elif name == "lfm2" and (gate := shards.tensors.get("blk.0.ffn_gate.weight")):
        own["feed_forward_length"] = gate.shape[0]  # Its files have the size before rounding.
    new_name = "gpt-oss" if name == "gptoss" else name
    metadata = {k: v for k, v in shards.typed_metadata().items() if not k.startswith(f"{name}.")}
    metadata |= {f"{new_name}.{key}": value for key, value in own.items()}
    shards.replace(metadata | {"general.architecture": new_name}, tensors)
