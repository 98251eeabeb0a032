"""Jinja's sandbox, with limits on a template's time and memory: templates come with model files.

Every step that can loop or make a value goes through the running render's `_Budget`. The few
operations whose result can be far larger than their operands are priced before they run.
"""

import functools
import json
import re
import string
import time
from collections.abc import Callable, Collection, Iterable, Mapping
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
MAX_SECONDS, _SECONDS_A_MESSAGE = 5, 0.02
MAX_WIDTH = 4096  # of padding and indents, and in bits of an integer
# No value may be longer than this many characters, plus so many times the template's arguments.
_SPARE_LENGTH, _GROWTH = 1 << 20, 8
# Of such values in all. Some templates copy their whole text for each message.
_COPIES, _COPIES_A_MESSAGE = 256, 4

# By name, of filters and methods.
_PADDING = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "zfill"}
_SEARCHING = {"lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"}
# No chat needs these, and they cannot be priced so simply.
_WITHHELD = {
    "encode",
    "fromkeys",
    "to_bytes",
    "translate",
    "lipsum",
    "striptags",
    "urlize",
    "wordwrap",
}


class RefusedMessagesError(ValueError):
    """The template itself objects to the messages."""


class _Budget:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        n_messages = len(variables["messages"])
        self._seconds = MAX_SECONDS + _SECONDS_A_MESSAGE * n_messages
        self._deadline = time.thread_time() + self._seconds
        # Containers never change here. Each is kept, so that its id stays its own.
        self._sizes: dict[int, tuple[object, int]] = {}
        self.longest = _SPARE_LENGTH + _GROWTH * self.size(variables)
        self._left = (_COPIES + _COPIES_A_MESSAGE * n_messages) * self.longest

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
            raise SecurityError(f"it runs for longer than the limit of {self._seconds:.0f} seconds")

    def check_work(self, steps: int) -> None:
        """Of one operation, which the clock cannot interrupt."""
        if steps > _COPIES * self.longest:
            raise SecurityError("one of its operations is more work than the limit allows")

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
        fields = re.findall(("[%)]" if "%(" in pattern else "%") + r"[-+ #\d.*]*", pattern)
    for field in fields:
        if "{" in field or (not braces and "*" in field):
            raise SecurityError("a format's width must be written in the format")
        for digits in re.findall(r"\d+", field):
            _check_width(int(digits))
    budget = _budget.get()
    budget.check_work(16 * len(fields) * (MAX_WIDTH + budget.size(arguments)))


def _price(name: str, subject: Any, arguments: list[Any]) -> None:
    budget = _budget.get()
    texts = [each for each in arguments if isinstance(each, str)]
    widest = max(map(len, texts), default=1)
    if name in _PADDING or name == "tojson":
        _check_width(widest := max([widest, *(abs(x) for x in arguments if isinstance(x, int))]))
    if name in ("indent", "expandtabs"):
        budget.check_length(len(re.findall(r"[^\S ]", str(subject))) * widest)
    elif name == "replace" and arguments[1:]:
        budget.check_length(str(subject).count(str(arguments[0])) * len(str(arguments[1])))
    elif name == "join" and arguments:
        budget.check_length(len(subject) * max(map(budget.size, arguments)))
    elif name in _SEARCHING:
        budget.check_work(budget.size(subject) * widest)
    elif name == "sum":
        budget.check_work(budget.size(subject) ** 2)


def _metered(name: str, function: Any) -> Callable[..., Any]:
    """A filter or a test, which others such as `map` may call many times."""
    at = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def call(*given: Any, **options: Any) -> Any:
        subject, arguments = given[at], given[at + 1 :]
        if name in ("join", "sum"):
            subject = list(subject)
        if name == "unique":
            subject = map(_counted, subject)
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

    def getitem(self, obj: Any, argument: Any) -> Any:
        """A filter may follow a long path of these for each of many items."""
        _budget.get().spend(1)
        return super().getitem(obj, argument)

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
        elif function in (dict, _Opaque) and arguments:
            # Its keys may all have one hash.
            arguments = (arguments[0] if isinstance(arguments[0], Mapping) else list(arguments[0]),)
            _budget.get().check_work(len(arguments[0]) ** 2)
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
        if isinstance(node, nodes.Concat):
            return _through("joined", nodes.List(node.nodes))
        if isinstance(node, nodes.For):
            node.iter = _through("counted", node.iter)
            node.test = node.test and _through("counted", node.test)
            # This filter takes the context, so that it is not worked out ahead of time.
            node.body.insert(0, nodes.ExprStmt(_through("tick", nodes.Const(None))))
        makers = nodes.BinExpr | nodes.Compare | nodes.Dict | nodes.List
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


def _now(pattern: str) -> str:
    _check_width(len(pattern))
    return datetime.now().strftime(pattern)


def _joined(pieces: Iterable[str]) -> str:
    budget, kept, length = _budget.get(), [], 0
    for piece in pieces:
        kept.append(piece)
        budget.check_length(length := length + len(piece))
    return "".join(kept)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return _joined(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))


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
    sandbox.filters |= {
        "counted": _counted,
        "joined": _joined,
        "tick": pass_context(lambda _, x: _counted(x)),
    }
    sandbox.globals |= {
        "namespace": _Opaque,
        "raise_exception": _refuse,
        "strftime_now": _now,
    }
    return sandbox.from_string(_Metering().visit(sandbox.parse(source)).set_environment(sandbox))


def render(source: str, variables: Mapping[str, Any], blame: type[Exception]) -> str:
    before = _budget.set(_Budget(variables))
    try:
        return _joined(_compile(source).generate(variables))
    except (RefusedMessagesError, MemoryError):
        raise
    except Exception as error:
        raise blame(f"the chat template failed: {type(error).__name__}: {error}") from error
    finally:
        _budget.reset(before)
