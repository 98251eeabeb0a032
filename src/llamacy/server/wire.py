"""JSON, events and errors, in the forms that OpenAI's clients read."""

import json
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

from starlette.responses import Response, StreamingResponse

from llamacy.errors import AbortedError, BusyError, ClosedError, ContextFullError, LlamacyError

Json: TypeAlias = dict[str, Any]

# What a request can raise by a fault of its own, or because the engine cannot take it now.
REFUSALS = (ValueError, TypeError, LlamacyError, MemoryError, RecursionError)
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 503: "server_error"}


def _encoded(value: Any) -> str:
    # With ASCII alone, any text that a client sent can be sent back.
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(value: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 429 else None
    return Response(_encoded(value), status, headers, "application/json")


def _error(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message[:2000], "type": kind, "param": param, "code": code}}


def error_response(status: int, message: str, param: str | None = None) -> Response:
    return json_response(_error(status, message, param), status)


def refusal(error: Exception) -> tuple[Json, int]:
    """Returns the body and the status for one of the REFUSALS."""
    status = 429 if isinstance(error, BusyError) else 400
    if isinstance(error, AbortedError | ClosedError | MemoryError):
        status = 503
    code = "context_length_exceeded" if isinstance(error, ContextFullError) else None
    if isinstance(error, RecursionError):
        return _error(status, "the body is nested too deeply"), status
    return _error(status, str(error) or "out of memory", code=code), status


def event_response(chunks: AsyncIterator[Json]) -> Response:
    async def events() -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield f"data: {_encoded(chunk)}\n\n"
        except REFUSALS as error:
            yield f"data: {_encoded(refusal(error)[0])}\n\n"
        yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(events(), headers=headers, media_type="text/event-stream")
