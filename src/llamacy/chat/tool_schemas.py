"""Finding one's way in the JSON schemas of tools' parameters."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from llamacy.chat.messages import function_of
from llamacy.chat.tools import Schema

_PYTHON_TYPES: dict[str, set[type]] = {
    "string": {str},
    "integer": {int},
    "number": {int, float},
    "boolean": {bool},
    "null": {type(None)},
    "array": {list},
    "object": {dict},
}


def parameters_by_name(tools: Iterable[Schema]) -> dict[str, Schema]:
    """Returns the schema of each tool's arguments."""
    functions = [function_of(tool) for tool in tools]
    return {str(each.get("name")): each.get("parameters") or {} for each in functions}


def pointed_at(root: Schema, reference: str) -> Schema | None:
    """Returns what a JSON pointer names in the schema, or None for any other reference."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    node: Any = root
    for part in unquote(reference).split("/")[1:]:
        node = {str(i): each for i, each in enumerate(node)} if isinstance(node, list) else node
        if not isinstance(node, dict):
            return None
        node = node.get(part.replace("~1", "/").replace("~0", "~"))
    return node if isinstance(node, dict) else None


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Splits a schema into those of one type each, or of one value each, which have a "const"."""
    found: list[Schema] = []
    left, followed = [schema], set()
    while left:
        node = left.pop()
        node = node if isinstance(node, dict) else {}
        if node.get("nullable"):
            found.append({"const": None})
        choices = node.get("anyOf") or node.get("oneOf") or node.get("allOf", ())[:1]
        if isinstance(reference := node.get("$ref"), str):
            left += [] if reference in followed else [pointed_at(root, reference)]
            followed.add(reference)
        elif "const" in node or "enum" in node:
            found += [{"const": value} for value in node.get("enum") or [node.get("const")]]
        elif choices and "properties" not in node:
            left += reversed(choices)
        else:
            types = node.get("type") or ("object" if "properties" in node else list(_PYTHON_TYPES))
            names = [types] if isinstance(types, str) else types
            found += [{"const": None} if n == "null" else node | {"type": n} for n in names]
    return found


def json_types(schema: Any, root: Schema) -> set[type]:
    """Returns the Python types that a value of the schema may have."""
    types: set[type] = set()
    for each in alternatives(schema, root):
        types |= (
            {type(each["const"])} if "const" in each else _PYTHON_TYPES.get(each["type"], set())
        )
    return types


def arguments_of(parameters: Schema) -> Schema:
    """Returns the schema of the object that holds a tool's arguments, through any reference."""
    objects = (each for each in alternatives(parameters, parameters) if "properties" in each)
    return next(objects, parameters | {"properties": {}})


def properties_of(parameters: Schema) -> dict[str, Any]:
    return dict(arguments_of(parameters)["properties"])
