"""JSON schemas, checked before llguidance sees them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llamacy.chat.tool_schemas import pointed_at

# llguidance follows a schema by recursion, and overflows the stack at some thousands of levels.
MAX_SCHEMA_DEPTH = 512


def _inner(node: Any) -> list[Any]:
    values = node.values() if isinstance(node, dict) else node
    return [value for value in values if isinstance(value, dict | list)]


def _nodes(schema: dict[str, Any]) -> Iterator[Any]:
    left = [schema]
    while left:
        yield (node := left.pop())
        left += _inner(node)


def _depth(schema: dict[str, Any]) -> int:
    """Returns the longest chain of nested values and references, with no cycle followed twice."""
    heights: dict[int, int] = {}
    n_other_references = 0
    left: list[tuple[Any, list[Any] | None]] = [(schema, None)]
    while left:
        node, inner = left.pop()
        if inner is not None:
            heights[id(node)] = 1 + max((heights[id(each)] for each in inner), default=0)
        elif id(node) not in heights:
            heights[id(node)], inner = 0, _inner(node)
            if isinstance(node, dict) and isinstance(node.get("$ref"), str):
                target = pointed_at(schema, node["$ref"])
                inner += [] if target is None else [target]
                n_other_references += target is None
            left += [(node, inner), *((each, None) for each in inner)]
    # References by anchor or id might all be links of one chain.
    return heights[id(schema)] + 2 * n_other_references


def is_pydantic(value: Any) -> bool:
    return hasattr(value, "model_json_schema")


def _of_pydantic(model: Any) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(json.dumps(model.model_json_schema()))
    # Pydantic leaves other keys open only because it throws them away.
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    for node in _nodes(schema):
        if isinstance(node, dict) and isinstance(node.get("type", ""), str):
            # A set drops what repeats, and a tag keeps the members of a union apart.
            if node.get("uniqueItems") is True:
                del node["uniqueItems"]
            if "oneOf" in node and node.pop("discriminator", None):
                node["anyOf"] = node.pop("oneOf")
    return schema


def checked_schema(given: Any) -> dict[str, Any]:
    """Returns a schema as a dict of its own, given a mapping, its JSON text or a Pydantic class."""
    if is_pydantic(given):
        given = _of_pydantic(given)
    if not isinstance(given, str | Mapping):
        raise TypeError(f"json_schema must be a dict, not {type(given).__name__}")
    try:
        text = given if isinstance(given, str) else json.dumps(dict(given), allow_nan=False)
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError("json_schema must be a JSON object")
    if (depth := _depth(schema)) > MAX_SCHEMA_DEPTH:
        raise ValueError(
            f"json_schema is {depth} levels deep, with its references; "
            f"the limit is {MAX_SCHEMA_DEPTH}"
        )
    return schema


def drop_unheld_patterns(schema: dict[str, Any]) -> list[str]:
    """Removes and returns the patterns that look around or refer back, which llguidance lacks."""
    dropped = []
    for node in _nodes(schema):
        pattern = node.get("pattern") if isinstance(node, dict) else None
        if isinstance(pattern, str) and re.search(r"\(\?<?[=!]|\\[1-9]", pattern):
            dropped.append(node.pop("pattern"))
    return dropped


def joins_conditions(schema: dict[str, Any]) -> bool:
    """Says whether any value must follow several schemas at once."""
    objects = [node for node in _nodes(schema) if isinstance(node, dict)]
    return any(isinstance(both := node.get("allOf"), list) and both[1:] for node in objects) or any(
        "properties" in node and node.keys() & {"anyOf", "oneOf", "allOf"} for node in objects
    )
