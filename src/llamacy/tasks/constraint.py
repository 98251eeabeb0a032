"""Constrained decoding to a JSON schema or a regular expression, through llguidance."""

import re
import weakref
from typing import Any

from llamacy._support.extras import optional_module
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.tasks.call_grammar import Lark
from llamacy.tasks.schemas import checked_schema
from llamacy.tokenizer import Tokenizer, codec_of, vocabulary_of

# The whitespace of JSON is fixed, so that a model cannot generate spaces without end.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_INTERRUPTED = r"panic: .*KeyboardInterrupt"
_vocabularies: "weakref.WeakKeyDictionary[Tokenizer, Any]" = weakref.WeakKeyDictionary()


class _Vocabulary:
    """A tokenizer with the interface that llguidance expects.

    It refers to the tokenizer weakly, or its entry in `_vocabularies` would never be freed.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocabulary = vocabulary_of(tokenizer)
        if not tokenizer.eos_ids:
            raise UnsupportedError("a constraint needs a model that has an end token")
        self.eos_token_id = min(tokenizer.eos_ids)
        self.tokens = [vocabulary.token_bytes(i) for i in range(len(vocabulary.tokens))]
        self.special_token_ids = sorted({*vocabulary.special.values(), *tokenizer.eos_ids})
        self._encode = weakref.WeakMethod(codec_of(tokenizer).encode_literally)

    def __call__(self, text: str) -> list[int]:
        encode = self._encode()
        if not isinstance(text, str) or encode is None:
            raise TypeError("only text can be encoded")
        return encode(text)


def answer_rule(model: Model, lark: Lark, json_schema: Any, regex: Any) -> str:
    """Adds the rule for a schema or a regular expression, and returns what matches it."""
    if json_schema is not None and regex is not None:
        raise ValueError("give json_schema or regex, not both")
    # An encoder-decoder's reply starts with a space, which is stripped from its text.
    space = "" if model.decoder_start_id is None else " "
    if regex is None:
        return f'"{space}" ' * bool(space) + lark.json(checked_schema(json_schema), _JSON_LAYOUT)
    if isinstance(regex, re.Pattern) and not regex.flags & ~re.UNICODE:
        regex = regex.pattern
    if not isinstance(regex, str):
        raise TypeError(f"regex must be a string, with any flags inside it; not {regex!r:.60}")
    to_lark = optional_module("llguidance", "json").regex_to_lark
    return f"/{to_lark(f' (?:{regex})' if space else regex, '')}/"


class Constraint:
    """A grammar, and how far one reply has advanced through it."""

    def __init__(self, matcher: Any, tokenizer: Tokenizer) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._check()

    @classmethod
    def of_answer(cls, model: Model, json_schema: Any, regex: Any) -> "Constraint":
        """Returns a constraint at the start of the grammar for `json_schema` or `regex`."""
        lark = Lark({})
        return cls.compile(model, lark.grammar(answer_rule(model, lark, json_schema, regex)))

    @classmethod
    def compile(cls, model: Model, lark: str) -> "Constraint":
        llguidance, tokenizer = optional_module("llguidance", "json"), model.tokenizer
        grammar = llguidance.LLMatcher.grammar_from_lark(lark)
        if tokenizer not in _vocabularies:
            wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
            _vocabularies[tokenizer] = llguidance.LLTokenizer(wrapper)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return cls(
            llguidance.LLMatcher(_vocabularies[tokenizer], grammar, log_level=0, limits=limits),
            tokenizer,
        )

    def _check_interrupt(self) -> None:
        """Ctrl-C in our tokenizer, which llguidance calls, comes back as an error of its own."""
        if self._matcher.is_error() and re.match(_INTERRUPTED, self._matcher.get_error()):
            raise KeyboardInterrupt

    def _check(self) -> None:
        self._check_interrupt()
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:400]
            raise ValueError(f"the constraint cannot be applied: {reason}")

    @property
    def warnings(self) -> list[str]:
        return list(self._matcher.get_grammar_warnings())

    def skip_if_allowed(self, tokens: list[int]) -> None:
        if self._matcher.validate_tokens(tokens) == len(tokens):
            self._matcher.consume_tokens(tokens)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._tokenizer)

    def allowed(self) -> bytearray:
        """Returns a bit for each token, which is set if the token may be next."""
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        may_end = self._matcher.is_accepting()
        for token in self._tokenizer.eos_ids:
            bits[token // 8] = bits[token // 8] & ~(1 << token % 8) | may_end << token % 8
        return bits

    def forced_tokens(self) -> list[int]:
        """Returns the usual tokens of the text that must come next. Others may spell it too."""
        tokens = list(self._matcher.compute_ff_tokens())
        self._check_interrupt()
        return tokens

    def advance(self, token: int) -> bool:
        """Advances past `token`, and returns whether the grammar allows nothing after it."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())
