"""/v1/embeddings, and /v1/rerank in the form that Cohere and Jina gave it."""

import asyncio
import base64
from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from llamacy._support.arguments import Floats
from llamacy.engine.request import TextRequest
from llamacy.server.bodies import EmbeddingRequest, RerankRequest
from llamacy.server.served import Served
from llamacy.server.wire import Json, json_response
from llamacy.tasks.embedding import documents_to_rank, texts_to_embed
from llamacy.tasks.jobs import Job, ManyInputs, gather
from llamacy.tasks.waiting import Task, finish_async


def _encode_all(prepare: Callable[[], ManyInputs[Floats]]) -> Task[tuple[list[Any], Json]]:
    """Returns each input's vector, and the usage."""
    many = prepare()
    jobs = many.checked()
    requests = (each for _, job in jobs if isinstance(job, Job) for each in job.requests())
    n_tokens = sum(len(each.tokens) for each in requests if isinstance(each, TextRequest))
    rows = [None] * len(jobs)
    yield from gather(many.run([job] for job in jobs), jobs, rows, False, "Encoding", "text")
    return rows, {"prompt_tokens": n_tokens, "total_tokens": n_tokens}


async def embed_texts(served: Served, body: EmbeddingRequest) -> Response:
    def prepare() -> ManyInputs[Floats]:
        options = body.model_dump(include={"dimensions", "prompt_name", "truncate"})
        parse_special = served.parse_special
        return texts_to_embed(served.engine, body.input, parse_special=parse_special, **options)

    def encoded(row: Floats) -> Any:
        if body.encoding_format == "float":
            return row.tolist()
        return base64.b64encode(row.astype("<f4").tobytes()).decode()

    def response() -> Response:
        data = [
            {"object": "embedding", "index": index, "embedding": encoded(row)}
            for index, row in enumerate(rows)
        ]
        return json_response({"object": "list", "data": data, "model": served.name, "usage": usage})

    rows, usage = await finish_async(_encode_all(prepare))
    return await asyncio.to_thread(response)


async def rank_documents(served: Served, body: RerankRequest) -> Response:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]

    def prepare() -> ManyInputs[Floats]:
        options: dict[str, Any] = {"truncate": body.truncate, "parse_special": served.parse_special}
        return documents_to_rank(served.engine, body.query, texts, **options)

    rows, usage = await finish_async(_encode_all(prepare))
    results = [
        {"index": index, "relevance_score": rows[index].item()}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in sorted(range(len(rows)), key=lambda i: -rows[i].item())[: body.top_n]
    ]
    return json_response({"model": served.name, "results": results, "usage": usage})
