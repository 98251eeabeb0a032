"""Writing an adapter as a folder that PEFT loads."""

import json
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamacy._support.arguments import Floats
from llamacy._support.files import replacing
from llamacy._support.settings import Settings
from llamacy.errors import UnsupportedError
from llamacy.formats.adapter_files import Factors
from llamacy.formats.peft import CONFIG, STEM, WEIGHTS
from llamacy.modeling.architecture import Architecture, Encoder
from llamacy.modeling.weights import EMBEDDINGS


def _unordered(values: Floats, axis: int, order: Callable[[Floats], Floats]) -> Floats:
    """Undoes a reordering of the rows, which are axis -2, or of the columns, which are axis -1."""
    indices = np.arange(values.shape[axis], dtype=np.float32)
    moved = order(indices[:, None] if axis == -2 else indices[None])
    return np.take(values, np.argsort(moved.ravel()), axis)


def _with_joined_gates(
    factors: dict[str, Factors], module_of: Callable[[str], str | None]
) -> dict[str, Factors]:
    """Gives a gate and its up one pair of factors, where transformers has them as one matrix."""
    joined: dict[str, Factors] = {}
    for name, pair in factors.items():
        both = re.sub(r"ffn_(gate|up)(?!_inp|_up)", "ffn_gate_up", name)
        if both != name and module_of(both):
            a, b = pair.folded()
            halves = [b, np.zeros_like(b)] if "ffn_gate" in name else [np.zeros_like(b), b]
            name, pair = both, Factors(a, np.concatenate(halves, -2), 1)
        if name in joined:
            (a, b), (other_a, other_b) = joined[name].folded(), pair.folded()
            pair = Factors(np.concatenate([a, other_a], -2), np.concatenate([b, other_b], -1), 1)
        joined[name] = pair
    return joined


def _holder(parameter: str, targets: Collection[str]) -> str:
    """Names the module that has a parameter's adapter. With two, down's wraps the other's."""
    module, _, own = parameter.rpartition(".")
    is_wrapped = own != "down_proj" and f"{module}.down_proj" in targets
    return f"{module}.base_layer" if is_wrapped else module


class BaseModel(NamedTuple):
    """What writing an adapter needs to know of its model."""

    architecture: Architecture
    settings: Settings
    weights: Collection[str]  # the GGUF names of its tensors
    source: str | None  # its folder or its name on the hub, if transformers can open that
    has_classifier: bool


def write_peft(folder: Path, factors: dict[str, Factors], base: BaseModel) -> None:
    """Writes a PEFT folder, given the factors by the GGUF names of their weights."""
    from safetensors.numpy import save

    conversion, settings = base.architecture.conversion, base.settings

    def module_of(name: str) -> str | None:
        return next(reversed(conversion.module_names(name, settings, base.weights)), None)

    # PEFT adapts most matrices as modules, but routers and stacks of experts as parameters.
    modules: dict[str, Factors] = {}
    parameters: dict[str, Factors] = {}
    for name, (a, b, scale) in _with_joined_gates(factors, module_of).items():
        if (module := module_of(name)) is None:
            raise UnsupportedError(f"llamacy cannot write an adapter on {name} for PEFT")
        if name != EMBEDDINGS:
            a = _unordered(
                a, -1, partial(lambda n, x: conversion.order_columns(n, x, settings), name)
            )
            b = _unordered(b, -2, partial(lambda n, x: conversion.order_rows(n, x, settings), name))
        if "ffn_gate_inp." in name:
            parameters[f"{module}.weight"] = Factors(a, b, scale)
        else:
            (parameters if b.ndim == 3 else modules)[module] = Factors(a, b, scale)

    tensors: dict[str, Floats] = {}
    embeddings = module_of(EMBEDDINGS)
    for target, (a, b, _) in (modules | parameters).items():
        holder = target if target in modules else _holder(target, parameters)
        if target == embeddings:
            tensors |= {f"{holder}.lora_embedding_A": a.T, f"{holder}.lora_embedding_B": b}
            continue
        if b.ndim == 3:  # A has the experts' rows one after another, and B their columns in turn.
            a, b = a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        tensors |= {f"{holder}.lora_A.weight": a, f"{holder}.lora_B.weight": b}

    ranks = {target: pair.rank for target, pair in (modules | parameters).items()}
    alphas = {target: pair.scale * pair.rank for target, pair in (modules | parameters).items()}
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    task = "SEQ_2_SEQ_LM" if isinstance(base.architecture, Encoder) else "CAUSAL_LM"
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base.source,
        # For a classifier's task, PEFT would expect the adapter to bring a head of its own.
        "task_type": None if base.has_classifier else task,
        "target_modules": list(modules),
        **({"target_parameters": list(parameters)} if parameters else {}),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {f"^{target}": own for target, own in ranks.items() if own != rank},
        "alpha_pattern": {f"^{target}": own for target, own in alphas.items() if own != alpha},
    }
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG) as config_path, replacing(folder / WEIGHTS) as weights_path:
        config_path.write_text(json.dumps(config, indent=2))
        stored = {STEM + name: np.ascontiguousarray(values) for name, values in tensors.items()}
        weights_path.write_bytes(save(stored, {"format": "pt"}))
