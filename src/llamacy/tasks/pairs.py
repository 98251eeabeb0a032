"""Joining two texts into one input, as a reranker or a classifier of pairs was trained on."""

import json
import re

import numpy as np

from llamacy._support.arguments import Ids
from llamacy._support.resource import handle_of
from llamacy._support.settings import Settings
from llamacy.chat.options import ChatOptions
from llamacy.errors import UnsupportedError
from llamacy.formats.sentence_folder import USES_TEMPLATE
from llamacy.model import Model
from llamacy.modeling.architecture import Encoder
from llamacy.tasks import inputs
from llamacy.tasks.texts import chosen_prompt, too_long
from llamacy.tokenizer import vocabulary_of

_LLAMA_CPP_TEMPLATE = "tokenizer.chat_template.rerank"


def _as_jinja(template: str) -> str:
    """Translates llama.cpp's template for reranking, which is text with {query} and {document}."""
    known = {"{query}": "messages[-2].content", "{document}": "messages[-1].content"}
    parts = re.split(r"(\{query\}|\{document\})", template)
    return "".join(f"{{{{ {known.get(p) or json.dumps(p, ensure_ascii=False)} }}}}" for p in parts)


class Pairs:
    """Encodes pairs of texts in at most `limit` tokens, with the options of `rerank`."""

    def __init__(
        self,
        model: Model,
        limit: int,
        truncate: bool,
        parse_special: bool,
        prompt: str | None = None,
    ) -> None:
        self._model, self._limit, self._truncate = model, limit, truncate
        self._parse_special, self._prompt = parse_special, chosen_prompt(model, prompt)
        self._chat: ChatOptions | None = None
        settings = Settings(model.metadata)
        if USES_TEMPLATE in settings:
            self._chat = ChatOptions(
                settings.flag(USES_TEMPLATE, False), parse_special=parse_special
            )
        elif _LLAMA_CPP_TEMPLATE in settings:
            if prompt:
                raise UnsupportedError(
                    "this file's template has its own instruction, and no prompt"
                )
            template = _as_jinja(settings.text(_LLAMA_CPP_TEMPLATE))
            self._chat = ChatOptions(False, template, parse_special=parse_special)
        self._latest: tuple[str, Ids] | None = (
            None  # a first text, which is often that of many pairs
        )

    def encode(self, first: str, second: str) -> tuple[Ids, Ids | None]:
        """Returns a pair's ids, and any token types."""
        if not isinstance(second, str):
            raise TypeError(f"text must be a str, not {type(second).__name__}")
        if self._chat:
            return self._through_template(first, second, self._chat), None
        return self._side_by_side(self._prompt + first, second)

    def _through_template(self, query: str, document: str, options: ChatOptions) -> Ids:
        """Truncation cuts the document, so that the template's end stays."""
        turns = [("system", self._prompt)] * bool(self._prompt) + [("query", query)]
        while True:
            chat = [
                {"role": role, "content": text} for role, text in (*turns, ("document", document))
            ]
            ids = inputs.chat_ids(self._model, chat, options)
            if (excess := len(ids) - self._limit) <= 0:
                return ids
            if not self._truncate or not document:
                raise too_long(len(ids), self._limit)
            _, offsets = self._model.tokenizer.encode_with_offsets(document, add_special=False)
            end = offsets[-excess, 0] if excess < len(offsets) else 0
            document = document[: min(end, len(document) - 1)]

    def _marks(self) -> tuple[list[int], list[int], list[int]]:
        """Returns the tokens before the first text, between the two, and after the second."""
        v = vocabulary_of(self._model.tokenizer)
        architecture = handle_of(self._model).definition.architecture
        if not isinstance(architecture, Encoder):
            start = [v.bos] if v.add_bos and v.bos is not None else []
            end = [v.eos] if v.add_eos and v.eos is not None else []
            return start, end + start, end
        if v.bos is None or v.eos is None:
            raise UnsupportedError(
                "a pair needs a vocabulary with tokens that begin and end a text"
            )
        # BERT marks the second text with token type 1, and RoBERTa with a second separator.
        return [v.bos], [v.eos] * (architecture.n_separators or 1 + (v.family != "bert")), [v.eos]

    def _side_by_side(self, first_text: str, second_text: str) -> tuple[Ids, Ids | None]:
        """Truncation cuts the longer of the two first."""
        model, limit = self._model, self._limit
        if not self._latest or self._latest[0] != first_text:
            self._latest = first_text, inputs.text_ids(model, first_text, self._parse_special)
        first, (start, middle, end) = self._latest[1], self._marks()
        enough = limit + len(first) if self._truncate else None
        second = inputs.text_ids(model, second_text, self._parse_special, enough=enough)
        budget = limit - len(start + middle + end)
        if (length := len(first) + len(second)) > budget:
            if not self._truncate or budget < 2:
                raise too_long(length + limit - budget, limit)
            shorter = min(len(first), len(second), budget // 2)
            kept = shorter if len(first) <= len(second) else budget - shorter
            first, second = first[:kept], second[: budget - kept]
        ids = inputs.token_ids(model, np.array([*start, *first, *middle, *second, *end], np.int32))
        if len(middle) != 1 or handle_of(model).definition.declared.n_token_types < 2:
            return ids, None
        return ids, (np.arange(len(ids)) >= len(first) + 2).astype(np.int32)
