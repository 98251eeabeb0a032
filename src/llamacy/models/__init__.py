"""The architectures. Each is a module that defines ARCHITECTURE, imported when it is needed."""

import importlib

from llamacy.errors import UnsupportedError
from llamacy.models.architecture import Architecture

__all__ = ["Architecture", "architecture_for_checkpoint", "architecture_named"]

# By GGUF's `general.architecture`: the `model_type`s of config.json that convert to each.
_MODEL_TYPES = {
    "llama": ("llama", "mistral", "ministral", "mixtral"),
    "gemma2": ("gemma2",),
    "gemma3": ("gemma3_text", "gemma3"),
    "gpt2": ("gpt2",),
    "granite": ("granite",),
    "phi3": ("phi3",),
    "qwen2": ("qwen2",),
    "qwen3": ("qwen3",),
    "qwen3moe": ("qwen3_moe",),
    "smollm3": ("smollm3",),
    "bert": ("bert", "roberta", "xlm-roberta"),
    "nomic-bert": ("nomic_bert",),
    "t5": ("t5",),
}


def _find(name: str, known: dict[str, str]) -> Architecture:
    if name not in known:
        raise UnsupportedError(
            f"the architecture {name!r} is not supported; llamacy has {', '.join(known)}"
        )
    module = importlib.import_module(f"{__name__}.{known[name].replace('-', '_')}")
    architecture: Architecture = module.ARCHITECTURE
    return architecture


def architecture_named(name: str) -> Architecture:
    return _find(name, {each: each for each in _MODEL_TYPES})


def architecture_for_checkpoint(model_type: str) -> Architecture:
    return _find(model_type, {each: name for name, types in _MODEL_TYPES.items() for each in types})
