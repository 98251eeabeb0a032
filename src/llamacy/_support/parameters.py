"""The named arrays that training updates, and choosing among names by globs."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np

from llamacy._support.arguments import Floats


class Parameters(dict[str, Floats]):
    """Float32 arrays by name, which start as zeros.

    They are all views of the vector `flat`, so that one native call updates them all.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.flat = np.zeros(sum(map(math.prod, shapes.values())), np.float32)
        start = 0
        for name, shape in shapes.items():
            stop = start + math.prod(shape)
            self[name] = self.flat[start:stop].reshape(shape)
            start = stop

    def zeros(self) -> "Parameters":
        """Returns new arrays of zeros with the same names and shapes."""
        return Parameters({name: array.shape for name, array in self.items()})


def matching(option: str, globs: str | Iterable[str], names: Iterable[str]) -> list[str]:
    """Returns the `names` that match any of the `globs`, in their original order.

    A glob that matches nothing raises ValueError, which names the user's `option`.
    """
    globs, names = [globs] if isinstance(globs, str) else list(globs), list(names)
    if not globs:
        raise ValueError(f"{option} is empty")
    for glob in globs:
        if not isinstance(glob, str):
            raise TypeError(f"{option} takes globs over GGUF names, not {type(glob).__name__}")
        if not any(fnmatchcase(name, glob) for name in names):
            raise ValueError(
                f"{option}: {glob!r} matches nothing; the names are like {', '.join(names[:10])}"
            )
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]
