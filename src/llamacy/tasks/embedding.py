"""Embedding texts, and reranking documents against a query."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike
from llamacy._support.progress import Progress
from llamacy._support.resource import handle_of
from llamacy._support.settings import Settings
from llamacy._support.warn import warn
from llamacy.context import Context
from llamacy.engine.request import PoolingRequest
from llamacy.errors import ContextFullError, UnsupportedError
from llamacy.formats.sentence_folder import EMBEDDING, LENGTH_KEY
from llamacy.model import Model
from llamacy.tasks import inputs
from llamacy.tasks.jobs import Job, ManyInputs, gather
from llamacy.tasks.waiting import Task, finish
from llamacy.tasks.workspace import Target, max_sequence_length, model_of
from llamacy.tensor import Scheduler
from llamacy.tokenizer import vocabulary_of


class TooLongError(ContextFullError, ValueError):
    """A text has more tokens than the model takes.

    It is also a ValueError, since the caller could have chosen to truncate the text.
    """


def _max_tokens(m: Target, truncate: bool) -> int:
    """Returns the most tokens of one text; with `truncate`, within sentence-transformers' limit."""
    limit = max_sequence_length(m)
    if isinstance(m, Context):
        limit = min(limit, m.n_batch or limit)
    if arguments.flag("truncate", truncate):
        limit = min(limit, Settings(model_of(m).metadata).integer(LENGTH_KEY, limit))
    return limit


def _too_long(length: int, limit: int) -> TooLongError:
    return TooLongError(
        f"it has {length} tokens, and the most is {limit}; truncate=True would cut it",
        length,
        limit,
    )


class _Text(Job[Floats]):
    def __init__(self, request: PoolingRequest, finish: Callable[[Floats], Floats]) -> None:
        self._request, self._finish = request, finish

    def requests(self) -> list[PoolingRequest]:
        return [copy.copy(self._request)]

    def result(self, requests: Sequence[PoolingRequest]) -> Floats:
        assert requests[0].pooled is not None
        return self._finish(requests[0].pooled)

    def is_finite(self, result: Floats) -> bool:
        return bool(np.isfinite(result).all())


def embedding_size(model: Model, dimensions: int | None = None) -> int:
    """Returns the length of a text's vector: `dimensions`, or else what the model's folder says."""
    most = handle_of(model).definition.n_embedding
    if dimensions is not None:
        return arguments.integer("dimensions", dimensions, 1, most)
    return min(most, Settings(model.metadata).under(EMBEDDING).integer("dimensions", most))


def chosen_prompt(model: Model, prompt: str | None, name: str | None) -> str:
    settings, prefix = Settings(model.metadata).under(EMBEDDING), f"{EMBEDDING}.prompts."
    if prompt is not None and name is not None:
        raise ValueError("give prompt or prompt_name, not both")
    if name is not None:
        names = [key.removeprefix(prefix) for key in model.metadata if key.startswith(prefix)]
        if name not in names:
            raise ValueError(f"the model has no prompt named {name!r}; it has {names}")
        prompt = settings.text(f"prompts.{name}")
    prompt = settings.text("default_prompt", "") if prompt is None else prompt
    if not isinstance(prompt, str):
        raise TypeError(f"prompt must be a str, not {type(prompt).__name__}")
    if prompt and not settings.flag("pools_prompt", True):
        raise UnsupportedError("the model's include_prompt is false; llamacy pools every token")
    return prompt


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
    model, limit = model_of(m), _max_tokens(m, truncate)
    usual_limit, prompt = _max_tokens(m, True), chosen_prompt(model, prompt, prompt_name)
    size = embedding_size(model, dimensions)
    finish = _finisher(model, size, arguments.flag("normalize", normalize))
    pooling = m.pooling if isinstance(m, Context) else handle_of(model).definition.pooling
    if pooling == "rank":
        raise UnsupportedError(
            "this model is a classifier, for rerank(); "
            "to embed with it, give a Context with another pooling"
        )

    def encode(text: Any) -> Ids:
        text = prompt + text if isinstance(text, str) else text
        enough = limit + 1 if truncate else None
        ids = inputs.token_ids(model, text, parse_special=parse_special, enough=enough)
        if len(ids) <= limit:
            if len(ids) > usual_limit:
                warn(
                    f"a text has more than the {usual_limit} tokens at which sentence-transformers "
                    "cuts it, so its vector differs; pass truncate=True to cut it there"
                )
            return ids
        if not truncate:
            raise _too_long(len(ids), limit)
        if isinstance(text, str) and vocabulary_of(model.tokenizer).add_eos:
            # The truncated text still ends with its EOS token.
            ids[limit - 1] = ids[-1]
        return ids[:limit].copy()

    def prepare(index: int, text: Any) -> _Text:
        return _Text(PoolingRequest(encode(text), "mean" if pooling == "none" else pooling), finish)

    return ManyInputs(m, texts, prepare, "text", errors)


