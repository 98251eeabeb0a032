"""The routes."""

import time
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

import llamacy
from llamacy._support.resource import handle_of
from llamacy.server.bodies import ChatRequest, EmbeddingRequest, RerankRequest, TextRequest
from llamacy.server.chat import complete_chat
from llamacy.server.completions import complete_text
from llamacy.server.encoding import embed_texts, rank_documents
from llamacy.server.guard import Guard, Policy
from llamacy.server.served import Served
from llamacy.server.wire import REFUSALS, error_response, json_response, refusal

# Each has its type, the name of its count and its help text.
_METRICS = {
    "requests_running": ("gauge", "n_running", "Replies and texts in the running batch."),
    "requests_waiting": ("gauge", "n_waiting", "Replies and texts waiting for a place in it."),
    "cache_tokens": ("gauge", "n_cache_tokens", "Tokens in the cache."),
    "prompt_tokens_total": ("counter", "n_prompt_tokens", "Tokens of prompts and texts."),
    "cached_tokens_total": ("counter", "n_cached_tokens", "Those found in the cache."),
    "generated_tokens_total": ("counter", "n_generated", "Tokens of replies."),
    "drafted_tokens_total": ("counter", "n_drafted", "Tokens that were guessed ahead."),
    "accepted_tokens_total": ("counter", "n_accepted", "Those that were right."),
}


async def _invalid(request: Request, error: Any) -> Response:
    """Names the first field that is wrong."""
    first = error.errors()[0]
    if first["type"] == "json_invalid" or len(first["loc"]) < 2:
        return error_response(400, "the body must be a JSON object")
    # A union adds the name of each of its members to the place, and fails for each.
    furthest = max(
        (each for each in error.errors() if each["loc"][1] == first["loc"][1]),
        key=lambda each: len(each["loc"]),
    )
    steps = [str(step) for step in furthest["loc"][1:]]
    field = ".".join(step for step in steps if "[" not in step) or steps[0]
    is_unknown = furthest["type"] == "extra_forbidden"
    reason = "llamacy cannot honour this field" if is_unknown else furthest["msg"]
    return error_response(400, f"{field}: {reason}", steps[0][:200])


async def _not_routed(request: Request, error: Any) -> Response:
    response = error_response(error.status_code, f"{request.url.path}: {error.detail}")
    response.headers.update(error.headers or {})
    return response


async def _refused(request: Request, error: Exception) -> Response:
    return json_response(*refusal(error))


def make_app(served: Served, policy: Policy) -> ASGIApp:
    # FastAPI's own pages load scripts from other hosts.
    app = FastAPI(title="llamacy", version=llamacy.__version__, docs_url=None, redoc_url=None)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _not_routed)
    for kind in REFUSALS:
        app.add_exception_handler(kind, _refused)
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "local"}

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> Response:
        return await complete_chat(served, body)

    @app.post("/v1/completions")
    async def completions(body: TextRequest) -> Response:
        return await complete_text(served, body)

    @app.post("/v1/embeddings")
    async def embeddings(body: EmbeddingRequest) -> Response:
        return await embed_texts(served, body)

    @app.post("/v1/rerank")
    async def rerank(body: RerankRequest) -> Response:
        return await rank_documents(served, body)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != served.name:
            return error_response(404, f"the one model here is {served.name}", "model")
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        n_cache_tokens = handle_of(served.engine).scheduler.n_cache_tokens
        counts = asdict(served.engine.stats) | {"n_cache_tokens": n_cache_tokens}
        lines = (
            f"# HELP llamacy_{name} {text}\n# TYPE llamacy_{name} {kind}\n"
            f"llamacy_{name} {counts[field]}\n"
            for name, (kind, field, text) in _METRICS.items()
        )
        return PlainTextResponse("".join(lines), media_type="text/plain; version=0.0.4")

    return Guard(app, policy)
