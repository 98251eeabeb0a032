"""Warnings for the user."""

import inspect
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issues a warning that points at the first caller outside llamacy."""
    frame, level = inspect.currentframe(), 1
    inner = ("llamacy.", "functools", "contextlib")
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(inner):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def listing(names: list[str]) -> str:
    """Joins names from a user's file for a message, quoting any that would not show."""
    shown = [x[:200] if x.strip() and x.isprintable() else ascii(x[:200]) for x in names[:20]]
    return ", ".join(shown) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
