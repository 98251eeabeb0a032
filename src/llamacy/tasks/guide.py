"""Steering a chat's reply: what may come next depends on which part of the reply it is in.

Free text has no mask, and so costs nothing and is sampled as it would be without a guide. A grammar
takes over where a call begins, or where a constrained answer is due.

Only chats import this module, so that other programs start sooner. The code that they share with
`generate` makes its objects through `ChatRules.compiled` and `Grammars.guide`.
"""

import codecs
import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llamacy._support import arguments
from llamacy._support.arguments import Ids
from llamacy._support.warn import warn
from llamacy.chat.reply_formats import PLAIN, CallForm, ReplyFormat, format_of
from llamacy.chat.reply_parser import ReplyParser
from llamacy.chat.tool_schemas import parameters_by_name
from llamacy.chat.tools import Schema
from llamacy.model import Model
from llamacy.tasks.call_grammar import Lark, block_rule, closed_schema
from llamacy.tasks.constraint import Constraint, answer_rule
from llamacy.tasks.schemas import checked_schema, drop_unheld_patterns, joins_conditions
from llamacy.tokenizer import Tokenizer, codec_of, vocabulary_of

TOOL_CHOICES = ("auto", "none", "required")
_TOOL_NAME = re.compile(r"[\w.:/-]+")
# The tokens at the end of a prompt that are searched for the opening of the reasoning.
_N_TAIL = 24


@dataclass(frozen=True)
class ChatRules:
    """What the options of `chat` ask of each reply."""

    format: ReplyFormat = PLAIN
    tools: Mapping[str, Schema] = field(default_factory=dict)  # those that may be called
    must_call: bool = False
    only_one_call: bool = False
    may_reason: bool = False  # whether reasoning may come before a constrained answer
    max_reasoning_tokens: int | None = None
    has_answer: bool = False  # whether the content is constrained

    def with_answer(self) -> "ChatRules":
        """Returns the rules for a constrained answer, in which no text is taken for a marker."""
        marked = (form for form in self.format.calls if not form.starts_reply)
        calls = tuple(replace(form, starts_reply=True) for form in marked)
        if self.tools and not calls:
            raise ValueError("this model's calls cannot be told from a constrained answer")
        return replace(self, format=replace(self.format, calls=calls), has_answer=True)

    def compiled(self, model: Model, json_schema: Any, regex: Any) -> "Grammars":
        return Grammars(model, self, json_schema, regex)

    def parser(self, tokenizer: Tokenizer, prompt: Ids, seed: int) -> ReplyParser:
        """Returns a parser for a reply. Its calls get the same ids whenever it is made again."""
        tail = b"".join(codec_of(tokenizer).reply_bytes(i, False) for i in prompt[-_N_TAIL:])
        is_open = tail.rstrip().endswith(self.format.opens.encode())
        salt = b"%d %b" % (seed, prompt.tobytes()) if self.tools else b""
        may_reason = self.may_reason or not self.has_answer
        return ReplyParser(self.format, self.tools, is_open, salt, may_reason)


def _callable_tools(tools: list[Schema], tool_choice: str) -> dict[str, Schema]:
    by_name = parameters_by_name(tools)
    if len(by_name) < len(tools):
        raise ValueError("two tools have the same name")
    if bad := [name for name in by_name if not _TOOL_NAME.fullmatch(name)]:
        raise ValueError(
            f"a tool's name may have letters, digits and _.:/- only, not {bad[0]!r:.80}"
        )
    if tool_choice not in (*TOOL_CHOICES, *by_name) or (tool_choice == "required" and not tools):
        raise ValueError(f"tool_choice is {tool_choice!r:.80}, but the tools are {list(by_name)}")
    chosen = by_name if tool_choice in TOOL_CHOICES else [tool_choice]
    schemas = {name: checked_schema(by_name[name]) for name in chosen}
    for name, schema in schemas.items():
        for pattern in drop_unheld_patterns(schema):
            warn(f"calls of the tool {name} are not held to the pattern {pattern:.200}")
    return schemas


def can_reason(template: str) -> bool:
    return format_of(template).opens in template or "thinking" in template


def chat_rules(
    template: str,
    tools: list[Schema],
    tool_choice: str,
    thinking: bool | None,
    max_reasoning_tokens: int | None,
) -> ChatRules:
    """Checks those options of `chat`, for a model with this chat template."""
    format, by_name = format_of(template), _callable_tools(tools, tool_choice)
    must_call = tool_choice not in ("auto", "none")
    if by_name and not format.calls:
        problem = "llamacy does not know how this model writes a tool call"
        if must_call:
            raise ValueError(f"{problem}, so it cannot require one")
        warn(f"{problem}, so any call stays in the reply's content")
        by_name = {}
    if max_reasoning_tokens is not None:
        max_reasoning_tokens = arguments.integer("max_reasoning_tokens", max_reasoning_tokens)
    if thinking and not can_reason(template):
        warn("thinking=True changes nothing, since the chat template has no reasoning")
    # Unless it is asked for, `text` is the constrained answer alone, wherever the format allows.
    is_wanted = bool(thinking or (thinking is None and (by_name or format.answers)))
    return ChatRules(
        format,
        by_name,
        must_call,
        tool_choice not in TOOL_CHOICES,
        can_reason(template) and is_wanted,
        0 if thinking is False else max_reasoning_tokens,
    )


