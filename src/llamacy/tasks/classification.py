"""Classifying whole texts, and each token of a text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy._support.exact import softmax
from llamacy._support.progress import Progress
from llamacy.chat.messages import Messages
from llamacy.engine.request import Reading, TextRequest
from llamacy.modeling.classifier import Classifier
from llamacy.tasks import inputs
from llamacy.tasks.jobs import ManyInputs
from llamacy.tasks.pairs import Pairs
from llamacy.tasks.texts import (
    OneText,
    classified,
    classifier_of,
    fitted_ids,
    max_tokens,
    too_long,
    values_of,
)
from llamacy.tasks.waiting import finish
from llamacy.tasks.workspace import Target, model_of


def _probabilities(classifier: Classifier, scores: Floats) -> Floats:
    """Applies what transformers' pipelines do: a softmax, a sigmoid, or nothing."""
    if classifier.problem == "regression":
        return scores.copy()
    if classifier.problem == "multi_label_classification" or len(classifier.labels) == 1:
        return softmax(np.stack([scores, np.zeros_like(scores)], -1))[..., 0].astype(np.float32)
    return softmax(scores).astype(np.float32)


def _is_pair(value: Any) -> bool:
    is_list = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1)
    n_texts = sum(isinstance(each, str) for each in value[:3]) if is_list else 0
    if n_texts and not n_texts == len(value) == 2:
        raise ValueError(f"a pair must be two texts, and not {value!r:.60}")
    return n_texts > 0


def texts_to_classify(
    m: Target, texts: Any, truncate: bool, raw: bool, parse_special: bool, errors: str
) -> ManyInputs[Floats]:
    model, limit, raw = model_of(m), max_tokens(m, truncate), arguments.flag("raw", raw)
    classifier = classifier_of(model, "classify", per_token=False)
    pairs = Pairs(model, limit, truncate, parse_special)

    def row(done: TextRequest) -> Floats:
        scores = values_of(done)[0]
        return scores.copy() if raw else _probabilities(classifier, scores)

    def prepare(index: int, text: Any) -> OneText[Floats]:
        if _is_pair(text):
            return OneText(classified(model, *pairs.encode(*text)), row)
        return OneText(
            classified(model, fitted_ids(model, text, limit, truncate, parse_special)), row
        )

    return ManyInputs(m, texts, prepare, "text", errors)


def classify(
    m: Target,
    texts: str | IdsLike | Messages | Iterable[Any],
    *,
    truncate: bool = False,
    raw: bool = False,
    parse_special: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any:
    """Returns the labels' probabilities: float32 `[n_texts, n_labels]`, or one row for one text.

    The labels are `model.labels`. The probabilities are a softmax, unless the model has one label
    or allows several at once, when each is a sigmoid. A regression gives its values as they are.

    Args:
        m: A Model that has a classifier of whole texts, or an Engine or a Context of one.
        texts: A text, its token ids or a list of messages; or an iterable of those, in which two
            texts together are a pair, such as a premise and a hypothesis.
        truncate: Whether to cut a text that is too long. Otherwise it raises as in `embed`.
        raw: Whether to return the head's scores in place of probabilities, as for a reward model.
        parse_special: Whether the spelling of a special token in a text becomes that token.
        as_completed: Whether to return an iterator, also async, of `(index, row)` in the order in
            which they finish. It reads the texts only as it needs them.
        errors: With "return", the rows come as a list, in which the exception of a bad text
            takes the place of its row.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    many = texts_to_classify(m, texts, truncate, raw, parse_special, errors)
    if arguments.flag("as_completed", as_completed):
        return many.as_completed(progress, "Classifying")
    return finish(many.results(progress, "Classifying", len(model_of(m).labels)))


@dataclass(frozen=True, eq=False)
class TokenLabels:
    """The result of `classify_tokens` for one text.

    Attributes:
        tokens: The token ids, `[n_tokens]`, with any that begin and end the text.
        offsets: Each token's start and end in the text, `[n_tokens, 2]`; None if it was not a str.
        probabilities: That of each of `model.labels` for each token, `[n_tokens, n_labels]`.
    """

    tokens: Ids
    offsets: Ids | None
    probabilities: Floats


def texts_to_tag(
    m: Target, texts: Any, parse_special: bool, errors: str
) -> ManyInputs[TokenLabels]:
    model, limit = model_of(m), max_tokens(m)
    classifier = classifier_of(model, "classify_tokens", per_token=True)

    def prepare(index: int, text: Any) -> OneText[TokenLabels]:
        ids, offsets = inputs.ids_and_offsets(model, text, parse_special)
        if len(ids) > limit:
            raise too_long(len(ids), limit, "cut it into several texts")
        return OneText(
            TextRequest(ids, np.arange(len(ids)), Reading(head="labels")),
            lambda done: TokenLabels(ids, offsets, _probabilities(classifier, values_of(done))),
        )

    return ManyInputs(m, texts, prepare, "text", errors)


def classify_tokens(
    m: Target,
    texts: str | IdsLike | Iterable[Any],
    *,
    parse_special: bool = False,
    progress: Progress = None,
) -> Any:
    """Labels each token of a text. It returns a TokenLabels, or a list of them for many texts.

    Args:
        m: A Model that has a classifier of tokens, or an Engine or a Context of one.
        texts: A text or its token ids, or an iterable of those.
        parse_special: Whether the spelling of a special token in a text becomes that token.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    return finish(texts_to_tag(m, texts, parse_special, "raise").results(progress, "Classifying"))
