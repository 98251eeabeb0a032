"""What the two routes that generate have in common: their options, and running their choices."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from llamacy.server.bodies import MAX_INPUTS, Generation
from llamacy.server.served import Served
from llamacy.server.wire import Json, event_response, json_response
from llamacy.tasks.jobs import Job
from llamacy.tasks.replies import prompts_to_answer, watch
from llamacy.tasks.reply import Reply
from llamacy.tasks.token_scores import TokenScore
from llamacy.tasks.waiting import Pending

_SAMPLING_FIELDS = {
    *("temperature", "top_k", "top_p", "min_p"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty"),
}
# JSON has no infinity, and OpenAI sends this for a token that cannot come.
_LEAST_LOGPROB = -9999.0


def finite(logprob: float) -> float:
    return float(logprob) if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def make_replies(served: Served, body: Generation, prompts: Any, **options: Any) -> list[Reply]:
    """Returns `n` requests for each prompt. `options` are more of `prompts_to_answer`'s."""
    given = body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    # In OpenAI's API a bias of -100 rules a token out.
    biases = {int(k): -float("inf") if v <= -100 else v for k, v in body.logit_bias.items()}
    seed = None if body.seed is None else body.seed % 2**64
    sampling = replace(served.sampling, **given, logit_bias=biases, seed=seed)
    options |= {"stop": body.stop, "regex": body.regex, "n": body.n, "lora": served.lora}
    jobs = prompts_to_answer(
        served.engine, prompts, sampling=sampling, draft=served.draft, **options
    ).checked()
    if len(jobs) * body.n > MAX_INPUTS:
        raise ValueError(f"the prompts times n are more than the limit of {MAX_INPUTS}")
    requests = (each for _, job in jobs if isinstance(job, Job) for each in job.requests())
    return [each for each in requests if isinstance(each, Reply)]


class Choice(ABC):
    """One reply of a response, which gives what it has gained since it was last asked."""

    def __init__(self, index: int, reply: Reply) -> None:
        self.index, self.reply = index, reply
        self._n_pieces = self._n_scores = 0

    def take_text(self) -> str:
        pieces = self.reply.pieces[self._n_pieces :]
        self._n_pieces += len(pieces)
        return "".join(pieces)

    def take_scores(self, *, with_end: bool = False) -> list[TokenScore]:
        end = None if with_end else self.reply.n_generated
        scores = self.reply.scores[self._n_scores : end]
        self._n_scores += len(scores)
        return scores

    def opening(self) -> Json | None:
        """Returns any chunk that is still to be sent before the first of the text."""
        return None

    @abstractmethod
    def chunk(self, is_over: bool) -> Json | None:
        """Returns the choice of an event, if there is anything to send."""

    def whole(self) -> Json | None:
        """Returns the choice of a response that is not streamed."""
        return self.chunk(True)


def _usage(replies: Sequence[Reply], n: int) -> Json:
    n_prompt = sum(len(reply.prompt) for reply in replies[::n])
    n_generated = sum(reply.n_generated for reply in replies)
    return {
        "prompt_tokens": n_prompt,
        "completion_tokens": n_generated,
        "total_tokens": n_prompt + n_generated,
        "prompt_tokens_details": {"cached_tokens": sum(r.n_cached or 0 for r in replies[::n])},
    }


async def respond(
    served: Served, body: Generation, choices: Sequence[Choice], kinds: tuple[str, str, str]
) -> Response:
    """Runs the choices. `kinds` has the prefix of the id, and the names of a body and a chunk."""
    by_reply = {choice.reply: choice for choice in choices}
    replies = list(by_reply)
    for reply in replies:
        reply.streamed = reply.watched = body.stream
    head = {
        "id": f"{kinds[0]}-{uuid.uuid4().hex}",
        "object": kinds[2 if body.stream else 1],
        "created": int(time.time()),
        "model": served.name,
    }
    news = Pending(watch(served.engine, replies), has_thread=True, reads_inputs=False)

    async def chunks() -> AsyncIterator[Json]:
        with news:
            async for reply, is_over in news:
                choice = by_reply[reply]
                for chunk in filter(None, (choice.opening(), choice.chunk(is_over))):
                    yield head | {"choices": [chunk]}
        if body.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(replies, body.n)}

    def whole() -> Response:
        listed = [choice.whole() for choice in choices]
        return json_response(head | {"choices": listed, "usage": _usage(replies, body.n)})

    if body.stream:
        return event_response(chunks())
    async for _ in news:
        pass
    return await asyncio.to_thread(whole)
