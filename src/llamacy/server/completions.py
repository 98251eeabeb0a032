"""/v1/completions, which can also score its prompts, as evaluations need."""

import asyncio
import codecs

from starlette.responses import Response

from llamacy.server.bodies import TextRequest
from llamacy.server.choices import Choice, finite, make_replies, respond
from llamacy.server.served import Served
from llamacy.server.wire import Json
from llamacy.tasks.generation import text_encoder
from llamacy.tasks.replies import watch
from llamacy.tasks.reply import Reply
from llamacy.tasks.token_scores import PromptScores, TokenScore
from llamacy.tasks.waiting import Pending
from llamacy.tokenizer import Tokenizer, codec_of

# The most log-probabilities that one request may ask of its prompts.
MAX_ECHOED = 1 << 21


class _TextChoice(Choice):
    def __init__(self, index: int, reply: Reply, tokenizer: Tokenizer, body: TextRequest) -> None:
        super().__init__(index, reply)
        self.prompt_scores: list[TokenScore] = []
        self._codec, self._body, self._must_echo = codec_of(tokenizer), body, body.echo
        self._decoder, self._offset = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def _spelling(self, token: int) -> str:
        data = self._codec.reply_bytes(token, False)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _top(self, score: TokenScore) -> dict[str, float]:
        tokens, logprobs = [*score.top_tokens, score.token], [*score.top_logprobs, score.logprob]
        top: dict[str, float] = {}
        for token, logprob in zip(tokens, logprobs, strict=True):
            top.setdefault(self._spelling(token), finite(logprob))
        return top

    def _logprobs(self, unscored: list[int], scores: list[TokenScore]) -> Json:
        tokens, offsets = [*unscored, *(score.token for score in scores)], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._codec.reply_bytes(token, False)))
        missing = [None] * len(unscored)
        return {
            "tokens": list(map(self._spelling, tokens)),
            "token_logprobs": [*missing, *(finite(score.logprob) for score in scores)],
            "top_logprobs": [*missing, *map(self._top, scores)],
            "text_offset": offsets,
        }

    def chunk(self, is_over: bool) -> Json | None:
        prompt = self.reply.prompt.tolist() if self._must_echo else []
        echoed = b"".join(self._codec.reply_bytes(token, False) for token in prompt)
        text, self._must_echo = echoed.decode(errors="replace") + self.take_text(), False
        if not (text or is_over):
            return None
        # Evaluations drop the last entry as the generated token, even if that is an end token.
        scores = self.prompt_scores * bool(prompt) + self.take_scores(with_end=self._body.echo)
        return {
            "index": self.index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._logprobs(prompt[:1], scores),
            "finish_reason": self.reply.finish_reason(False) if is_over else None,
        }


def _choices(served: Served, body: TextRequest) -> list[_TextChoice]:
    replies = make_replies(
        served,
        body,
        body.prompt,
        encode=text_encoder(served.engine, served.parse_special),
        starts_text=False,
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
    )
    tokenizer = served.engine.model.tokenizer
    return [_TextChoice(i, reply, tokenizer, body) for i, reply in enumerate(replies)]


async def _score_prompts(served: Served, choices: list[_TextChoice], n: int, n_top: int) -> None:
    if served.engine.model.decoder_start_id is not None:
        raise ValueError("echo with logprobs cannot be honoured: an encoder gives its prompt none")
    if sum(len(choice.reply.prompt) for choice in choices) * (n_top + 1) > MAX_ECHOED:
        raise ValueError(f"echo asks for more log-probabilities than the limit of {MAX_ECHOED}")
    requests = [PromptScores(choice.reply.prompt, n_top) for choice in choices[::n]]
    for request in requests:
        request.adapters = choices[0].reply.adapters
    async for _ in Pending(watch(served.engine, requests), has_thread=True, reads_inputs=False):
        pass
    for choice in choices:
        choice.prompt_scores = requests[choice.index // n].scores


async def complete_text(served: Served, body: TextRequest) -> Response:
    choices = await asyncio.to_thread(_choices, served, body)
    if body.echo and body.logprobs is not None:
        await _score_prompts(served, choices, body.n, body.logprobs)
    return await respond(served, body, choices, ("cmpl", "text_completion", "text_completion"))
