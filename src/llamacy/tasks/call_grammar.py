"""The grammars, in llguidance's form of Lark, that hold a call to its tool's schema."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llamacy.chat.call_text import GEMMA_QUOTE, XML_CLOSE, XML_OPEN
from llamacy.chat.reply_formats import CallForm, Syntax
from llamacy.chat.tool_schemas import alternatives, arguments_of
from llamacy.chat.tools import Schema

# Tools are often made for other programs, so a keyword that llguidance lacks is only warned of.
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "lenient": True,
    "coerce_one_of": True,
}
_ANY = "(?s:.*)"
_MARKER = re.compile(r'(<\|[\w"]+\|?>|<\w+\|>|</?\w+>|\[/?[A-Z_]+\])')
_SINGLE_QUOTED = r"""/'([^'\\]|\\[\\'"nrt])*'/"""
_DEFINITIONS = ("$defs", "definitions")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    return "/" + re.sub(r"(\\.)|/", lambda m: m[1] or r"\/", pattern).replace("\n", r"\n") + "/"


def _standard(node: Any) -> Any:
    """Rewrites what transformers writes for `None` and for tuples, as JSON Schema has it."""
    if isinstance(node, list):
        return list(map(_standard, node))
    if not isinstance(node, dict):
        return node
    inner = {key: _standard(value) for key, value in node.items()}
    fixed = inner.get("prefixItems")
    if isinstance(fixed, list) and not inner.keys() & {"items", "minItems", "maxItems"}:
        inner |= {"minItems": len(fixed), "maxItems": len(fixed)}
    if inner.get("nullable") is not True:
        return inner
    del inner["nullable"]
    return {"anyOf": [inner, {"type": "null"}]}


def closed_schema(parameters: Schema) -> Schema:
    """Returns the schema of a tool's arguments, with only those that it lists unless it says so."""
    lists_all = not parameters.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    closed = {"additionalProperties": False} if lists_all else {}
    return {"type": "object", **closed, **_standard(parameters)}


class Lark:
    """A grammar under construction. `added` has the ids of the vocabulary's added tokens."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self.added = added
        self._rules: list[str] = []

    def rule(self, body: str | Callable[[str], str], name: str = "rule{}") -> str:
        """Adds a rule and returns its name. A function makes the body from that name."""
        self._rules.append("")
        index = len(self._rules) - 1
        head = name.format(index)
        name = head.partition("[")[0]
        self._rules[index] = f"{head}: {body if isinstance(body, str) else body(name)}"
        return name

    def text(self, text: str) -> str:
        """Matches a text, in which a marker is the one token that the model knows it as."""
        parts = filter(None, _MARKER.split(text))
        written = (f"<[{self.added[p]}]>" if p in self.added else _literal(p) for p in parts)
        return " ".join(written) or '""'

    def json(self, schema: Schema, options: Mapping[str, Any] = _OPTIONS) -> str:
        return self.rule("%json " + json.dumps({"x-guidance": options, **schema}))

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])


class _Arguments:
    """Writes the rules for the arguments of one tool."""

    def __init__(self, lark: Lark, parameters: Schema, syntax: Syntax) -> None:
        self._lark, self._root, self._syntax = lark, parameters, syntax
        self._comma = "," if syntax == "gemma" else ", "
        self._value_rules: dict[str, str] = {}

    def rule(self) -> str:
        schema = arguments_of(self._root)
        if self._syntax == "json":
            return self._lark.json(closed_schema(self._root))
        if self._syntax == "gemma":
            return self._object(schema)
        if self._syntax == "xml":
            return self._members(schema, self._xml_member, "")
        return self._members(schema, self._python_member, self._comma)

    def _json(self, schema: Any) -> str:
        definitions = {key: self._root[key] for key in _DEFINITIONS if key in self._root}
        return self._lark.json(_standard({**definitions, **schema}))

    def _members(self, schema: Schema, member: Callable[[str, Any], str], between: str) -> str:
        """Matches an object's members in their order, of which any optional one may be missing."""
        lark, required = self._lark, schema.get("required", ())
        first = later = '""'  # the members from here on, if none came before them and if one did
        other = schema.get("additionalProperties")
        unlisted = {key: other for key in required if key not in schema["properties"]}
        for key, value in reversed((schema["properties"] | unlisted).items()):
            one, is_needed = lark.rule(member(key, value)), key in required
            first = lark.rule(f"{one} {later}" + ("" if is_needed else f" | {first}"))
            later = lark.rule(f"({_literal(between)} {one}){'' if is_needed else '?'} {later}")
        return first

    def _raw_string(self, schema: Schema, close: str) -> str:
        """Matches a string that has no escapes, and then the marker that ends it."""
        length = f"(?s:.{{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}})"
        conditions = [_regex(length), "~" + _regex(_ANY + re.sub(r"([|])", r"\\\1", close) + _ANY)]
        if pattern := schema.get("pattern"):
            before, after = _ANY * (pattern[0] != "^"), _ANY * (pattern[-1] != "$")
            bare = pattern.removeprefix("^").removesuffix("$")
            conditions.append(_regex(f"{before}(?:{bare}){after}"))
        lark = self._lark
        text = lark.rule(" & ".join(conditions), "TEXT{}")
        if close in lark.added:
            return f"{text} {lark.text(close)}"
        return lark.rule(f"{text} {_literal(close)}", "rule{}[lazy]")

    def _unquoted(self, schema: Schema) -> str:
        """Matches any value but a string, in JSON or with Python's words."""
        if "const" in schema:
            value = schema["const"]
            return f"({_literal(json.dumps(value))} | {_literal(repr(value))})"
        words = ' | "True" | "False"' if schema["type"] == "boolean" else ""
        return f"({self._json(schema)}{words})"

    def _xml_member(self, key: str, schema: Any) -> str:
        def value(each: Schema) -> str:
            if isinstance(each.get("const"), str):
                return _literal(each["const"] + XML_CLOSE)
            if each.get("type") == "string":
                return self._raw_string(each, XML_CLOSE)
            return f"{self._unquoted(each)} {_literal(XML_CLOSE)}"

        choices = alternatives(schema, self._root)
        if any(each == {"type": "string"} for each in choices):
            choices = [{"type": "string"}]  # It matches the text of any other value too.
        values = " | ".join(map(value, choices))
        return f'{_literal(XML_OPEN + key + ">" + chr(10))} ({values}) "\\n"'

    # Gemma and Python write values alike, but for their strings, keys and commas.

    def _python_member(self, key: str, schema: Any) -> str:
        return f"{_literal(key + '=')} {self._value(schema)}"

    def _string(self, schema: Schema) -> str:
        text, quote = schema.get("const"), self._lark.text(GEMMA_QUOTE)
        if self._syntax == "gemma" and text is None:
            return f"{quote} {self._raw_string(schema, GEMMA_QUOTE)}"
        if self._syntax == "gemma":
            return f"{quote} {_literal(str(text))} {quote}"
        if text is not None:
            return f"({_literal(_literal(text))} | {_literal(repr(text))})"
        is_free = not schema.keys() & {"pattern", "format", "minLength", "maxLength"}
        return f"({self._json(schema)}{f' | {_SINGLE_QUOTED}' * is_free})"

    def _key(self, key: str | None) -> str:
        """Matches a key and its colon, or any key for None."""
        if self._syntax == "gemma":
            return r"/[\w -]+:/" if key is None else _literal(key + ":")
        return self._string({"type": "string"} if key is None else {"const": key}) + ' ": "'

    def _object(self, schema: Schema) -> str:
        def member(key: str | None, value: Any) -> str:
            return f"{self._key(key)} {self._value(value)}"

        if "properties" not in schema:
            one = member(None, schema.get("additionalProperties"))
            return f'"{{" ({one} ("{self._comma}" {one})*)? "}}"'
        if self._syntax == "gemma":
            # The template sorts the keys, so that is how the model has learnt them.
            ordered = sorted(schema["properties"].items(), key=lambda item: item[0].lower())
            schema = schema | {"properties": dict(ordered)}
        return f'"{{" {self._members(schema, member, self._comma)} "}}"'

    def _array(self, schema: Schema) -> str:
        comma = _literal(self._comma)
        if fixed := schema.get("prefixItems"):
            return '"[" ' + f" {comma} ".join(map(self._value, fixed)) + ' "]"'
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[]"'
        item, counts = self._value(schema.get("items")), max(least - 1, 0)
        more = f"({comma} {item}){{{counts},{'' if most is None else int(most) - 1}}}" * (most != 1)
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _value(self, schema: Any) -> str:
        key = json.dumps(schema if isinstance(schema, dict) else {})
        writers = {"string": self._string, "object": self._object, "array": self._array}

        def value(each: Schema) -> str:
            kind = "string" if isinstance(each.get("const"), str) else each.get("type", "")
            return writers.get(kind, self._unquoted)(each)

        def body(name: str) -> str:
            self._value_rules[key] = name  # A schema may refer to itself.
            return " | ".join(map(value, alternatives(schema, self._root)))

        return self._value_rules.get(key) or self._lark.rule(body)


def block_rule(lark: Lark, form: CallForm, tools: Mapping[str, Schema], only_one: bool) -> str:
    """Adds the rule for all that follows the `start` of a block of calls, and returns its name."""

    def call(name: str, parameters: Schema) -> str:
        # Fixed text is joined, so that llguidance cuts it into tokens as the model would.
        parts = re.split(r"(\$arguments|\$id)", form.call)
        variables = {
            "$arguments": _Arguments(lark, parameters, form.syntax).rule(),
            "$id": "/[A-Za-z0-9]{9}/",
        }
        return " ".join(variables.get(p) or lark.text(p.replace("$name", name)) for p in parts)

    calls = one = lark.rule(" | ".join(call(*tool) for tool in tools.items()))
    if form.between is not None and not only_one:
        calls = f"{one} ({lark.text(form.between)} {one})*"
    brackets = ('"["', '"]"') if form.brackets else ("", "")
    return lark.rule(f"{brackets[0]} {calls} {brackets[1]} {lark.text(form.end)}")
