"""The public names, signatures and flags are those in golden/public-api.txt.

After a deliberate change, write the listing again and commit it:

    python tests/guarantees/test_public_api.py

Annotations are left out, because each version of Python prints them in its own way.
"""

import ast
import dataclasses
import importlib.util
import inspect
import pkgutil
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import llamacy
import llamacy.integrations
from llamacy.cli import _parser

LISTING = Path(__file__).parents[1] / "golden" / "public-api.txt"

# Classes that calls return or raise, and that users need not import.
RETURNED = (
    "_support.cpu.CPUInfo",
    "runtime.memory.Memory",
    "runtime.params.ContextParams",
    "tasks.classification.TokenLabels",
    "tasks.engine.EngineStats",
    "tasks.masks.FilledMasks",
    "tasks.surprisal.TokenLogprobs",
    "tasks.surprisal.Word",
    "tasks.perplexity.Perplexity",
    "tasks.stream.Stream",
    "tasks.waiting.Pending",
    "gguf.header.TensorEntry",
    "tensor.scheduler.Split",
    "gguf.types.TensorType",
    "runtime.timing.Perf",
    "runtime.timing.Profile",
)
PROTOCOLS = {
    f"__{name}__"
    for name in (
        *("add", "aiter", "anext", "array", "call", "contains", "dlpack", "dlpack_device"),
        *("enter", "exit", "getitem", "iter", "len", "mul", "next"),
    )
}


def signature(function):
    whole = inspect.signature(function)
    plain = [
        each.replace(annotation=each.empty)
        for each in whole.parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(plain))


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "llamacy"


def attributes(cls):
    """The fields of a record, and whatever a method assigns to `self`."""
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls))
    yield from getattr(cls, "_fields", ())
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def members(cls):
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            if isinstance(member, classmethod | staticmethod):
                found[name] = f"{signature(member.__func__)} [{type(member).__name__}]"
            elif inspect.isfunction(member):
                found[name] = signature(member)
            else:
                settable = getattr(member, "fset", None) or getattr(member, "_settable", False)
                found[name] = " [settable]" if settable else ""
        found = dict.fromkeys(attributes(base), "") | found
    return {name: found[name] for name in sorted(found) if name[0] != "_" or name in PROTOCOLS}


def describe(name, thing, constructed=True):
    if inspect.isfunction(thing):
        yield f"{name}{signature(thing)}"
    elif inspect.isclass(thing):
        constructed &= inspect.isfunction(thing.__init__)
        errors = [base.__name__ for base in thing.__bases__ if issubclass(base, Exception)]
        bases = f" [{', '.join(errors)}]" if errors else ""
        yield f"class {name}{signature(thing.__init__) if constructed else ''}{bases}"
        yield from (f"    {name}.{member}{rest}" for member, rest in members(thing).items())
    else:
        yield name


def without_its_extra(name):
    """A fresh copy of an integration, so that the listing is the same whatever is installed."""
    extra = mock.Mock(register_model=lambda name: lambda cls: cls)
    for base in ("TemplateLM", "TransformerMixin", "BaseEstimator"):
        setattr(extra, base, type(base, (), {}))
    module = importlib.util.module_from_spec(importlib.util.find_spec(name))
    with mock.patch("llamacy._support.extras.optional_module", return_value=extra):
        module.__spec__.loader.exec_module(module)
    return module


def public_things():
    """Gives each name, its object, and whether users construct that."""
    for module in (llamacy, llamacy.tensor):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name), True
    for path in RETURNED:
        module, _, name = path.rpartition(".")
        yield name, getattr(importlib.import_module(f"llamacy.{module}"), name), False
    for found in pkgutil.iter_modules(llamacy.integrations.__path__, "llamacy.integrations."):
        module = without_its_extra(found.name)
        with mock.patch.dict(sys.modules, {found.name: module}):
            for name, thing in sorted(vars(module).items()):
                if name[0] != "_" and getattr(thing, "__module__", None) == found.name:
                    yield f"{found.name}.{name}", thing, True


def library():
    for name, thing, constructed in public_things():
        yield from describe(name, thing, constructed)


def flags(command, parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from flags(f"{command} {name}", subparser)
        elif action.dest != "help":
            takes = {None: "VALUE", 0: "", "?": "[VALUE]", "*": "[VALUE...]", "+": "VALUE..."}
            words = [
                command,
                "/".join(action.option_strings) or f"{action.dest}:",
                "|".join(action.choices or ()) or takes[action.nargs],
                "(required)" if action.required and action.option_strings else "",
                f"= {action.default!r}" if action.nargs != 0 and action.default is not None else "",
            ]
            yield " ".join(filter(None, words))


def listing():
    with mock.patch("llamacy.cli.bench.default_threads", return_value="CORES"):
        return [*library(), *flags("$ llamacy", _parser())]


def test_the_api_is_as_listed():
    expected = LISTING.read_text("utf-8").splitlines()
    assert listing() == expected, "if that is meant, run this file to write the listing again"


def public_functions():
    """Gives each name, its function, and its docstring. A class's explains its constructor."""
    for name, thing, constructed in public_things():
        if inspect.isfunction(thing):
            yield name, thing, thing.__doc__
        elif inspect.isclass(thing):
            constructed &= inspect.isfunction(thing.__init__)
            yield name, thing.__init__ if constructed else lambda: None, thing.__doc__
            for member in members(thing):
                function = getattr(thing, member, None)
                if member[0] != "_" and (
                    inspect.isfunction(function) or inspect.ismethod(function)
                ):
                    yield f"{name}.{member}", function, inspect.getdoc(function)


def test_every_function_explains_its_parameters():
    """A docstring has each parameter as an entry under "Args:", or in backquotes."""
    unexplained = []
    for name, function, text in public_functions():
        if not text:
            unexplained.append(f"{name} has no docstring")
        unexplained += [
            f"{name} does not explain {each}"
            for each in inspect.signature(function).parameters
            if each != "self" and not re.search(rf"(?m)`\**{each}\b|^ +\**{each}:", text or "")
        ]
    assert not unexplained, "\n".join(unexplained)


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in listing()), "utf-8")
