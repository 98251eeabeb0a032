"""Typed reading of a file's settings, whether GGUF metadata or JSON."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._support.arguments import INT32_MAX
from llamacy.errors import ModelFileError, UnsupportedError


@dataclass(frozen=True)
class Settings:
    """Each getter raises ModelFileError for a wrong value, or a missing one with no default."""

    values: Mapping[str, Any]
    prefix: str = ""
    # The keys that have been asked about, so that those which nothing applies can be found.
    seen: set[str] = field(default_factory=set, compare=False)

    def __contains__(self, key: str) -> bool:
        self.seen.add(self.prefix + key)
        return self.values.get(self.prefix + key) is not None

    def raw(self, key: str) -> Any:
        """None if it is missing."""
        return self.values[self.prefix + key] if key in self else None

    def under(self, prefix: str) -> "Settings":
        return Settings(self.values, f"{self.prefix}{prefix}.", self.seen)

    def _get(self, key: str, default: Any) -> Any:
        if key in self:
            return self.values[self.prefix + key]
        if default is None:
            raise ModelFileError(f"the setting {self.prefix}{key} is missing")
        return default

    def _wrong(self, key: str, expected: str, value: Any) -> ModelFileError:
        return ModelFileError(f"{self.prefix}{key} must be {expected}, not {value!r:.80}")

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = INT32_MAX
    ) -> int:
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(key, f"an integer from {least} to {most}", value)
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not (1e-38 < value < 3e38 or (zero and value == 0)):
            raise self._wrong(key, "a positive number that fits float32", value)
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, "true or false", value)
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, "a string", value)
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        value = self._get(key, None)
        value = tuple(value) if isinstance(value, list) else value
        if not isinstance(value, tuple) or (value and not isinstance(value[0], str)):
            raise self._wrong(key, "an array of strings", value)
        return value

    def numbers(self, key: str, length: int | None = None) -> NDArray[Any]:
        value = self._get(key, None)
        if isinstance(value, list) and all(type(each) in (int, float, bool) for each in value):
            with suppress(OverflowError):
                value = np.array(value, np.float64)
        if not isinstance(value, np.ndarray) or length not in (None, len(value)):
            raise self._wrong(key, f"an array of {length or 'some'} numbers", value)
        return value

    def integers(self, key: str, length: int | None = None) -> NDArray[Any]:
        if (value := self.numbers(key, length)).dtype.kind not in "iu" and len(value):
            raise self._wrong(key, "an array of integers", value)
        return value

    def require(self, key: str, *applied: Any) -> None:
        """If it is set at all, it must have one of the values that we apply."""
        if key in self and not any(self.raw(key) == each for each in applied):
            have = " or ".join(map(repr, applied)) or "no such setting"
            raise UnsupportedError(
                f"{self.prefix}{key} = {self.raw(key)!r:.80} is not supported; llamacy has {have}"
            )

    def section(self, key: str) -> "Settings":
        """A nested JSON object; empty if there is none."""
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self._wrong(key, "an object", value)
        return Settings(value)