def _mask(n_tokens: int, tokens: Iterable[int], *, allowed: bool) -> bytearray:
    """Returns a bit for each token, in which only these `tokens` are allowed, or only they not."""
    bits = bytearray([0 if allowed else 255]) * (-(-n_tokens // 8))
    for token in tokens:
        bits[token // 8] ^= 1 << token % 8
    return bits


class Grammars:
    """The compiled grammars of one call of `chat`, which its replies copy."""

    def __init__(self, model: Model, rules: ChatRules, json_schema: Any, regex: Any) -> None:
        has_answer = json_schema is not None or regex is not None
        rules = rules.with_answer() if has_answer else rules
        self.rules, self.tokenizer = rules, model.tokenizer
        self._model, self._answer = model, (json_schema, regex)
        vocabulary, format = vocabulary_of(model.tokenizer), rules.format
        self._added = vocabulary.special | vocabulary.user_defined
        for name, parameters in rules.tools.items():
            self._check_tool(name, parameters)
        self.blocks = {form: self._block(form) for form in format.calls if rules.tools}
        if has_answer and rules.must_call:
            raise ValueError("a reply that must call a tool has no content to constrain")
        is_due = has_answer or rules.must_call
        self.opening = self._due(opens=rules.may_reason, resumes=False) if is_due else None

    @cached_property
    def after_reasoning(self) -> Constraint | None:
        return self.opening and self._due(opens=False, resumes=True)

    def _compile(self, lark: Lark, start: str) -> Constraint:
        return Constraint.compile(self._model, lark.grammar(start))

    def _check_tool(self, name: str, parameters: Schema) -> None:
        lark = Lark({})
        try:
            unheld = self._compile(lark, lark.json(closed_schema(parameters))).warnings
        except ValueError as error:
            raise ValueError(f"the parameters of the tool {name}: {error}") from None
        if joins_conditions(parameters) and self.rules.format.calls[0].syntax != "json":
            unheld.append("in this model's form of call, only one of several schemas binds")
        if unheld:
            warn(f"calls of the tool {name} are not held to all of its schema: {unheld[0]:.200}")

    def _block_rule(self, lark: Lark, form: CallForm) -> str:
        try:
            return block_rule(lark, form, self.rules.tools, self.rules.only_one_call)
        except RecursionError:
            raise ValueError("the parameters of a tool are nested too deeply") from None

    def _block(self, form: CallForm) -> Constraint:
        lark = Lark(self._added)
        return self._compile(lark, self._block_rule(lark, form))

    def _due(self, *, opens: bool, resumes: bool) -> Constraint:
        """Compiles what may come when the answer or the start of a call is due."""
        lark, format = Lark(self._added), self.rules.format
        choices = [lark.text(form.start) for form in list(self.blocks)[:1]]
        if not self.rules.must_call:
            header = lark.text("".join(format.answers[:1]))
            choices.append(f"{header} {answer_rule(self._model, lark, *self._answer)}")
        if opens:
            choices.append(lark.text(format.opens))
        before = lark.text(format.resumes) if format.resumes else r"/\n{0,2}/"
        return self._compile(lark, f"{before if resumes else ''} ({' | '.join(choices)})")

    @property
    def are_needed(self) -> bool:
        return bool(self.blocks or self.opening) or self.rules.max_reasoning_tokens is not None

    def guide(self, parser: ReplyParser) -> "Guide":
        return Guide(self, parser)


class Guide:
    """Follows one reply, with the methods of a Constraint."""

    def __init__(self, grammars: Grammars, parser: ReplyParser) -> None:
        self._grammars, self._parser = grammars, parser
        self._codec = codec_of(grammars.tokenizer)
        self._n_tokens = len(self._codec.vocabulary.tokens)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._constraint: Constraint | None = None
        self._forced: deque[int] = deque()
        self._n_reasoning = 0
        if not parser.in_reasoning:
            self._hold_to(grammars.opening)
        self._check_budget()

    def _hold_to(self, grammar: Constraint | None) -> None:
        self._constraint = grammar and grammar.copy()
        # The token that completed a marker may have gone on beyond it.
        if self._constraint and (beyond := "".join(self._parser.since_marker)):
            self._constraint.skip_if_allowed(self._codec.encode_literally(beyond))

    def _check_budget(self) -> None:
        rules = self._grammars.rules
        most = rules.max_reasoning_tokens
        is_spent = most is not None and self._n_reasoning >= most
        if self._parser.in_reasoning and is_spent and not self._forced:
            self._forced += self._codec.encode(rules.format.closes, True, continuing=True).tolist()

    def allowed(self) -> bytes | bytearray:
        """Returns a bit for each token, which is set if it may be next; or none, if all may."""
        if self._forced:
            return _mask(self._n_tokens, [self._forced[0]], allowed=True)
        if self._constraint:
            return self._constraint.allowed()
        if self._parser.in_reasoning and self._grammars.opening:
            return _mask(self._n_tokens, self._grammars.tokenizer.eos_ids, allowed=False)
        return b""

    def forced_tokens(self) -> list[int]:
        if self._constraint and not self._forced:
            return self._constraint.forced_tokens()
        return list(self._forced)

    def advance(self, token: int) -> bool:
        """Advances past `token`, and returns whether the reply is complete."""
        parser, grammars = self._parser, self._grammars
        was_reasoning, form, n_calls = self._parser.in_reasoning, parser.form, parser.n_calls
        if self._forced:
            self._forced.popleft()
        is_complete = self._constraint is not None and self._constraint.advance(token)
        parser.feed(self._decoder.decode(self._codec.reply_bytes(token, False)))
        if parser.n_calls > n_calls and grammars.rules.only_one_call:
            return True
        if parser.form and (not form or parser.n_calls > n_calls):
            self._hold_to(grammars.blocks[parser.form])
        elif self._parser.in_reasoning:
            self._constraint = None
            self._n_reasoning += was_reasoning
            self._check_budget()
        elif was_reasoning:
            self._forced.clear()
            self._hold_to(grammars.after_reasoning)
        elif parser.n_calls > n_calls:
            self._constraint = None
        else:
            return is_complete
        return False
