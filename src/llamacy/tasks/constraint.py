"""Holding a reply to a JSON schema or a regular expression, through llguidance."""

import json
import re
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamacy._support.arguments import Floats
from llamacy._support.extras import optional_module
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.tokenizer import Tokenizer, codec_of, vocabulary_of

# One way to lay JSON out, so that a model cannot write spaces for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_vocabularies: "weakref.WeakKeyDictionary[Tokenizer, Any]" = weakref.WeakKeyDictionary()


class _Vocabulary:
    """A tokenizer, as llguidance reads one. It must not keep the tokenizer alive."""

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


def _grammar(matcher: Any, json_schema: Any, regex: Any, spaced: bool) -> str:
    """If `spaced`, the reply starts with a space that is no part of its text."""
    if json_schema is not None and regex is not None:
        raise ValueError("give json_schema or regex, not both")
    if regex is not None:
        if isinstance(regex, re.Pattern) and not regex.flags & ~re.UNICODE:
            regex = regex.pattern
        if not isinstance(regex, str):
            raise TypeError(f"regex must be a string, with any flags inside it; not {regex!r:.60}")
        return str(matcher.grammar_from_regex(f" (?:{regex})" if spaced else regex))
    if hasattr(json_schema, "model_json_schema"):
        json_schema = json_schema.model_json_schema()
    if isinstance(json_schema, str):
        try:
            json_schema = json.loads(json_schema)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not valid JSON: {error}") from None
        if not isinstance(json_schema, dict):
            raise ValueError("json_schema must be a JSON object")
    if not isinstance(json_schema, Mapping):
        raise TypeError(f"json_schema must be a dict, not {type(json_schema).__name__}")
    schema = json.dumps({"x-guidance": _LAYOUT, **json_schema}, allow_nan=False)
    start = '" " value' if spaced else "value"
    return str(matcher.grammar_from_lark(f"start: {start}\nvalue: %json {schema}"))


class Constraint:
    """Where one reply stands in its grammar."""

    def __init__(self, matcher: Any, tokenizer: Tokenizer) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._check()

    @classmethod
    def compile(cls, model: Model, json_schema: Any, regex: Any) -> "Constraint":
        llguidance, tokenizer = optional_module("llguidance", "json"), model.tokenizer
        grammar = _grammar(
            llguidance.LLMatcher, json_schema, regex, model.decoder_start_id is not None
        )
        if tokenizer not in _vocabularies:
            wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
            _vocabularies[tokenizer] = llguidance.LLTokenizer(wrapper)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return cls(
            llguidance.LLMatcher(_vocabularies[tokenizer], grammar, log_level=0, limits=limits),
            tokenizer,
        )

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:400]
            raise ValueError(f"the constraint cannot be applied: {reason}")

    def started(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._tokenizer)

    def masked(self, logits: Floats) -> Floats:
        """With -inf for each token that may not come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
        allowed[[end for end in self._tokenizer.eos_ids if end < len(logits)]] = (
            self._matcher.is_accepting()
        )
        return np.where(allowed, logits, np.float32(-np.inf))

    def completed_by(self, token: int) -> bool:
        """Moves past the token, and says whether nothing more may follow."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())
