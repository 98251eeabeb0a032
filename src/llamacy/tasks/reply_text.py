"""Turning the bytes of generated tokens into text that can be streamed."""

import codecs
from collections.abc import Iterable


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    """Checks the `stop` option, and returns it as a tuple of strings."""
    strings = (stop,) if isinstance(stop, str) else tuple(() if stop is None else stop)
    if not all(isinstance(string, str) for string in strings):
        raise TypeError("stop must be a string or a list of strings")
    if "" in strings:
        raise ValueError("a stop string must not be empty")
    return strings


class ReplyText:
    """An incremental UTF-8 decoder that ends the text at the first stop string.

    It holds back an incomplete character, and any text that could still become a stop string.
    """

    def __init__(self, stop: tuple[str, ...]) -> None:
        self.stopped = False
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""

    def add(self, data: bytes) -> str:
        """Takes a token's bytes, and returns the text that is certain to be part of the reply."""
        text = self._pending + self._decoder.decode(data)
        found = [at for string in self._stop if (at := text.find(string)) >= 0]
        if found:
            self.stopped, self._pending = True, ""
            return text[: min(found)]
        n_safe = 0
        while n_safe < len(text) and not any(s.startswith(text[n_safe:]) for s in self._stop):
            n_safe += 1
        self._pending = text[n_safe:]
        return text[:n_safe]

    def finish(self) -> str:
        """Returns the text that was held back, without any incomplete character at its end."""
        return self._pending
