"""LoRA adapters and control vectors, as llama.cpp and PEFT store them."""

import errno
import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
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
from llamacy.modeling.conversion import gate_and_up, take_half
from llamacy.tensor import GGUFFile, dequantize, quantize

# With any of these set, an adapter is more than a sum of B @ A.
_UNSUPPORTED_PEFT_OPTIONS = (
    "use_dora", "use_qalora", "lora_bias", "modules_to_save", "layer_replication",
    "trainable_token_indices", "alora_invocation_tokens", "arrow_config",
)  # fmt: skip
# These initialisations change the base model's weights, so the adapter does not fit the original.
_RESIDUAL_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")
MAX_PATTERN_PARTS = 4
_PEFT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_(embedding_)?([AB])(\.weight)?")


class Factors(NamedTuple):
    """The two LoRA matrices of one weight `[rows, cols]`, to which they add `scale * b @ a`.

    As in llama.cpp, `a` is `[rank, cols]` and `b` is `[rows, rank]`. For the token embeddings, `a`
    is `[rows, rank]` and `b` is `[cols, rank]`, and they add `scale * a @ b.T`. For a stack of
    experts, both have the expert as a first axis.
    """

    a: Floats
    b: Floats
    scale: float

    @property
    def rank(self) -> int:
        return self.b.shape[-1]

    def folded(self) -> tuple[Floats, Floats]:
        """Returns `a`, and `b` with the scale multiplied into it."""
        with np.errstate(over="ignore"):
            return self.a, self.b * np.float32(self.scale)


def lora_scale(alpha: float, rank: int) -> float:
    """Returns `alpha / rank`, rounded as it is when a file stores alpha; 1 if alpha is 0."""
    return float(np.float32(float(np.float32(alpha)) / rank or 1))


def _checked_pair(name: str, found: dict[str, Floats]) -> tuple[Floats, Floats]:
    if (
        len(found) != 2
        or {each.ndim for each in found.values()} not in ({2}, {3})
        or not found["b"].size
    ):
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
    return {name: Factors(a, b, lora_scale(alpha, b.shape[-1])) for name, (a, b) in pairs.items()}


def write_lora(path: Path, architecture: str, factors: Mapping[str, Factors]) -> None:
    """Writes a llama.cpp adapter file, given the factors by the name of their weight.

    The file has only one alpha. If no alpha gives every pair its scale, the scales are multiplied
    into the B matrices instead.
    """
    first = next(iter(factors.values()))
    alpha = first.scale * first.rank
    if any(lora_scale(alpha, pair.rank) != pair.scale for pair in factors.values()):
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


def _read_peft_matrices(folder: Path, ignored: str) -> dict[str, dict[str, Floats]]:
    """Returns A and B by their module, leaving out the modules that match `ignored`."""
    if not (weights := folder / "adapter_model.safetensors").is_file():
        raise ModelFileError(f"there is no {weights.name}")
    found: dict[str, dict[str, Floats]] = defaultdict(dict)
    for name, stored in hf_folder.stored_tensors(
        [weights], rf"base_model\.model\.({ignored})"
    ).items():
        if match := _PEFT_NAME.fullmatch(name):
            values = stored.read().astype(np.float32)
            found[match[1]][match[3].lower()] = values.T if match[2] and match[3] == "A" else values
        # PEFT saves a copy of the embeddings or the head beside an adapter on them.
        elif not name.endswith(".base_layer.weight"):
            raise UnsupportedError(f"the tensor {name} is not one of LoRA's A and B")
    return found


def _targeted_parameter(config: Settings, module: str, modules: Collection[str]) -> str | None:
    """Names the parameter that PEFT has adapted with `target_parameters`, if `module` is such.

    PEFT names its matrices for the parameter's module. If that has two, it wraps the first, up's,
    and then wraps the wrapper, which becomes its "base_layer".
    """
    owner = module.removesuffix(".base_layer")
    targets = config.texts("target_parameters") if config.values.get("target_parameters") else ()
    names = {str(target).rpartition(".")[2] for target in targets}
    if owner.rpartition(".")[2] in ("router", "gate") and names & {"weight"}:
        return f"{owner}.weight"
    if not owner.endswith(".experts"):
        return None
    if f"{owner}.base_layer" in modules:
        names = names - {"down_proj"} if module != owner else {"down_proj"}
    names &= {"gate_up_proj", "up_proj", "down_proj"}
    if len(names) != 1:
        raise UnsupportedError(f"target_parameters does not say which part of {owner} is adapted")
    return f"{owner}.{names.pop()}"


def _by_expert(module: str, a: Floats, b: Floats, n_experts: int) -> tuple[Floats, Floats]:
    """Gives PEFT's matrices for a stack of experts a first axis. B's columns take them in turn."""
    if a.ndim != 2 or len(a) != b.shape[1] or len(a) % n_experts:
        raise ModelFileError(f"the adapter for {module} does not fit {n_experts} experts")
    return a.reshape(n_experts, -1, a.shape[1]), b.reshape(len(b), -1, n_experts).transpose(2, 0, 1)


def _stack_experts(factors: dict[str, Factors], n_experts: int) -> dict[str, Factors]:
    """Joins the factors of single experts. One that has none, or a lower rank, gets zeros."""
    joined: dict[str, Factors] = {}
    stacks: dict[str, dict[int, Factors]] = defaultdict(dict)
    for name, pair in factors.items():
        if match := re.fullmatch(r"(.*_exps)\.(\d+)\.weight", name):
            stacks[f"{match[1]}.weight"][int(match[2])] = pair
        else:
            joined[name] = pair
    for name, pairs in stacks.items():
        sizes = {(p.a.shape[-1], len(p.b), p.a.ndim, len(p.a) - p.rank) for p in pairs.values()}
        (n_inputs, n_outputs, *rest), rank = sizes.pop(), max(p.rank for p in pairs.values())
        if sizes or rest != [2, 0] or max(pairs) >= n_experts:
            raise ModelFileError(f"the adapter's experts do not fit {name}")
        a = np.zeros((n_experts, rank, n_inputs), np.float32)
        b = np.zeros((n_experts, n_outputs, rank), np.float32)
        for expert, pair in pairs.items():
            a[expert, : pair.rank], b[expert, :, : pair.rank] = pair.folded()
        joined[name] = Factors(a, b, 1)
    return joined


def _read_peft_lora(
    folder: Path, architecture: Architecture, settings: Settings
) -> dict[str, Factors]:
    config = Settings(hf_folder.read_json(folder / "adapter_config.json", required=True))
    _check_peft_options(config)
    conversion, n_experts = architecture.conversion, settings.integer("expert_count", 0, least=0)
    found, factors = _read_peft_matrices(folder, conversion.ignored), {}
    for module, matrices in found.items():
        a, b = _checked_pair(module, matrices)
        parameter = _targeted_parameter(config, module, found)
        name = conversion.gguf_name(parameter or f"{module}.weight", settings)
        if parameter and "_exps." in name:
            name = name.rpartition(".")[0] + ".weight"
            a, b = _by_expert(module, a, b, n_experts or 1)
        scale = float(np.float32(_peft_scale(config, parameter or module, b.shape[-1])))
        a, b = conversion.order_columns(name, a, settings), conversion.order_rows(name, b, settings)
        if halves := gate_and_up(name):
            factors |= {each: Factors(a, take_half(b, i), scale) for i, each in enumerate(halves)}
        else:
            factors[name] = Factors(a, b, scale)
    return _stack_experts(factors, n_experts)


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
