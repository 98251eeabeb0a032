"""The Python side of the driver, through which a C or Cython extension runs a context."""

from pathlib import Path

from llamacy import _native
from llamacy._support.resource import handle_of
from llamacy.context import Context
from llamacy.errors import UnsupportedError


def get_include() -> str:
    """Returns the folder of llamacy_driver.h and llamacy_driver.pxd."""
    return str(Path(__file__).with_name("include"))


def _open(context: Context, version: int) -> object:
    """Returns a capsule with a driver for `context`, if llamacy supports the driver `version`.

    Compiled extensions call this function by name, so its name and signature must not change.
    """
    if not isinstance(context, Context):
        raise TypeError(f"expected a Context, not {type(context).__name__}")
    if version > _native.DRIVER_VERSION:
        raise UnsupportedError(
            f"the extension needs driver version {version}; llamacy has {_native.DRIVER_VERSION}"
        )
    executor = handle_of(context)
    executor.check_idle()
    executor.drop_set_aside()
    executor.definition.decoder()  # raises if the model gives no logits
    single, several = executor.plain_forward(n_tokens=1), executor.plain_forward(n_tokens=2)
    return _native.new_driver(executor.native, context.model.n_vocab, single, several)
