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
_UNSUPPORTED_PEFT_OPTIONS = (
    "use_dora", "use_qalora", "lora_bias", "modules_to_save", "layer_replication",
    "trainable_token_indices", "alora_invocation_tokens", "target_parameters", "arrow_config",
)  # fmt: skip
# These initialisations change the base model's weights, so the adapter does not fit the original.
_RESIDUAL_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
MAX_PATTERN_PARTS = 4
_PEFT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_(embedding_)?([AB])(\.weight)?")


class Factors(NamedTuple):
    """The two LoRA matrices of one weight `[rows, cols]`, to which they add `scale * b @ a`.

    As in llama.cpp, `a` is `[rank, cols]` and `b` is `[rows, rank]`. For the token embeddings, `a`
    is `[rows, rank]` and `b` is `[cols, rank]`, and they add `scale * a @ b.T`.
    """

    a: Floats
    b: Floats
    scale: float

    def folded(self) -> tuple[Floats, Floats]:
        """Returns `a`, and `b` with the scale multiplied into it."""
        with np.errstate(over="ignore"):
            return self.a, self.b * np.float32(self.scale)


def lora_scale(alpha: float, rank: int) -> float:
    """Returns `alpha / rank`, rounded as it is when a file stores alpha; 1 if alpha is 0."""
    return float(np.float32(float(np.float32(alpha)) / rank or 1))


def _checked_pair(name: str, found: dict[str, Floats]) -> tuple[Floats, Floats]:
    if len(found) != 2 or found["a"].ndim != 2 or found["b"].ndim != 2 or not found["b"].size:
        raise ModelFileError(f"the adapter needs two matrices, A and B, for {name}")
    return found["a"], found["b"]


def _read_gguf_lora(path: Path, architecture: Architecture) -> dict[str, Factors]:
    with GGUFFile(path) as file:
        settings = Settings(file.metadata)
        kind = settings.text("general.type", ""), settings.text("adapter.type", "")
        if kind != ("adapter", "lora"):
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
    pairs = {name: _checked_pair(name, matrices) for name, matrices in found.items()}
    return {name: Factors(a, b, lora_scale(alpha, b.shape[1])) for name, (a, b) in pairs.items()}


def write_lora(path: Path, architecture: str, factors: Mapping[str, Factors]) -> None:
    """Writes a llama.cpp adapter file, given the factors by the name of their weight.

    The file has only one alpha. If no alpha gives every pair its scale, the scales are multiplied
    into the B matrices instead.
    """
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
        PendingTensor(
            f"{name}.lora_{letter}", "f32", matrix.shape, partial(quantize, matrix, "f32")
        )
        for name, pair in factors.items()
        for letter, matrix in zip("ab", pair[:2] if alpha else pair.folded(), strict=True)
    ]
    write_gguf(path, metadata, tensors, lambda done, total: None)


def _check_peft_options(config: Settings) -> None:
    if (method := config.text("peft_type")) != "LORA":
        raise UnsupportedError(f"the PEFT method {method} is not supported; llamacy has LORA")
    unsupported = [key for key in _UNSUPPORTED_PEFT_OPTIONS if config.values.get(key)]
    if config.text("bias", "none") != "none":
        unsupported.append("bias")
    if str(config.values.get("init_lora_weights")).startswith(_RESIDUAL_INITS):
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UnsupportedError(
            f"the adapter's {unsupported[0]} is not supported; llamacy has plain LoRA"
        )


def _peft_scale(config: Settings, module: str, rank: int) -> float:
    alphas = config.section("alpha_pattern")
    for key in alphas.values:
        # A key is a regular expression, and one with more repeats could backtrack without end.
        if len(re.findall(r"[*+?{(]", key)) > MAX_PATTERN_PARTS or re.search(r"\)[*+{]", key):
            raise UnsupportedError(
                f"the alpha_pattern {key!r:.60} repeats a group, or is over the limit of "
                f"{MAX_PATTERN_PARTS} groups and repeats"
            )
    try:
        keys = [key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)]
    except re.error as error:
        raise ModelFileError(f"alpha_pattern is malformed: {error}") from None
    alpha = alphas.number(keys[0], zero=True) if keys else config.number("lora_alpha", zero=True)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank)


def _read_peft_lora(
    folder: Path, architecture: Architecture, settings: Settings
) -> dict[str, Factors]:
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
    for module, matrices in found.items():
        name = architecture.conversion.gguf_name(f"{module}.weight")
        a, b = _checked_pair(module, matrices)
        scale = float(np.float32(_peft_scale(config, module, b.shape[1])))
        factors[name] = Factors(a, architecture.conversion.order_rows(name, b, settings), scale)
    return factors


def read_lora(path: Path, architecture: Architecture, settings: Settings) -> dict[str, Factors]:
    """Reads a llama.cpp adapter file or a PEFT folder, and returns the factors by GGUF name."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_dir():
        return _read_peft_lora(path, architecture, settings)
    return _read_gguf_lora(path, architecture)


def read_control_vector(path: Path, n_layer: int, n_embd: int) -> Floats:
    """Reads llama.cpp's control vector as `[n_layer, n_embd]`, with zeros for layers it lacks."""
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
