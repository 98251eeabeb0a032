"""What an outside C or Cython extension needs to drive a context."""

from pathlib import Path

from llamacy import _native
from llamacy.context import Context
from llamacy.errors import UnsupportedError

_VERSION = 1


def get_include() -> str:
    """The folder of llamacy_driver.h and llamacy_driver.pxd."""
    return str(Path(__file__).with_name("include"))


def _open(context: Context, version: int) -> object:
    """Compiled extensions call this by name, so it must stay."""
    if not isinstance(context, Context):
        raise TypeError(f"expected a Context, not {type(context).__name__}")
    if version > _VERSION:
        raise UnsupportedError(
            f"the extension needs driver version {version}; llamacy has {_VERSION}"
        )
    context._check_idle()
    context.model._check_decodes()
    adapters = context._adapters
    graph = context._graph(context._variant(adapters, False, "none")._replace(embeddings=False))
    return _native.new_driver(
        context._handle,
        graph._lower(context._scheduler._device),
        context.model.n_vocab,
        context.causal_attn,
        adapters.origin,
        [adapters.inputs[name] for name in graph.inputs[3:]],
        _native.Call(*context._threads(1)),
        _native.Call(*context._threads(2)),
    )
