"""Tools in OpenAI's form. A Python function is described as transformers describes it."""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from llamacy.chat.messages import as_data, without_none

Tools: TypeAlias = Iterable[Mapping[str, Any] | Callable[..., Any]]
Schema: TypeAlias = dict[str, Any]

_TYPES: dict[Any, str] = {
    int: "integer",
    float: "number",
    str: "string",
    bool: "boolean",
    type(None): "null",
    list: "array",
    tuple: "array",
    dict: "object",
}
_OTHER_SECTION = re.compile(r"^(?:Examples?|Notes?|Warnings?|Yields|See Also|Todo):", re.MULTILINE)


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def _union(members: tuple[Any, ...]) -> Schema:
    schemas = [_schema(member) for member in members if member is not type(None)]
    schema: Schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    if schemas[1:] and all(list(s) == ["type"] and isinstance(s["type"], str) for s in schemas):
        schema = {"type": _one_or_all(sorted({each["type"] for each in schemas}))}
    return schema | ({"nullable": True} if len(schemas) < len(members) else {})


def _schema(hint: Any) -> Schema:
    """Returns the JSON schema of a type hint. It raises KeyError for one that JSON lacks."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    is_enum = isinstance(hint, enum.EnumMeta)
    if origin is Literal or is_enum:
        values = [member.value for member in hint] if is_enum else list(members)
        return {"type": _one_or_all(list({_TYPES[type(x)]: 0 for x in values})), "enum": values}
    if origin in (typing.Union, types.UnionType):
        return _union(members)
    schema: Schema = {} if hint is Any else {"type": _TYPES[origin or hint]}
    if members and origin is dict:
        schema["additionalProperties"] = _schema(members[-1])
    elif members and (origin is list or members[-1] is ...):
        schema["items"] = _schema(members[0])
    elif members:
        schema["prefixItems"] = list(map(_schema, members))
    return schema


def _sections(function: Callable[..., Any]) -> tuple[str, dict[str, str], str]:
    """Returns the summary, each argument's text and the result's, of a Google-style docstring."""
    text = inspect.getdoc(function) or ""
    summary, *rest = re.split(r"^\s*(Args|Returns|Raises):[ ]*$", text, flags=re.MULTILINE)
    bodies = (_OTHER_SECTION.split(body)[0] for body in rest[1::2])
    sections = dict(zip(rest[::2], bodies, strict=True))
    listed = inspect.cleandoc(sections.get("Args", ""))
    entries = re.split(r"^(\w+)(?: \(.*?\))?:", listed, flags=re.MULTILINE)[1:]
    texts = (re.sub(r"\s*\n\s*", " ", each.strip()) for each in entries[1::2])
    by_name = dict(zip(entries[::2], texts, strict=True))
    return summary.strip(), by_name, sections.get("Returns", "").strip()


def _described(schema: Schema, text: str | None) -> Schema:
    if text and (choices := re.search(r"\s*\(choices:\s*(\[.*\])\)$", text)):
        schema, text = schema | {"enum": json.loads(choices[1])}, text[: choices.start()]
    return schema | ({"description": text} if text else {})


def _describe(function: Callable[..., Any]) -> Schema:
    if not inspect.isroutine(function):
        raise TypeError(f"a tool must be a dict or a function, not {function!r:.60}")
    name, hints = function.__name__, typing.get_type_hints(function)
    summary, texts, result_text = _sections(function)
    properties, required = {}, []
    for key, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        try:
            properties[key] = _described(_schema(hints[key]), texts.get(key))
        except KeyError:
            raise TypeError(
                f"the argument {key} of the tool {name} needs a type hint that JSON can hold"
            ) from None
        required += [key] * (parameter.default is parameter.empty)
    parameters = {"type": "object", "properties": properties}
    described = {
        "name": name,
        "description": summary,
        "parameters": parameters | ({"required": required} if required else {}),
    }
    with suppress(KeyError):  # Few templates show what a tool returns.
        described["return"] = _described(_schema(hints["return"]), result_text)
    return {"type": "function", "function": described}


def prepare_tools(tools: Any) -> list[Schema]:
    """Returns tools as dicts, with no keys that only pad an Arrow table."""
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        raise TypeError(f"tools must be a list of dicts or functions, not {type(tools).__name__}")
    return [
        without_none(tool, kept=("default", "const")) if isinstance(tool, dict) else _describe(tool)
        for tool in as_data(list(tools))
    ]
