"""From tokens' bytes to pieces of text that are safe to show."""

import codecs
from collections.abc import Iterable


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else tuple(() if stop is None else stop)
    if not all(isinstance(string, str) for string in strings):
        raise TypeError("stop must be a string or a list of strings")
    if "" in strings:
        raise ValueError("a stop string must not be empty")
    return strings


class ReplyText:
    """Holds back half a character, and anything that may yet turn out to start a stop string."""

    def __init__(self, stop: tuple[str, ...]) -> None:
        self.stopped = False
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        found = [at for string in self._stop if (at := text.find(string)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = 0
        while safe < len(text) and not any(s.startswith(text[safe:]) for s in self._stop):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """What was held back. A character that the reply's end cut in two is left out."""
        return self._held
