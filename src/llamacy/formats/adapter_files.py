"""LoRA adapters and control vectors, as llama.cpp and PEFT store them."""

import errno
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamacy._support.arguments import Floats
from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats import hf_folder
from llamacy.gguf.writer import PendingTensor, write_gguf
from llamacy.modeling.architecture import Architecture
from llamacy.tensor import GGUFFile, dequantize, quantize

# With any of these set, an adapter is more than a sum of B @ A.
_PEFT_EXTRAS = (
    "use_dora", "use_qalora", "lora_bias", "modules_to_save", "layer_replication",
    "trainable_token_indices", "alora_invocation_tokens", "target_parameters", "arrow_config",
)  # fmt: skip
# These are measured against a base model whose weights were changed first.
_RESIDUAL_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
MAX_PATTERN_PARTS = 4
_PEFT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_(embedding_)?([AB])(\.weight)?")


class Factors(NamedTuple):
    """In llama.cpp's shapes. They add `scale * b @ a` to a weight."""

    a: Floats
    b: Floats
    scale: float

    def folded(self) -> tuple[Floats, Floats]:
        with np.errstate(over="ignore"):
            return self.a, self.b * np.float32(self.scale)


def lora_scale(alpha: float, rank: int) -> float:
    """As a file gives it, which holds alpha as a float32."""
    return float(np.float32(float(np.float32(alpha)) / rank or 1))


def _halves(name: str, found: dict[str, Floats]) -> tuple[Floats, Floats]:
    if len(found) != 2 or found["a"].ndim != 2 or found["b"].ndim != 2 or not found["b"].size:
        raise ModelFileError(f"the adapter needs two matrices, A and B, for {name}")
    return found["a"], found["b"]


def _gguf_lora(path: Path, architecture: Architecture) -> dict[str, Factors]:
    with GGUFFile(path) as file:
        settings = Settings(file.metadata)
        if (settings.text("general.type", ""), settings.text("adapter.type", "")) != (
            "adapter",
            "lora",
        ):
            raise ModelFileError("this is not a LoRA adapter")
        if (made_for := settings.text("general.architecture")) != architecture.name:
            raise ModelFileError(f"the adapter is for {made_for}, not {architecture.name}")
        if "adapter.alora.invocation_tokens" in settings:
            raise UnsupportedError("activated LoRA is not supported; llamacy has plain LoRA")
        found: dict[str, dict[str, Floats]] = defaultdict(dict)
        for name in file.tensors:
            if not name.endswith((".lora_a", ".lora_b")):
                raise UnsupportedError(f"the tensor {name} is not one of LoRA's A and B")
            found[name[:-7]][name[-1]] = dequantize(file.read(name))
    alpha = settings.number("adapter.lora.alpha", 0, zero=True)
    pairs = {name: _halves(name, halves) for name, halves in found.items()}
    return {name: Factors(a, b, lora_scale(alpha, b.shape[1])) for name, (a, b) in pairs.items()}


def write_lora(path: Path, architecture: str, factors: Mapping[str, Factors]) -> None:
    """The file has one alpha. If none gives every pair its scale, they are folded into B."""
    first = next(iter(factors.values()))
    alpha = first.scale * first.b.shape[1]
    if any(lora_scale(alpha, b.shape[1]) != scale for _, b, scale in factors.values()):
        alpha = 0
    metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": np.float32(alpha),
    }
    tensors = [
        PendingTensor(f"{name}.lora_{half}", "f32", matrix.shape, partial(quantize, matrix, "f32"))
        for name, pair in factors.items()
        for half, matrix in zip("ab", pair[:2] if alpha else pair.folded(), strict=True)
    ]
    write_gguf(path, metadata, tensors, lambda done, total: None)


def _check_peft_options(config: Settings) -> None:
    if (method := config.text("peft_type")) != "LORA":
        raise UnsupportedError(f"the PEFT method {method} is not supported; llamacy has LORA")
    extras = [key for key in _PEFT_EXTRAS if config.values.get(key)]
    extras += ["bias"] * (config.text("bias", "none") != "none")
    extras += ["init_lora_weights"] * str(config.values.get("init_lora_weights")).startswith(
        _RESIDUAL_INITS
    )
    if extras:
        raise UnsupportedError(
            f"the adapter's {extras[0]} is not supported; llamacy has plain LoRA"
        )


def _peft_scale(config: Settings, module: str, rank: int) -> float:
    special = config.section("alpha_pattern")
    for key in special.values:
        # More than this could take a match for ever.
        if len(re.findall(r"[*+?{(]", key)) > MAX_PATTERN_PARTS or re.search(r"\)[*+{]", key):
            raise UnsupportedError(
                f"the alpha_pattern {key!r:.60} repeats a group, or is over the limit of "
                f"{MAX_PATTERN_PARTS} groups and repeats"
            )
    try:
        keys = [key for key in special.values if re.fullmatch(rf"(.*\.)?({key})", module)]
    except re.error as error:
        raise ModelFileError(f"alpha_pattern is malformed: {error}") from None
    alpha = special.number(keys[0], zero=True) if keys else config.number("lora_alpha", zero=True)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def _peft_lora(folder: Path, architecture: Architecture, settings: Settings) -> dict[str, Factors]:
    config = Settings(hf_folder.read_json(folder / "adapter_config.json", required=True))
    _check_peft_options(config)
    if not (weights := folder / "adapter_model.safetensors").is_file():
        raise ModelFileError(f"there is no {weights.name}")
    found: dict[str, dict[str, Floats]] = defaultdict(dict)
    for name, stored in hf_folder.stored_tensors([weights]).items():
        if match := _PEFT_NAME.fullmatch(name):
            values = stored.read().astype(np.float32)
            found[match[1]][match[3].lower()] = values.T if match[2] and match[3] == "A" else values
        # PEFT saves a copy of the embeddings or the head beside an adapter on them.
        elif not name.endswith(".base_layer.weight"):
            raise UnsupportedError(f"the tensor {name} is not one of LoRA's A and B")
    factors = {}
    for module, halves in found.items():
        name = architecture.conversion.gguf_name(f"{module}.weight")
        a, b = _halves(module, halves)
        scale = float(np.float32(_peft_scale(config, module, b.shape[1])))
        factors[name] = Factors(a, architecture.conversion.order_rows(name, b, settings), scale)
    return factors


def read_lora(path: Path, architecture: Architecture, settings: Settings) -> dict[str, Factors]:
    """By the GGUF name of the weight that each pair adapts."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return (
        _peft_lora(path, architecture, settings)
        if path.is_dir()
        else _gguf_lora(path, architecture)
    )


def read_control_vector(path: Path, n_layer: int, n_embd: int) -> Floats:
    """A row for each layer; zeros where the file has none."""
    rows = np.zeros((n_layer, n_embd), np.float32)
    with GGUFFile(path) as file:
        if (
            Settings(file.metadata).text("general.architecture") != "controlvector"
            or not file.tensors
        ):
            raise ModelFileError("this is not a control vector")
        for name, entry in file.tensors.items():
            layer = re.fullmatch(r"direction\.(\d{1,9})", name)
            if not layer or int(layer[1]) >= n_layer or entry.shape != (n_embd,):
                raise ModelFileError(
                    f"{name} {entry.shape} does not fit a model of {n_layer} layers of {n_embd}"
                )
            rows[int(layer[1])] = dequantize(file.read(name))
    if not np.isfinite(rows).all():
        raise ModelFileError("the control vector holds NaN or infinity")
    return rows
