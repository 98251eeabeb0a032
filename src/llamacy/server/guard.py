"""What every request passes first: its host, its key, its size, and the room for it."""

import asyncio
import hmac
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamacy.server.wire import error_response

MAX_BODY = 16 << 20
# A body must arrive in this time, or a stalled client would keep its place for ever.
BODY_SECONDS = 60

_LOOPBACK = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Policy:
    api_key: str | None = None
    only_loopback: bool = True
    max_requests: int = 512


def _too_large() -> Response:
    return error_response(413, f"the body is larger than the limit of {MAX_BODY} bytes")


async def _read_body(receive: Receive) -> bytes | Response:
    body = bytearray()
    while len(body) <= MAX_BODY:
        message = await receive()
        body += message.get("body", b"")
        if message["type"] == "http.disconnect":
            return error_response(400, "the body was cut short")
        if not message.get("more_body") and len(body) <= MAX_BODY:
            return bytes(body)
    return _too_large()


class Guard:
    """ASGI middleware that refuses what it must, and cancels a request whose client has left."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app, self._policy, self._n_requests = app, policy, 0

    def _refusal(self, scope: Scope) -> Response | None:
        headers, policy = Headers(scope=scope), self._policy
        # A web page can point its own name at loopback, but cannot change what it sends here.
        if policy.only_loopback and not _LOOPBACK.fullmatch(headers.get("host", "")):
            return error_response(403, "this server takes only a Host of localhost or its address")
        if policy.api_key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), policy.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                return error_response(401, "the API key is missing or wrong")
        if scope["method"] != "POST":
            return None
        # A web page may post other types to any server, without asking it first.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            return error_response(415, "the Content-Type must be application/json")
        if int(headers.get("content-length", 0)) > MAX_BODY:
            return _too_large()
        if self._n_requests >= policy.max_requests:
            return error_response(429, f"{policy.max_requests} requests are in progress already")
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            return await refusal(scope, receive, send)
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        self._n_requests += 1
        try:
            try:
                body = await asyncio.wait_for(_read_body(receive), BODY_SECONDS)
            except asyncio.TimeoutError:
                body = error_response(408, f"the body took more than {BODY_SECONDS} seconds")
            if isinstance(body, Response):
                return await body(scope, receive, send)
            await self._run_until_left(scope, body, receive, send)
        finally:
            self._n_requests -= 1

    async def _run_until_left(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, inbox.get, send))
        leaving = asyncio.ensure_future(receive())  # It ends when the client or the response does.
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            leaving.cancel()
        await asyncio.wait((work,))
        if not work.cancelled():
            work.result()
