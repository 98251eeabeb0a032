"""Embedding texts, and reranking documents against a query."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, overload

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Floats, IdsLike
from llamacy._support.progress import Progress
from llamacy._support.resource import handle_of
from llamacy._support.settings import Settings
from llamacy._support.warn import warn
from llamacy.context import Context
from llamacy.engine.request import TextRequest
from llamacy.errors import UnsupportedError
from llamacy.formats.sentence_folder import EMBEDDING
from llamacy.model import Model
from llamacy.tasks.jobs import ManyInputs
from llamacy.tasks.pairs import Pairs
from llamacy.tasks.texts import (
    OneText,
    chosen_prompt,
    classified,
    classifier_of,
    fitted_ids,
    max_tokens,
    pooled,
    values_of,
)
from llamacy.tasks.texts import TooLongError as TooLongError  # Released pickles name it here.
from llamacy.tasks.waiting import Task, finish
from llamacy.tasks.workspace import Target, model_of
from llamacy.tensor import Scheduler


def embedding_size(model: Model, dimensions: int | None = None) -> int:
    """Returns the length of a text's vector: `dimensions`, or else what the model's folder says."""
    most = handle_of(model).definition.n_embedding
    if dimensions is not None:
        return arguments.integer("dimensions", dimensions, 1, most)
    return min(most, Settings(model.metadata).under(EMBEDDING).integer("dimensions", most))


def _finisher(model: Model, size: int, normalize: bool) -> Callable[[Floats], Floats]:
    """Returns the function that takes a pooled vector through any Dense layers, and cuts it."""
    loaded = handle_of(model)
    graph = loaded.definition.projection
    scheduler = graph and Scheduler(loaded.weights.offload.backends, n_threads=1)

    def finish(vector: Floats) -> Floats:
        if graph and scheduler:
            vector = scheduler.run(graph, pooled=vector[None])["projected"][0]
        vector = vector[:size]
        if not normalize:
            return vector.copy()  # A view would keep the whole step's output alive.
        # Unlike sum, cumsum adds in a fixed order, so every machine gives the same bits.
        norm = np.sqrt(np.square(vector, dtype=np.float64).cumsum()[-1:])
        with np.errstate(invalid="ignore"):
            return np.asarray(vector / np.maximum(norm, 1e-12), np.float32)

    return finish


def texts_to_embed(
    m: Target,
    texts: Any,
    *,
    normalize: bool = True,
    truncate: bool = False,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    parse_special: bool = False,
    errors: str = "raise",
) -> ManyInputs[Floats]:
    model, limit = model_of(m), max_tokens(m, truncate)
    usual_limit, prompt = max_tokens(m, True), chosen_prompt(model, prompt, prompt_name)
    if prompt and not Settings(model.metadata).under(EMBEDDING).flag("pools_prompt", True):
        raise UnsupportedError("the model's include_prompt is false; llamacy pools every token")
    size = embedding_size(model, dimensions)
    finish = _finisher(model, size, arguments.flag("normalize", normalize))
    pooling = m.pooling if isinstance(m, Context) else handle_of(model).definition.pooling
    if pooling == "rank":
        raise UnsupportedError(
            "this model is a classifier, for rerank() or classify(); "
            "to embed with it, give a Context with another pooling"
        )

    def prepare(index: int, text: Any) -> OneText[Floats]:
        text = prompt + text if isinstance(text, str) else text
        ids = fitted_ids(model, text, limit, truncate, parse_special)
        if len(ids) > usual_limit:
            warn(
                f"a text has more than the {usual_limit} tokens at which sentence-transformers "
                "cuts it, so its vector differs; pass truncate=True to cut it there"
            )
        request = pooled(ids, "mean" if pooling == "none" else pooling)
        return OneText(request, lambda done: finish(values_of(done)[0]))

    return ManyInputs(m, texts, prepare, "text", errors)


def embed_task(
    m: Target, texts: Any, *, as_completed: bool = False, progress: Progress = None, **options: Any
) -> Task[Any]:
    many = texts_to_embed(m, texts, **options)
    if arguments.flag("as_completed", as_completed):
        return many.as_completed(progress, "Encoding")
    size = embedding_size(model_of(m), options.get("dimensions"))
    return (yield from many.results(progress, "Encoding", size))


@overload
def embed(
    m: Target,
    texts: str | IdsLike | Iterable[Any],
    *,
    normalize: bool = True,
    truncate: bool = False,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    parse_special: bool = False,
    as_completed: Literal[False] = False,
    errors: Literal["raise"] = "raise",
    progress: Progress = None,
) -> Floats: ...
@overload
def embed(
    m: Target,
    texts: str | IdsLike | Iterable[Any],
    *,
    normalize: bool = True,
    truncate: bool = False,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    parse_special: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any: ...
def embed(
    m: Target,
    texts: str | IdsLike | Iterable[Any],
    *,
    normalize: bool = True,
    truncate: bool = False,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    parse_special: bool = False,
    as_completed: bool = False,
    errors: str = "raise",
    progress: Progress = None,
) -> Any:
    """Returns an embedding for each text: float32 `[n_texts, size]`, or `[size]` for one text.

    Hidden states are pooled as the context or the model says, and otherwise by their mean. The size
    is `n_embd`, unless a sentence-transformers folder has Dense layers or a `truncate_dim`.

    Args:
        m: A Model or an Engine; or a Context, to choose the adapters or the pooling.
        texts: A text or its token ids, or an iterable of those.
        normalize: Whether to scale each vector to length 1.
        truncate: Whether to cut a text that is too long, at the model's sentence-transformers limit
            if it has one. Otherwise such a text raises an error that is both a ValueError and a
            ContextFullError.
        prompt: What to put before each text, in place of the model's default prompt.
        prompt_name: The name of one of the model's own prompts, such as "query".
        dimensions: The length to cut each vector to, before it is normalised.
        parse_special: Whether the spelling of a special token in a text becomes that token.
        as_completed: Whether to return an iterator, also async, of `(index, row)` in the order in
            which they finish. It reads the texts only as it needs them.
        errors: With "return", the rows come as a list, in which the exception of a bad text
            takes the place of its row.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    return finish(
        embed_task(
            m,
            texts,
            normalize=normalize,
            truncate=truncate,
            prompt=prompt,
            prompt_name=prompt_name,
            dimensions=dimensions,
            parse_special=parse_special,
            as_completed=as_completed,
            errors=errors,
            progress=progress,
        )
    )


