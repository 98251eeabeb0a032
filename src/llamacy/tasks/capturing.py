"""Capturing the activations of many texts."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Floats, IdsLike
from llamacy._support.progress import Progress
from llamacy._support.resource import handle_of
from llamacy.chat.messages import Messages
from llamacy.engine.request import Reading, TextRequest
from llamacy.runtime.activations import captured_names, is_pattern
from llamacy.tasks.jobs import ManyInputs, gather
from llamacy.tasks.texts import OneText, fitted_ids, max_tokens
from llamacy.tasks.waiting import finish
from llamacy.tasks.workspace import Target, model_of


class _Tables(NamedTuple):
    """An array for each activation, into which each text's rows go as they come."""

    arrays: dict[str, Floats]

    def __setitem__(self, index: int, rows: dict[str, Floats]) -> None:
        for name, row in rows.items():
            self.arrays[name][index] = row


def capture(
    m: Target,
    texts: str | IdsLike | Messages | Iterable[Any],
    names: str | Iterable[str],
    *,
    pool: str | None = None,
    truncate: bool = False,
    parse_special: bool = False,
    progress: Progress = None,
) -> Any:
    """Returns a text's activations by name, each `[n_tokens, ...]`; or a list of those for many.

    A text is read whole, with no cache, and only as far as the last layer that is captured. An
    encoder-decoder model gives its encoder's activations.

    Args:
        m: A Model or an Engine; or a Context, to choose the adapters.
        texts: A text, its token ids or a list of messages, or an iterable of those.
        names: The names of activations, such as "layer.3.out", or globs over them.
        pool: "last" keeps only each text's last token, and "mean" the mean of its tokens. Many
            texts then give one dict, of arrays `[n_texts, ...]`.
        truncate: Whether to cut a text that is too long. Otherwise it raises as in `embed`.
        parse_special: Whether the spelling of a special token in a text becomes that token.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    model, limit = model_of(m), max_tokens(m, truncate)
    shapes = handle_of(model).definition.activations(True)
    if not (chosen := captured_names(names, shapes)):
        raise ValueError("names is empty")
    if pool is not None and any(map(is_pattern, chosen)):
        raise ValueError("a pattern is as long as its text, so it cannot be pooled")
    if pool is not None:
        arguments.one_of("pool", pool, ("last", "mean"))
    reading = Reading(capture=chosen, pool=pool)

    def prepare(index: int, text: Any) -> OneText[dict[str, Floats]]:
        ids = fitted_ids(model, text, limit, truncate, parse_special)
        return OneText(TextRequest(ids, (), reading), lambda done: done.activations)

    many = ManyInputs(m, texts, prepare, "text", "raise")
    if pool is None or many.is_single:
        return finish(many.results(progress, "Capturing"))
    jobs = many.checked()
    tables = _Tables({name: np.empty((len(jobs), *shapes[name]), np.float32) for name in chosen})
    finish(gather(many.run([job] for job in jobs), jobs, tables, progress, "Capturing", "text"))
    return tables.arrays
