"""Jinja's sandbox, with limits on time and memory, since templates come in untrusted model files.

Every step that can loop or make a value is charged to the running render's `_Budget`. For the few
operations whose result can be far larger than their operands, the cost is checked before they run.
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
from jinja2.exceptions import SecurityError, TemplateSyntaxError
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_TEMPLATE_LENGTH = 1 << 18
MAX_SECONDS, _SECONDS_PER_MESSAGE = 5, 0.02
MAX_WIDTH = 4096  # of padding and indents, and in bits of an integer
# No value may be longer than this many characters, plus so many times the template's arguments.
_SPARE_LENGTH, _GROWTH = 1 << 20, 8
# All values together may be this many times that length. The limit grows with the messages,
# because some templates copy their whole text for each one.
_COPIES, _COPIES_PER_MESSAGE = 256, 4

# These filters and methods take a width or a count.
_PADDING = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "zfill"}
# These may take time in proportion to the text's length times their argument's.
_SEARCHING = {"lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"}
# No chat template needs these, and their cost is hard to bound in advance.
_BLOCKED = {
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
    """The template called `raise_exception`, because it does not accept the messages."""


class BrokenTemplateError(ValueError):
    """The template is not valid Jinja, or went beyond a limit."""


class _Budget:
    """The time and the amount of text that one render has left."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        n_messages = len(variables["messages"])
        self._seconds = MAX_SECONDS + _SECONDS_PER_MESSAGE * n_messages
        self._deadline = time.thread_time() + self._seconds
        # Sizes are cached by id, since the sandbox lets no container change. Each container is kept
        # alive, so that no other object takes its id.
        self._sizes: dict[int, tuple[object, int]] = {}
        self.max_length = _SPARE_LENGTH + _GROWTH * self.size(variables)
        self._left = (_COPIES + _COPIES_PER_MESSAGE * n_messages) * self.max_length

    def size(self, value: Any) -> int:
        """Estimates the length of a value's text, counting a shared part each time it occurs."""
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
        """Refuses one operation of too many `steps`, since the deadline cannot interrupt it."""
        if steps > _COPIES * self.max_length:
            raise SecurityError("one of its operations is more work than the limit allows")

    def check_length(self, length: int) -> None:
        if length > self.max_length:
            raise SecurityError(f"it makes a value longer than the limit of {self.max_length}")


_budget: ContextVar[_Budget] = ContextVar("budget")


def _check_width(width: int) -> None:
    if abs(width) > MAX_WIDTH:
        raise SecurityError(f"it has a width or a number beyond the limit of {MAX_WIDTH} places")


def _counted(value: Any) -> Any:
    """Charges a value that the template has made to the budget, and returns it."""
    budget = _budget.get()
    if isinstance(value, int):
        _check_width(value.bit_length())
    budget.check_length(budget.size(value))
    # An item of a container takes eight bytes.
    length = len(value) if isinstance(value, Collection) else 0
    budget.spend(length if isinstance(value, str) else 8 * length)
    return value


def _check_format_cost(pattern: str, arguments: Any, *, braces: bool) -> None:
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


def _check_cost(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses a call of the filter or method `name` whose result or work would be too large."""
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
    """Wraps a filter or a test so that each call is charged, also when `map` and others call it."""
    # Jinja passes some filters its context or environment before their subject.
    n_leading = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def call(*given: Any, **options: Any) -> Any:
        subject, arguments = given[n_leading], given[n_leading + 1 :]
        if name in ("join", "sum"):
            subject = list(subject)
        if name == "unique":
            subject = map(_counted, subject)
        if name == "format":
            _check_format_cost(str(subject), [arguments, options], braces=False)
        # Keywords go in reverse order of name, which puts `old` before `new` for `replace`.
        _check_cost(name, subject, [*arguments, *(options[key] for key in sorted(options)[::-1])])
        return _counted(function(*given[:n_leading], subject, *arguments, **options))

    return call


class _OpaqueNamespace(Namespace):
    """A namespace that prints none of its contents, which can change after they are measured."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        blocked = attr in _BLOCKED and callable(value)
        return not blocked and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Charges each lookup, since a filter may follow a long path for each of many items."""
        _budget.get().spend(1)
        return super().getitem(obj, argument)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (formats := super().wrap_str_format(value)) is None:
            return None

        def checked(*arguments: Any, **options: Any) -> str:
            _check_format_cost(value.__self__, [arguments, options], braces=True)
            return formats(*arguments, **options)

        return checked

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        name, subject = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if isinstance(subject, str) and name == "join" and arguments:
            arguments = (list(arguments[0]),)
            _check_cost(name, arguments[0], [subject])
        elif isinstance(subject, str):
            given = [value for key, value in options.items() if not key.startswith("_")]
            _check_cost(name, subject, [*arguments, *given])
        elif function in (dict, _OpaqueNamespace) and arguments:
            # The keys may all have the same hash, which makes building a dict quadratic.
            arguments = (arguments[0] if isinstance(arguments[0], Mapping) else list(arguments[0]),)
            _budget.get().check_work(len(arguments[0]) ** 2)
        return _counted(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _check_format_cost(left, right, braces=False)
        if operator == "**" and isinstance(right, int):
            _check_width(right)
        for repeated, count in ((left, right), (right, left)):
            if operator == "*" and isinstance(repeated, Collection) and isinstance(count, int):
                _budget.get().check_length(len(repeated) * count)
        return super().call_binop(context, operator, left, right)


def _filter_node(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Metering(NodeTransformer):
    """Rewrites a template so that loops, and values that no call makes, are charged too."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_filter_node("string", part) for part in node.nodes]
        if isinstance(node, nodes.Concat):
            return _filter_node("joined", nodes.List(node.nodes))
        if isinstance(node, nodes.For):
            node.iter = _filter_node("counted", node.iter)
            node.test = node.test and _filter_node("counted", node.test)
            # This filter takes the context, so that Jinja cannot fold it into a constant.
            node.body.insert(0, nodes.ExprStmt(_filter_node("tick", nodes.Const(None))))
        makers = nodes.BinExpr | nodes.Compare | nodes.Dict | nodes.List
        made = isinstance(node, makers | nodes.Tuple) and getattr(node, "ctx", "load") == "load"
        sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return _filter_node("counted", node) if made or sliced else node


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks the assistant's text and does not change it."""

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
def _compile(template: str) -> Any:
    if len(template) > MAX_TEMPLATE_LENGTH:
        raise SecurityError(f"it is longer than the limit of {MAX_TEMPLATE_LENGTH} characters")
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    for name in _BLOCKED:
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
        "namespace": _OpaqueNamespace,
        "raise_exception": _refuse,
        "strftime_now": _now,
    }
    return sandbox.from_string(_Metering().visit(sandbox.parse(template)).set_environment(sandbox))


def render(template: str, variables: Mapping[str, Any]) -> str:
    """Renders a template within the limits. Its failures are raised as ValueError."""
    token = _budget.set(_Budget(variables))
    try:
        return _joined(_compile(template).generate(variables))
    except (RefusedMessagesError, MemoryError):
        raise
    except Exception as error:
        is_broken = isinstance(error, SecurityError | TemplateSyntaxError | RecursionError)
        error_type = BrokenTemplateError if is_broken else ValueError
        raise error_type(f"the chat template failed: {type(error).__name__}: {error}") from error
    finally:
        _budget.reset(token)
