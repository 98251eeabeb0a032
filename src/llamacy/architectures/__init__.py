"""The model families, one file each. A file here is found by its name, and needs no other entry."""

import importlib
import pkgutil
from collections.abc import Iterator

from llamacy._support.settings import Settings
from llamacy.errors import UnsupportedError
from llamacy.modeling.architecture import Architecture


def _module_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def _family_in(module_name: str) -> type[Architecture]:
    module = importlib.import_module(f"{__name__}.{module_name}")
    (family,) = (
        each
        for each in vars(module).values()
        if isinstance(each, type)
        and issubclass(each, Architecture)
        and each.__module__ == module.__name__
    )
    return family


def families() -> Iterator[type[Architecture]]:
    return map(_family_in, _module_names())


def _unsupported(name: str, known: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"the architecture {name!r} is not supported; llamacy has {', '.join(known)}"
    )


def family_named(name: str) -> type[Architecture]:
    """Finds a family by GGUF's `general.architecture`, importing no other."""
    module_name = name.replace("-", "_")
    if module_name in _module_names() and (family := _family_in(module_name)).name == name:
        return family
    raise _unsupported(name, [family.name for family in families()])


def family_of_checkpoint(config: Settings) -> type[Architecture]:
    """Finds the family of a Hugging Face config.json."""
    model_type = config.text("model_type")
    for family in families():
        if model_type in family.conversion.model_types and family.conversion.accepts(config):
            return family
    known = {each: None for family in families() for each in family.conversion.model_types}
    raise _unsupported(model_type, list(known))
