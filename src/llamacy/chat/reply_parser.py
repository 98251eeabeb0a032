"""Splitting a reply into reasoning, content and tool calls, as its text arrives."""

import hashlib
from collections.abc import Mapping

from llamacy.chat.call_text import read_calls
from llamacy.chat.parts import Parsed, Part, ToolCall
from llamacy.chat.reply_formats import CallForm, ReplyFormat
from llamacy.chat.tools import Schema


class ReplyParser:
    """Parses one reply. The parts do not depend on how its text is cut into pieces.

    Spaces next to a marker are dropped. A call that is cut short or does not parse stays content.

    Args:
        format: The family's markers.
        tools: The parameters of each tool, by name. With none, no text is taken for a call.
        in_reasoning: Whether the prompt has opened the reasoning.
        salt: What sets the ids of this reply's calls apart from those of others.
        may_reason: Whether the reply itself may open the reasoning.
    """

    def __init__(
        self,
        format: ReplyFormat,
        tools: Mapping[str, Schema],
        in_reasoning: bool = False,
        salt: bytes = b"",
        may_reason: bool = True,
    ) -> None:
        self.in_reasoning = in_reasoning
        self.form: CallForm | None = None  # that of the block of calls which is being read
        self.n_calls = 0
        self.since_marker: list[str] = []  # the text that has come after the latest marker
        self._format, self._tools, self._salt = format, tools, salt
        self._forms = {form.start: form for form in format.calls} if tools else {}
        self._opens = [format.opens] * may_reason
        self._pending = self._spaces = ""
        self._after_marker, self._has_content = in_reasoning, False

    def feed(self, text: str) -> list[Part]:
        """Takes the next text, and returns the parts that have become certain."""
        parts: list[Part] = []
        self._pending += text
        self.since_marker.append(text)
        n_new = len(text)
        while self._read_block(parts, n_new) if self.form else self._read_text(parts):
            n_new = len(self._pending)
        return parts

    def finish(self) -> list[Part]:
        """Returns the parts that were held back, once the reply has ended."""
        parts: list[Part] = []
        while self.form:
            if not self._take_calls(parts, self.form):
                self._emit(parts, self.form.start)
                self.form = None
            parts += self.feed("")
        self._emit(parts, self._pending)
        if self._spaces and not (self.in_reasoning or self.n_calls):
            parts.append(Part("content", self._spaces))
        self._pending = self._spaces = ""
        return parts

    def _markers(self) -> list[str]:
        """Lists those that count wherever they stand."""
        format = self._format
        if self.in_reasoning:
            return [format.closes]
        starts = [start for start, form in self._forms.items() if not form.starts_reply]
        if not format.resumes:
            return starts
        return [*starts, *self._opens, format.closes, format.resumes, *format.answers]

    def _first_markers(self) -> list[str]:
        """Lists those that count only before any content."""
        if self.in_reasoning or self._has_content:
            return []
        return [*self._opens, *(s for s, form in self._forms.items() if form.starts_reply)]

    def _read_text(self, parts: list[Part]) -> bool:
        """Reads up to the next marker, and says whether there was one."""
        text, markers = self._pending, self._markers()
        firsts, stripped = self._first_markers(), self._pending.lstrip()
        n_spaces = len(text) - len(stripped)
        found = [(text.index(marker), marker) for marker in markers if marker in text]
        found += [(n_spaces, marker) for marker in firsts if stripped.startswith(marker)]
        if found:
            at, marker = min(found)
            self._emit(parts, text[:at])
            self._pending = text[at + len(marker) :]
            self.since_marker = [self._pending]
            self._pass(marker)
            return True
        n_safe = n_spaces if any(marker.startswith(stripped) for marker in firsts) else len(text)
        for at in range(max(0, len(text) - max(map(len, markers), default=0)), n_safe):
            if any(marker.startswith(text[at:]) for marker in markers):
                n_safe = at
                break
        self._emit(parts, text[:n_safe])
        self._pending = text[n_safe:]
        return False

    def _pass(self, marker: str) -> None:
        self.in_reasoning = marker == self._format.opens
        self.form = self._forms.get(marker)
        if not self.form:
            self._after_marker = not self._has_content or self.in_reasoning
            self._spaces = "" if self._after_marker else "\n"

    def _emit(self, parts: list[Part], text: str) -> None:
        """Adds text to the parts, and holds back the spaces at its end."""
        text = text.lstrip() if self._after_marker else text
        if kept := text.rstrip():
            parts.append(Part("reasoning" if self.in_reasoning else "content", self._spaces + kept))
            self._spaces, self._after_marker = "", False
            self._has_content |= not self.in_reasoning
        self._spaces += text[len(kept) :]

    def _read_block(self, parts: list[Part], n_new: int) -> bool:
        assert self.form
        end = self.form.end
        return (
            bool(end)
            and end in self._pending[-n_new - len(end) :]
            and self._take_calls(parts, self.form)
        )

    def _take_calls(self, parts: list[Part], form: CallForm) -> bool:
        if not (block := read_calls(self._pending, form, self._tools)):
            return False
        calls, self._pending = block
        for name, arguments, given_id in calls:
            digest = hashlib.sha256(b"%d %b" % (self.n_calls, self._salt)).hexdigest()
            parts.append(Part("call", ToolCall(given_id or f"call_{digest[:16]}", name, arguments)))
            self.n_calls += 1
        self.form, self._after_marker = None, True
        self._spaces = "\n" * self._has_content
        return True

    def parse_whole(self, text: str) -> Parsed:
        parts = self.feed(text) + self.finish()
        content, reasoning, calls = (
            [part.value for part in parts if part.kind == kind]
            for kind in ("content", "reasoning", "call")
        )
        return Parsed("".join(content), "".join(reasoning) or None, tuple(calls))
