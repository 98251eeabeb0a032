"""Importing the optional dependencies."""

import importlib
from typing import Any


def optional_module(name: str, extra: str) -> Any:
    """Imports the module `name`, or raises an error that says to install llamacy's `extra`."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not name.startswith(error.name):
            raise
        raise ModuleNotFoundError(
            f'{error.name} is needed for this: install llamacy\'s "{extra}" extra, '
            f'as with pip install ".[{extra}]"',
            name=error.name,
        ) from None