def documents_to_rank(
    m: Target,
    query: str,
    documents: Any,
    *,
    truncate: bool = False,
    prompt: str | None = None,
    parse_special: bool = False,
    errors: str = "raise",
) -> ManyInputs[Floats]:
    model = model_of(m)
    labels = classifier_of(model, "rerank", per_token=False).labels
    # A language model that reranks has the logits of its two answers, as in llama.cpp's files.
    if len(labels) != 1 and labels != ("yes", "no"):
        raise UnsupportedError(f"rerank needs a classifier with one output, not {len(labels)}")
    if not isinstance(query, str):
        raise TypeError(f"text must be a str, not {type(query).__name__}")
    pairs = Pairs(model, max_tokens(m, truncate), truncate, parse_special, prompt)

    def score(done: TextRequest) -> Floats:
        scores = values_of(done)[0]
        return np.asarray(scores[:1] - scores[1:].sum(), np.float32)

    def prepare(index: int, document: str) -> OneText[Floats]:
        return OneText(classified(model, *pairs.encode(query, document)), score)

    return ManyInputs(m, documents, prepare, "document", errors)


def rerank(
    m: Target,
    query: str,
    documents: str | Iterable[str],
    *,
    truncate: bool = False,
    prompt: str | None = None,
    parse_special: bool = False,
    progress: Progress = None,
) -> Floats:
    """Returns a cross-encoder's raw score for each document, float32 `[n_documents]`.

    Args:
        m: A Model that has a classifier head with one output, or an Engine or a Context of one.
        query: The text that the documents are scored against.
        documents: A text, or an iterable of texts.
        truncate: Whether to cut a query and a document that are too long together, the longer of
            the two first. Otherwise they raise the same error as in `embed`.
        prompt: An instruction in place of the model's default one. It is the system message of a
            reranker that has a chat template, such as Qwen3's, and otherwise goes before the query.
        parse_special: Whether the spelling of a special token in a text becomes that token.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    many = documents_to_rank(
        m, query, documents, truncate=truncate, prompt=prompt, parse_special=parse_special
    )
    scores: Floats = finish(many.results(progress, "Encoding", 1))
    return scores.reshape(-1)
