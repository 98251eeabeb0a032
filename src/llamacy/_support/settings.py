"""Typed reading of a file's settings, whether GGUF metadata or JSON."""

import re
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
        sections: The nested JSON objects that have been opened, by key.
    """

    values: Mapping[str, Any]
    prefix: str = ""
    seen: set[str] = field(default_factory=set, compare=False)
    sections: dict[str, "Settings"] = field(default_factory=dict, compare=False)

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
        """Returns what `numbers` does, but refuses any others. A JSON list becomes int32."""
        value, given = self.numbers(key, length), self.raw(key)
        if isinstance(given, list) and all(type(x) is int and abs(x) <= INT32_MAX for x in given):
            return value.astype(np.int32)
        if value.dtype.kind not in "iu" and len(value):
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
        if key not in self.sections or self.sections[key].values is not value:
            self.sections[key] = Settings(value)
        return self.sections[key]

    def changed(self, /, **values: Any) -> "Settings":
        """Returns these settings with some values replaced. What is read there counts here too."""
        return Settings({**self.values, **values}, self.prefix, self.seen, self.sections)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """Is `changed`, for the keys that are absent. One that is null stays so."""
        absent = {key: value for key, value in defaults.items() if key not in self.values}
        self.seen.update(absent)
        return self.changed(**absent)

    def read_all(self) -> dict[str, Any]:
        """Returns all the values, unchecked."""
        return {key: self.raw(key) for key in self.values}

    def ignore_values(self, harmless: Mapping[str, Any]) -> None:
        """Counts each of these keys as read, if it has the value at which it changes nothing."""
        self.seen.update(key for key, value in harmless.items() if self.values.get(key) == value)

    def unread(self, inert: str = "") -> list[str]:
        """Lists the keys that have a value, were never looked up, and do not match `inert`.

        A key within a section follows that section's key and a dot.
        """
        keys = [key for key, v in self.values.items() if v is not None and key not in self.seen]
        keys += [f"{key}.{each}" for key, part in self.sections.items() for each in part.unread()]
        return [key for key in keys if not re.fullmatch(inert, key, re.DOTALL)]
