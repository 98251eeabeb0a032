"""docs/reference.md is made from the docstrings. After changing one, write the page again:

PYTHONPATH=tests python tests/guarantees/test_reference.py
"""

import inspect
import re
import textwrap
from itertools import groupby

from guarantees.test_public_api import members, public_things, signature

from support import TESTS

PAGE = TESTS.parent / "docs" / "reference.md"
INTRODUCTION = """# API reference

Every public name, with its docstring. This page is generated; [the other
pages](../README.md#manual) explain how the parts fit together, with examples.
"""


def markdown(docstring):
    """Turns the entries under "Args:" and the like into a list."""

    def section(match):
        entries = re.sub(r"\n +", " ", textwrap.dedent(match[2]).strip())
        return f"*{match[1]}*\n\n" + re.sub(r"(?m)^(?:(\**\w+(?:, \w+)*): )?", item, entries) + "\n"

    def item(match):
        return f"- `{match[1]}`: " if match[1] else "- "

    return re.sub(r"(?m)^([A-Z]\w+):\n((?: +.*\n?)+)", section, docstring).strip()


def entry(level, name, call, docstring):
    yield f"{'#' * level} {name}"
    if call:
        yield f"`{name.rpartition('.')[2]}{call}`"
    if docstring:
        yield markdown(docstring)


def describe(name, thing, constructed):
    name = name.rpartition(".")[2]
    if inspect.isfunction(thing):
        yield from entry(3, name, signature(thing), inspect.getdoc(thing))
    elif inspect.isclass(thing):
        constructed &= inspect.isfunction(thing.__init__)
        yield from entry(3, name, constructed and signature(thing.__init__), inspect.getdoc(thing))
        for member, rest in members(thing).items():
            found = inspect.getattr_static(thing, member, None)
            # A record's fields are explained in its own docstring.
            if member[0] != "_" and hasattr(found, "__get__") and not is_field(thing, member):
                call = rest.rpartition(")")[0] + ")" if rest.startswith("(") else ""
                if text := inspect.getdoc(getattr(thing, member) if call else found):
                    yield f"**`{name}.{member}{call}`**: {markdown(text)}"


def is_field(cls, name):
    return name in getattr(cls, "_fields", ()) or name in getattr(cls, "__dataclass_fields__", ())


def page():
    parts = [INTRODUCTION.strip()]
    for module, things in groupby(public_things(), lambda each: each[0].rpartition(".")[0]):
        parts += [f"## `{module}`" if module else "## What calls return"]
        parts += [part for each in things for part in describe(*each)]
    return "\n\n".join(parts) + "\n"


def test_the_reference_is_up_to_date():
    assert PAGE.read_text("utf-8") == page(), "run this file to write the page again"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
