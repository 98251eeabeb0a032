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
    """A model's GGUF metadata or a JSON config, with getters that check types and ranges.

    A getter raises ModelFileError if the value is wrong, or if it is missing and there is no
    `default`. A JSON null counts as missing. A default is checked like a value from the file.

    Attributes:
        values: The settings, by their whole keys.
        prefix: What is put before every key that is looked up, such as "llama.".
        seen: The whole keys that have been looked up, by a getter or by `in`. Loading a model
            refuses a setting of its architecture that nothing has read, unless it is 0 or false.
    """

    values: Mapping[str, Any]
    prefix: str = ""
    seen: set[str] = field(default_factory=set, compare=False)

    def __contains__(self, key: str) -> bool:
        self.seen.add(self.prefix + key)
        return self.values.get(self.prefix + key) is not None

    def raw(self, key: str) -> Any:
        """Returns the value of `key` unchecked, or None if it is missing."""
        return self.values[self.prefix + key] if key in self else None

    def under(self, prefix: str) -> "Settings":
        """Returns a view of the dotted keys that start with `prefix`, which shares `seen`.

        For example, `under("rope").number("freq_base")` reads "rope.freq_base". For a nested JSON
        object, use `section`.
        """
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
        """Returns the integer at `key`, or `default` if it is missing.

        It must be from `least` to `most`, so 0 is refused unless `least` is lowered. A float or a
        boolean is refused too.
        """
        value = self._get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self._wrong(key, f"an integer from {least} to {most}", value)
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """Returns the number at `key` as a float, or `default` if it is missing.

        It must be positive and within the range of float32. With `zero`, it may also be 0.
        """
        value = self._get(key, default)
        if type(value) not in (int, float) or not (1e-38 < value < 3e38 or (zero and value == 0)):
            raise self._wrong(key, "a positive number that fits float32", value)
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        """Returns the boolean at `key`, or `default` if it is missing. 0 and 1 are refused."""
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, "true or false", value)
        return value

    def text(self, key: str, default: str | None = None) -> str:
        """Returns the string at `key`, or `default` if it is missing."""
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self._wrong(key, "a string", value)
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        """Returns the array of strings at `key`, which must be present.

        Only the type of the first item is checked, since the items of a GGUF array are all alike.
        """
        value = self._get(key, None)
        value = tuple(value) if isinstance(value, list) else value
        if not isinstance(value, tuple) or (value and not isinstance(value[0], str)):
            raise self._wrong(key, "an array of strings", value)
        return value

    def numbers(self, key: str, length: int | None = None) -> NDArray[Any]:
        """Returns the array of numbers at `key`, which must be present and have any `length` given.

        A GGUF array keeps its dtype, and a JSON list becomes float64.
        """
        value = self._get(key, None)
        if isinstance(value, list) and all(type(each) in (int, float, bool) for each in value):
            with suppress(OverflowError):
                value = np.array(value, np.float64)
        if not isinstance(value, np.ndarray) or length not in (None, len(value)):
            raise self._wrong(key, f"an array of {length or 'some'} numbers", value)
        return value

    def integers(self, key: str, length: int | None = None) -> NDArray[Any]:
        """Returns what `numbers` does, but refuses an array whose dtype is not an integer type.

        So it suits GGUF's arrays only. Read a JSON list with `numbers`.
        """
        if (value := self.numbers(key, length)).dtype.kind not in "iu" and len(value):
            raise self._wrong(key, "an array of integers", value)
        return value

    def require(self, key: str, *supported: Any) -> None:
        """Raises UnsupportedError if `key` is set to anything but one of the `supported` values.

        Use it for each setting that a forward pass assumes, as in `require("hidden_act", "silu")`.
        A missing key always passes. With no `supported` values, the key must be missing.
        """
        if key in self and not any(self.raw(key) == each for each in supported):
            have = " or ".join(map(repr, supported)) or "no such setting"
            raise UnsupportedError(
                f"{self.prefix}{key} = {self.raw(key)!r:.80} is not supported; llamacy has {have}"
            )

    def section(self, key: str) -> "Settings":
        """Returns the nested JSON object at `key` as Settings, which are empty if it is missing."""
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self._wrong(key, "an object", value)
        return Settings(value)
