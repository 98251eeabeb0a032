"""What an outside C or Cython extension needs to drive a context."""

from pathlib import Path

from llamacy import _native
from llamacy._support.resource import handle_of
from llamacy.context import Context
from llamacy.errors import UnsupportedError


def get_include() -> str:
    """Returns the folder of llamacy_driver.h and llamacy_driver.pxd."""
    return str(Path(__file__).with_name("include"))


def _open(context: Context, version: int) -> object:
    """Compiled extensions call this by name, so it must stay."""
    if not isinstance(context, Context):
        raise TypeError(f"expected a Context, not {type(context).__name__}")
    if version > _native.DRIVER_VERSION:
        raise UnsupportedError(
            f"the extension needs driver version {version}; llamacy has {_native.DRIVER_VERSION}"
        )
    executor = handle_of(context)
    executor.check_idle()
    executor.definition.decoder()
    single, several = executor.plain_forward(n_tokens=1), executor.plain_forward(n_tokens=2)
    return _native.new_driver(executor.native, context.model.n_vocab, single, several)
