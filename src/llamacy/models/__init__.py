"""The architectures. Each is a file that defines ARCHITECTURE."""

from llamacy.errors import UnsupportedError
from llamacy.models import llama
from llamacy.models.architecture import Architecture

__all__ = ["Architecture", "architecture_for_checkpoint", "architecture_named"]

_ALL = (llama.ARCHITECTURE,)


def _find(name: str, known: dict[str, Architecture]) -> Architecture:
    if name not in known:
        raise UnsupportedError(
            f"the architecture {name!r} is not supported; llamacy has {', '.join(known)}"
        )
    return known[name]


def architecture_named(name: str) -> Architecture:
    """By GGUF's `general.architecture`."""
    return _find(name, {each.name: each for each in _ALL})


def architecture_for_checkpoint(model_type: str) -> Architecture:
    """By config.json's `model_type`."""
    return _find(model_type, {name: each for each in _ALL for name in each.model_types})
