"""Jinja's sandbox, with limits on a template's time and memory: templates come with model files.

Every step that can loop or make a value goes through the running render's `_Budget`. The few
operations whose result can be far larger than their operands are priced before they run.
"""

import functools
import json
import re
import string
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SOURCE = 1 << 18
MAX_SECONDS = 5
MAX_WIDTH = 4096  # of padding and indents, and in bits of an integer
# No value may be longer than this many characters, plus so many times the template's arguments.
_SPARE_LENGTH, _GROWTH = 1 << 20, 8
_TOTAL_LENGTHS = 256  # of such values, in all

# By name, of filters and methods. Their work is their subject's length times an argument's.
_MULTIPLYING = {
    *("batch", "center", "expandtabs", "indent", "join", "ljust", "lstrip", "replace", "rfind"),
    *("rindex", "rjust", "round", "rpartition", "rsplit", "rstrip", "slice", "strip", "sum"),
    *("tojson", "trim", "zfill"),
}
# No chat needs these, and they cannot be priced so simply.
_WITHHELD = {"encode", "lipsum", "striptags", "to_bytes", "translate", "urlize", "wordwrap"}


class RefusedMessagesError(ValueError):
    """The template itself objects to the messages."""


class _Budget:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        # Containers never change here. Each is kept, so that its id stays its own.
        self._sizes: dict[int, tuple[object, int]] = {}
        self.longest = _SPARE_LENGTH + _GROWTH * self.size(variables)
        self._left = _TOTAL_LENGTHS * self.longest

    def size(self, value: Any) -> int:
        """About the length of its text, which counts a shared part each time that it occurs."""
        if isinstance(value, str | range):
            return 1 + len(value)
        if isinstance(value, Undefined) or not isinstance(value, Collection):
            return len(repr(value))
        if id(value) not in self._sizes:
            parts = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._sizes[id(value)] = value, 1 + sum(map(self.size, parts))
        return self._sizes[id(value)][1]

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise SecurityError("it makes more text in all than the limit allows")
        if time.thread_time() > self._deadline:
            raise SecurityError(f"it runs for longer than the limit of {MAX_SECONDS} seconds")

    def check_length(self, length: int) -> None:
        if length > self.longest:
            raise SecurityError(f"it makes a value longer than the limit of {self.longest}")


_budget: ContextVar[_Budget] = ContextVar("budget")


def _check_width(width: int) -> None:
    if abs(width) > MAX_WIDTH:
        raise SecurityError(f"it has a width or a number beyond the limit of {MAX_WIDTH} places")


def _counted(value: Any) -> Any:
    budget = _budget.get()
    if isinstance(value, int):
        _check_width(value.bit_length())
    budget.check_length(budget.size(value))
    # An item of a container takes eight bytes.
    length = len(value) if isinstance(value, Collection) else 0
    budget.spend(length if isinstance(value, str) else 8 * length)
    return value


def _price_format(pattern: str, arguments: Any, *, braces: bool) -> None:
    if braces:
        fields = [spec for _, _, spec, _ in string.Formatter().parse(pattern) if spec is not None]
    else:
        fields = re.findall(r"[%)][-+ #\d.*]*", pattern)
    for field in fields:
        if "{" in field or (not braces and "*" in field):
            raise SecurityError("a format's width must be written in the format")
        for digits in re.findall(r"\d+", field):
            _check_width(int(digits))
    budget = _budget.get()
    budget.spend(len(fields) * (MAX_WIDTH + budget.size(arguments)))


def _price(name: str, subject: Any, arguments: list[Any]) -> None:
    if name not in _MULTIPLYING:
        return
    budget = _budget.get()
    for each in arguments:
        _check_width(each if isinstance(each, int) else 0)
    widest = max((abs(x) if isinstance(x, int) else budget.size(x) for x in arguments), default=1)
    if name == "replace" and arguments[1:]:
        budget.spend(str(subject).count(str(arguments[0])) * widest)
    elif name == "join":
        budget.spend(len(subject) * widest)
    else:
        budget.spend(budget.size(subject) * (budget.size(subject) if name == "sum" else widest))


