"""Regular expressions made from lists of strings."""

import re
from collections.abc import Iterable


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of `spellings`, as its only group."""
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
