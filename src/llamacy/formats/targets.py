"""Choosing the weights of a new adapter, by GGUF's names or by transformers'."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from llamacy.modeling.definition import Definition
from llamacy.modeling.weights import HEAD

# PEFT refuses an adapter on the last matrix of a Mamba layer, so no default has that.
_DEFAULT = re.compile(r".*blk\.\d+\.((cross_)?(attn|ffn)_(?!gate_inp|.*_exps)|ssm_in|shortconv).*")
_ALL_LINEAR = re.compile(r".*blk\.\d+\.(?!ffn_gate_inp\.|.*_exps).*")


def _module_names(model: Definition, name: str) -> list[str]:
    """Returns transformers' names for a weight's module, which may hold both a gate and its up."""
    conversion, weights = model.architecture.conversion, model.weights.entries
    spellings = {name, re.sub(r"ffn_(gate|up)(?!_inp|_up)", "ffn_gate_up", name)}
    return [m for each in spellings for m in conversion.module_names(each, model.settings, weights)]


def _matches(model: Definition, target: object, names: list[str]) -> list[str]:
    if not isinstance(target, str):
        raise TypeError(f"targets takes names and globs, not {type(target).__name__}")
    if target == "all-linear":
        in_mamba = {name.replace("ssm_in", "ssm_out") for name in names if ".ssm_in." in name}
        return [name for name in names if _ALL_LINEAR.fullmatch(name) and name not in in_mamba]
    if found := [name for name in names if fnmatchcase(name, target)]:
        return found
    # A head that is tied to the embeddings has no tensor, and is adapted only if it is asked for.
    names = [*names, HEAD] if HEAD in model.declared.adaptable else names
    # A stack of experts is no module, so only a name that speaks of experts takes it.
    return [
        name
        for name in names
        if "_exps." not in name or "experts" in target
        if name == target
        or any(fnmatchcase(f".{module}", f"*.{target}") for module in _module_names(model, name))
    ]


def chosen_targets(model: Definition, targets: str | Iterable[str] | None) -> list[str]:
    """Returns the GGUF names of the weights that `LoRA.new` adapts for these `targets`."""
    names = [name for name in model.weights.entries if name in model.declared.adaptable]
    if targets is None:
        return list(filter(_DEFAULT.fullmatch, names))
    chosen: dict[str, None] = {}
    for target in [targets] if isinstance(targets, str) else targets:
        if not (found := _matches(model, target, names)):
            modules = {
                m.rpartition(".")[2] for n in names[:30] for m in _module_names(model, n)[-1:]
            }
            raise ValueError(
                f"targets: {target!r} matches nothing; the names are like {', '.join(names[:10])}, "
                f"or {', '.join(sorted(modules))}"
            )
        chosen |= dict.fromkeys(found)
    if not chosen:
        raise ValueError("targets is empty")
    return list(chosen)