def embed_task(
    m: Target, texts: Any, *, as_completed: bool = False, progress: Progress = None, **options: Any
) -> Task[Any]:
    many = texts_to_embed(m, texts, **options)
    if arguments.flag("as_completed", as_completed):
        return many.as_completed(progress, "Encoding")
    jobs = many.checked()
    shape = len(jobs), embedding_size(model_of(m), options.get("dimensions"))
    rows = [None] * len(jobs) if many.returns_errors else np.empty(shape, np.float32)
    yield from gather(many.run([job] for job in jobs), jobs, rows, progress, "Encoding", "text")
    return rows[0] if many.is_single else rows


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


def _check_reranker(model: Model) -> None:
    entries = handle_of(model).weights.entries
    if not handle_of(model).definition.ranks:
        raise UnsupportedError("rerank needs a classifier head, which this model lacks")
    if (n_labels := (entries.get("cls.output.weight") or entries["cls.weight"]).shape[0]) != 1:
        raise UnsupportedError(f"rerank needs a classifier with one output, not {n_labels}")
    if "cls.weight" not in entries:
        warn(
            "this file has no pooler, which llama.cpp's converter drops, so its scores differ "
            "from the original model's; open the Hugging Face model instead"
        )


def documents_to_rank(
    m: Target, query: str, documents: Any, *, truncate: bool = False, parse_special: bool = False
) -> ManyInputs[Floats]:
    model, limit = model_of(m), _max_tokens(m, truncate)
    _check_reranker(model)
    vocabulary = vocabulary_of(model.tokenizer)
    if vocabulary.bos is None or vocabulary.eos is None:
        raise UnsupportedError("rerank needs a vocabulary with tokens that begin and end a text")
    # BERT marks the document with token type 1, and RoBERTa with a second separator.
    is_bert = vocabulary.family == "bert"
    separators = [vocabulary.eos] * (1 if is_bert else 2)
    query_ids = inputs.text_ids(model, query, parse_special)
    text_budget = limit - 2 - len(separators)

    def prepare(index: int, document: str) -> _Text:
        """Joins the query and a document."""
        enough = limit + len(query_ids) if truncate else None
        first, second = query_ids, inputs.text_ids(model, document, parse_special, enough=enough)
        if (length := len(first) + len(second)) > text_budget:
            if not truncate or text_budget < 2:
                raise _too_long(length + limit - text_budget, limit)
            shorter = min(len(first), len(second), text_budget // 2)
            kept = shorter if len(first) <= len(second) else text_budget - shorter
            first, second = first[:kept], second[: text_budget - kept]
        ids = np.array([vocabulary.bos, *first, *separators, *second, vocabulary.eos], np.int32)
        token_types = np.zeros(len(ids), np.int32)
        if is_bert and handle_of(model).definition.declared.n_token_types > 1:
            token_types[len(first) + 2 :] = 1
        return _Text(PoolingRequest(ids, "rank", token_types), np.copy)

    return ManyInputs(m, documents, prepare, "document", "raise")


def rerank(
    m: Target,
    query: str,
    documents: str | Iterable[str],
    *,
    truncate: bool = False,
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
        parse_special: Whether the spelling of a special token in a text becomes that token.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a bar
            for slow work, in a terminal or notebook.
    """
    many = documents_to_rank(m, query, documents, truncate=truncate, parse_special=parse_special)
    jobs = many.checked()
    scores = np.empty((len(jobs), 1), np.float32)
    finish(gather(many.run([job] for job in jobs), jobs, scores, progress, "Encoding", "text"))
    return scores.reshape(-1)
