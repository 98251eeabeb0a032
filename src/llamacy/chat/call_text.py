"""Reading a block of tool calls from a reply's text, and writing one."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from llamacy.chat.reply_formats import CallForm
from llamacy.chat.tool_schemas import json_types, properties_of
from llamacy.chat.tools import Schema

GEMMA_QUOTE = '<|"|>'
XML_OPEN, XML_CLOSE = "<parameter=", "\n</parameter>"

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_PYTHON_STRING = r"'(?:[^'\\]|\\[\\'\"nrt]|\\x[0-9a-f]{2}|\\u[0-9a-f]{4})*'(?=\s*[,:)\]}])"
# LFM's template escapes nothing, so such a string ends where the next argument or the call does.
_UNESCAPED_STRING = r"(?s)'(.*?)'(?=, [\w-]+=|\)[,\]])"
_JSON = json.JSONDecoder(strict=False)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str | None = None


class _Reader:
    """A place in a text. Each method moves past what it reads, or raises ValueError."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def match(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self.text, self.at):
            self.at = found.end()
        return found

    def need(self, pattern: str) -> re.Match[str]:
        if not (found := self.match(pattern)):
            raise ValueError(pattern)
        return found

    def skip(self, text: str) -> bool:
        """Moves past `text` if it is next, with any spaces around its words and signs."""
        parts = map(re.escape, re.findall(r"\w+|\S", text))
        return bool(self.match("".join(rf"\s*{part}" for part in parts)))

    def expect(self, text: str) -> None:
        if not self.skip(text):
            raise ValueError(text)

    def until(self, marker: str) -> str:
        start, self.at = self.at, self.text.index(marker, self.at) + len(marker)
        return self.text[start : self.at - len(marker)]

    def _items(self, close: str) -> Iterator[None]:
        """Yields before each of the items that come before `close`."""
        more = not self.match(rf"(?=\s*{re.escape(close)})")
        while more:
            yield
            more = self.skip(",")

    def value(self) -> Any:
        """Reads a value as JSON, Python or Gemma writes it. One reader serves, since none clash."""
        self.match(r"\s*")
        if self.match(re.escape(GEMMA_QUOTE)):
            return self.until(GEMMA_QUOTE)
        if self.skip("{"):
            members = self.members(":", "}")
            self.expect("}")
            return members
        if self.skip("["):
            items = [self.value() for _ in self._items("]")]
            self.expect("]")
            return items
        if word := self.match("|".join(_WORDS)):
            return _WORDS[word[0]]
        if quoted := self.match(_PYTHON_STRING):
            return ast.literal_eval(quoted[0].replace("\n", r"\n").replace("\r", r"\r"))
        if quoted := self.match(_UNESCAPED_STRING):
            return quoted[1]
        value, self.at = _JSON.raw_decode(self.text, self.at)
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError("JSON has no such number")
        return value

    def members(self, sign: str, close: str) -> dict[str, Any]:
        """Reads keys and their values, with `sign` between the two, up to `close`."""
        members = {}
        for _ in self._items(close):
            bare = self.match(rf"""\s*([^\s"'<{sign}][^{sign}]*?)(?=\s*{sign})""")
            key = bare[1] if bare else str(self.value())
            self.expect(sign)
            members[key] = self.value()
        return members

    def xml_members(self, schema: Schema) -> dict[str, Any]:
        members, properties = {}, properties_of(schema)
        while self.skip(XML_OPEN):
            key = self.until(">")
            text = self.until(XML_CLOSE).removeprefix("\n")
            members[key] = _typed(text, json_types(properties.get(key, {}), schema))
        return members


def _typed(text: str, types: set[type]) -> Any:
    """XML has no quotes, so only the schema says whether a value is a string."""
    with suppress(ValueError, SyntaxError):
        value = (reader := _Reader(text)).value()
        reader.need(r"\s*\Z")
        if str not in types or type(value) in types - {str}:
            return value
    return text


def _read_call(reader: _Reader, form: CallForm, tools: Mapping[str, Schema]) -> Call:
    name, arguments, call_id = "", {}, None
    for part in form.parts:
        if part == "$name":
            name = reader.need(r"""\s*([^\s"'<>(){}\[\]]+)""")[1]
        elif part == "$id":
            call_id = reader.need(r"[\w-]+")[0]
        elif part != "$arguments":
            reader.expect(part)
        elif form.syntax == "xml":
            arguments = reader.xml_members(tools.get(name, {}))
        elif form.syntax == "python":
            arguments = reader.members("=", ")")
        elif not isinstance(arguments := reader.value(), dict):
            raise ValueError("the arguments have no names")
    return Call(name, arguments, call_id)


def read_calls(
    text: str, form: CallForm, tools: Mapping[str, Schema]
) -> tuple[list[Call], str] | None:
    """Reads a block from the text after its `start`, given each tool's parameters by its name.

    It returns the calls and the text after them, or None if there is no whole block.
    """
    reader = _Reader(text)
    try:
        reader.expect("[" * form.brackets)
        calls = [_read_call(reader, form, tools)]
        while form.between is not None and reader.skip(form.between):
            calls.append(_read_call(reader, form, tools))
        reader.expect("]" * form.brackets + form.end)
    except (ValueError, SyntaxError, RecursionError):
        return None
    return calls, text[reader.at :]


def write_calls(calls: list[Call], form: CallForm) -> str:
    """Writes calls in JSON's or Python's syntax, for a template that cannot write them."""

    def written(call: Call) -> str:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        if form.syntax == "python":
            pairs = call.arguments.items()
            arguments = ", ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in pairs)
        values = {"$name": call.name, "$arguments": arguments}
        return "".join(values.get(part, part) for part in form.parts)

    texts = list(map(written, calls))
    blocks = texts if form.between is None else [form.between.join(texts)]
    start, end = form.start + "[" * form.brackets, "]" * form.brackets + form.end
    return "\n".join(start + block + end for block in blocks)
