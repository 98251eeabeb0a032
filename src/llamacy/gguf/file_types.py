"""The tensor type that each tensor gets in a file type such as q4_k_m."""

import re
from collections.abc import Mapping

from llamacy.gguf import types

# The file types that llamacy writes, each with its number for `general.file_type`.
FILE_TYPES = {
    "f32": 0,
    "f16": 1,
    "bf16": 32,
    "q8_0": 7,
    "q6_k": 18,
    "q5_k_m": 17,
    "q5_0": 8,
    "q4_k_m": 15,
    "q4_0": 2,
}

# These matrices are small, and quantising them would do the most harm.
_KEPT_IN_FLOAT32 = re.compile(
    r"(position_embd|token_types|cls|dense(_\d)?|.*ffn_gate_inp(_shexp)?|.*attn_rel_b)\."
    r"|.*\.(ssm_(conv1d\.|norm\.|a$|d$)|shortconv\.conv\.|bias$)"
)
# The type to try next when a row is not a whole number of blocks. The last resort is f16.
_FALLBACKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_SENSITIVE_WEIGHTS = re.compile(
    r"blk\.(\d{1,9})\.(attn_v|attn_qkv|ffn_down(_exps|_shexp)?)\.weight"
)


def _gets_more_bits(name: str, n_layer: int) -> bool:
    """Says whether a K mixture keeps this weight in q6_k.

    Those are the sensitive weights of the first and last eighth of the layers, and of every third
    layer between.
    """
    if not (match := _SENSITIVE_WEIGHTS.search(name)):
        return False
    layer, eighth = int(match[1]), n_layer // 8
    return layer < eighth or layer >= 7 * n_layer // 8 or (layer - eighth) % 3 == 2


def tensor_types(
    shapes: Mapping[str, tuple[int, ...]], n_layer: int, file_type: str | None
) -> dict[str, str | None]:
    """Returns each tensor's type in `file_type`, by name; None for one that keeps its own.

    Vectors and a few small matrices are always f32, even if `file_type` is None.
    """
    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"

    def choose(name: str, shape: tuple[int, ...]) -> str | None:
        if len(shape) < 2 or _KEPT_IN_FLOAT32.match(name):
            return "f32"
        if file_type is None:
            return None
        kind = file_type.removesuffix("_m")
        if file_type.endswith("_m") and (name == head or _gets_more_bits(name, n_layer)):
            kind = "q6_k"
        if name == "per_layer_token_embd.weight" and file_type.endswith("_m"):
            kind = "q6_k"
        if file_type in ("q4_0", "q5_0") and name == head:
            kind = "q8_0"
        while shape[-1] % types.supported(kind).block_length:
            kind = _FALLBACKS.get(kind, "f16")
        return kind

    return {name: choose(name, shape) for name, shape in shapes.items()}