def _metered(name: str, function: Any) -> Callable[..., Any]:
    """A filter or a test, which others such as `map` may call many times."""
    at = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def call(*given: Any, **options: Any) -> Any:
        subject, arguments = given[at], given[at + 1 :]
        if name in ("join", "sum"):
            subject = list(subject)
        if name == "format":
            _price_format(str(subject), [arguments, options], braces=False)
        # In the order of their names, `old` comes after `new`.
        _price(name, subject, [*arguments, *(options[key] for key in sorted(options)[::-1])])
        return _counted(function(*given[:at], subject, *arguments, **options))

    return call


class _Opaque(Namespace):
    """A namespace changes, so its text cannot be priced."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        withheld = attr in _WITHHELD and callable(value)
        return not withheld and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (formats := super().wrap_str_format(value)) is None:
            return None

        def priced(*arguments: Any, **options: Any) -> str:
            _price_format(value.__self__, [arguments, options], braces=True)
            return formats(*arguments, **options)

        return priced

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        name, subject = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if isinstance(subject, str) and name == "join" and arguments:
            arguments = (list(arguments[0]),)
            _price(name, arguments[0], [subject])
        elif isinstance(subject, str):
            given = [value for key, value in options.items() if not key.startswith("_")]
            _price(name, subject, [*arguments, *given])
        return _counted(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _price_format(left, right, braces=False)
        if operator == "**" and isinstance(right, int):
            _check_width(right)
        for repeated, count in ((left, right), (right, left)):
            if operator == "*" and isinstance(repeated, Collection) and isinstance(count, int):
                _budget.get().check_length(len(repeated) * count)
        return super().call_binop(context, operator, left, right)


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Metering(NodeTransformer):
    """Sends the values that are not made by a call through the budget."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("string", part) for part in node.nodes]
        if isinstance(node, nodes.For):
            node.iter = _through("counted", node.iter)
            node.test = node.test and _through("counted", node.test)
            # This filter takes the context, so that it is not worked out ahead of time.
            node.body.insert(0, nodes.ExprStmt(_through("tick", nodes.Const(None))))
        makers = nodes.BinExpr | nodes.Compare | nodes.Concat | nodes.Dict | nodes.List
        made = isinstance(node, makers | nodes.Tuple) and getattr(node, "ctx", "load") == "load"
        sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _through("counted", node) if made or sliced else node


class _GenerationTag(Extension):
    """Templates mark the assistant's words with this. It does not change the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise RefusedMessagesError(f"the chat template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    pieces: Iterator[str] = json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value)
    return "".join(map(_counted, pieces))


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> Any:
    if len(source) > MAX_SOURCE:
        raise SecurityError(f"it is longer than the limit of {MAX_SOURCE} characters")
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    for name in _WITHHELD:
        sandbox.filters.pop(name, None)
        sandbox.globals.pop(name, None)
    sandbox.filters = {name: _metered(name, each) for name, each in sandbox.filters.items()}
    sandbox.tests = {name: _metered(name, each) for name, each in sandbox.tests.items()}
    sandbox.filters |= {"counted": _counted, "tick": pass_context(lambda _, x: _counted(x))}
    sandbox.globals |= {
        "namespace": _Opaque,
        "raise_exception": _refuse,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    }
    return sandbox.from_string(_Metering().visit(sandbox.parse(source)).set_environment(sandbox))


def render(source: str, variables: Mapping[str, Any], blame: type[Exception]) -> str:
    before = _budget.set(budget := _Budget(variables))
    try:
        pieces, length = [], 0
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            budget.check_length(length := length + len(piece))
        return "".join(pieces)
    except (RefusedMessagesError, MemoryError):
        raise
    except Exception as error:
        raise blame(f"the chat template failed: {type(error).__name__}: {error}") from error
    finally:
        _budget.reset(before)
