"""Filling in the masked tokens of a text."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy._support.progress import Progress
from llamacy._support.resource import handle_of
from llamacy.engine.request import Reading, TextRequest
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.tasks import inputs
from llamacy.tasks.jobs import ManyInputs
from llamacy.tasks.texts import OneText, max_tokens, too_long, values_of
from llamacy.tasks.token_scores import token_score
from llamacy.tasks.waiting import finish
from llamacy.tasks.workspace import Target, model_of
from llamacy.tokenizer import vocabulary_of


@dataclass(frozen=True, eq=False)
class FilledMasks:
    """The result of `fill_mask` for one text.

    Attributes:
        top_tokens: The likeliest token ids for each mask, `[n_masks, top]`, the likeliest first.
        top_logprobs: Their log-probabilities, `[n_masks, top]`.
    """

    top_tokens: Ids
    top_logprobs: Floats


@dataclass(frozen=True)
class _Top:
    """Reduces each row of logits to its likeliest tokens and their log-probabilities."""

    n_top: int

    def __call__(self, logits: Floats) -> NDArray[np.float64]:
        rows = np.full((len(logits), 2, self.n_top), np.nan)
        for row, own in zip(rows, logits, strict=True):
            score = token_score(own, 0, self.n_top)
            # With NaN among the logits, there are too few.
            row[:, : len(score.top_tokens)] = score.top_tokens, score.top_logprobs
        return rows


def mask_of(model: Model, task: str) -> tuple[str, int]:
    """Returns the spelling and the id of the mask token, or raises if the model cannot fill it."""
    if not handle_of(model).definition.fills_masks:
        raise UnsupportedError(
            f"{task} needs a head that predicts tokens, which this {model.architecture} model lacks"
        )
    if (mask := vocabulary_of(model.tokenizer).mask) is None:
        raise UnsupportedError("the model's vocabulary has no mask token")
    return mask, model.tokenizer.token_id(mask)


def _filled(done: TextRequest) -> FilledMasks:
    tokens, logprobs = values_of(done).swapaxes(0, 1)
    return FilledMasks(np.nan_to_num(tokens).astype(np.int32), logprobs.astype(np.float32))


def fill_mask(
    m: Target,
    texts: str | IdsLike | Iterable[Any],
    *,
    top: int = 5,
    parse_special: bool = False,
    progress: Progress = None,
) -> Any:
    """Predicts the masked tokens of a text. It returns a FilledMasks, or a list for many texts.

    Args:
        m: A masked language model, or an Engine or a Context of one.
        texts: A text or its token ids, or an iterable of those. Each has the model's own mask token
            at least once, which is "[MASK]" for BERT and "<mask>" for RoBERTa.
        top: How many of the likeliest tokens to give for each mask.
        parse_special: Whether the spelling of any other special token becomes that token too.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    model, limit = model_of(m), max_tokens(m)
    mask, mask_id = mask_of(model, "fill_mask")
    reading = Reading(head="logits", reduce=_Top(arguments.integer("top", top, 1, model.n_vocab)))

    def prepare(index: int, text: Any) -> OneText[FilledMasks]:
        if isinstance(text, str):
            text = inputs.text_ids(model, text, parse_special, add_special=True, parse_masks=True)
        if len(ids := inputs.token_ids(model, text)) > limit:
            raise too_long(len(ids), limit, "cut it around its masks")
        if mask_id not in ids:
            raise ValueError(f"it has no mask, which this model spells {mask}")
        return OneText(TextRequest(ids, np.flatnonzero(ids == mask_id), reading), _filled)

    return finish(ManyInputs(m, texts, prepare, "text", "raise").results(progress, "Filling"))
