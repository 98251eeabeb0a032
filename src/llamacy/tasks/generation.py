"""Generating a reply."""

import secrets
import threading
import warnings
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

import numpy as np

from llamacy import _arguments
from llamacy._arguments import Floats, Ids, IdsLike
from llamacy._progress import Progress, reporting
from llamacy.context import Context
from llamacy.model import Model
from llamacy.tasks.reply_text import ReplyText, stop_strings
from llamacy.tasks.sampling import Sampling, log_sum_exp
from llamacy.tasks.stream import Completion, Stream
from llamacy.tasks.workspace import check_fits, model_of, workspace
from llamacy.tokenizer.tokenizer import Messages

if TYPE_CHECKING:
    from typing_extensions import Unpack

_GREEDY = Sampling()


class _Options(TypedDict, total=False):
    max_tokens: int
    sampling: Sampling
    stop: str | Iterable[str]
    logprobs: int | None
    parse_special: bool
    progress: Progress


class _ChatOptions(_Options, total=False):
    add_generation_prompt: bool
    chat_template: str | None
    template_args: Mapping[str, Any] | None


class _LogProbabilities:
    """Those of the model itself, before any sampler."""

    def __init__(self, n_top: int) -> None:
        self._n_top = n_top
        self._chosen: list[float] = []
        self._top_tokens: list[Any] = []
        self._top: list[Any] = []

    def add(self, logits: Floats, token: int) -> None:
        total = log_sum_exp(logits[None])[0]
        top = np.empty(0, np.intp)
        if self._n_top:
            top = np.flatnonzero(logits >= np.partition(logits, -self._n_top)[-self._n_top])
            top = top[np.argsort(-logits[top], kind="stable")[: self._n_top]]
        self._chosen.append(float(logits[token]) - total)
        self._top_tokens.append(top)
        self._top.append(logits[top].astype(np.float64) - total)

    def fields(self) -> dict[str, Any]:
        shape = (len(self._chosen), self._n_top)
        return {
            "logprobs": np.array(self._chosen, np.float32),
            "top_tokens": np.array(self._top_tokens, np.int32).reshape(shape),
            "top_logprobs": np.array(self._top, np.float32).reshape(shape),
        }


class _Job:
    """One reply. Making the job checks everything, so that a stream fails before it starts."""

    def __init__(
        self,
        owner: Model | Context,
        prompt: Ids,
        max_tokens: int,
        sampling: Sampling,
        stop: str | Iterable[str],
        logprobs: int | None,
    ) -> None:
        model = model_of(owner)
        if len(prompt) == 0:
            raise ValueError("the prompt has no tokens")
        if not isinstance(sampling, Sampling):
            raise TypeError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        self.owner = owner
        self.cancelled = threading.Event()
        self.prompt = prompt
        self.n_ctx = owner.n_ctx if isinstance(owner, Context) else model.n_ctx_train
        check_fits("the prompt", len(prompt), self.n_ctx)
        self.max_tokens = min(
            _arguments.integer("max_tokens", max_tokens), self.n_ctx - len(prompt)
        )
        self.tokenizer = model.tokenizer
        self.sampling = sampling
        self.seed = secrets.randbits(32) if sampling.seed is None else int(sampling.seed)
        self.text = ReplyText(stop_strings(stop))
        self.scores = None
        if logprobs is not None:
            self.scores = _LogProbabilities(
                _arguments.integer("logprobs", logprobs, 0, model.n_vocab)
            )
        self.sampler = sampling._sampler(model.n_vocab)

    def pieces(self, progress: Progress, new_text: bool) -> Generator[str, None, Completion]:
        """A reply that is a `new_text` loses the space that SentencePiece puts before one."""
        history, pieces, ended = self.prompt, [], False
        with (
            workspace(self.owner, self.n_ctx, self.cancelled.is_set) as work,
            reporting(progress, "Generating", "token") as report,
            closing(self.sampler),
        ):
            for step in range(self.max_tokens):
                logits = work.last_logits(history)[0]
                token = self.sampler.draw(logits, self.sampling._recent(history), self.seed, step)
                if ended := token in self.tokenizer.eos_ids:
                    break
                history = np.frombuffer(history.tobytes() + token.to_bytes(4, "little"), np.int32)
                if self.scores:
                    self.scores.add(logits, token)
                report(step + 1, self.max_tokens)
                if piece := self.text.add(
                    self.tokenizer._reply_bytes(token, new_text and not step)
                ):
                    pieces.append(piece)
                    yield piece
                if ended := self.text.stopped:
                    break
        if piece := self.text.finish():
            pieces.append(piece)
            yield piece
        return Completion(
            text="".join(pieces),
            tokens=history[len(self.prompt) :].copy(),
            n_prompt_tokens=len(self.prompt),
            finish_reason="stop" if ended else "length",
            seed=self.seed,
            **(self.scores.fields() if self.scores else {}),
        )

    def run(self, stream: bool, progress: Progress, *, new_text: bool) -> Completion | Stream:
        if stream:
            # A bar would be drawn over the pieces, so there is one only on request.
            return Stream(self.pieces(progress or False, new_text), self.cancelled.set)
        with Stream(self.pieces(progress, new_text), self.cancelled.set) as reply:
            for _ in reply:
                pass
        assert reply.result is not None
        return reply.result


def _prompt_ids(model: Model, prompt: str | IdsLike, parse_special: bool) -> Ids:
    if not isinstance(prompt, str):
        return _arguments.ids("the prompt's token ids", prompt, model.n_vocab - 1)
    tokenizer = model.tokenizer
    ids = tokenizer.encode(prompt, parse_special=parse_special)
    if not parse_special and (spelled := tokenizer._any_special.search(prompt)):
        warnings.warn(
            f"the prompt spells the special token {spelled[0]}, which stays text; "
            "pass parse_special=True if it is meant as the token",
            stacklevel=3,
        )
    wrote_its_own_bos = tokenizer._vocabulary.add_bos and ids[1:2].tolist() == [tokenizer.bos_id]
    return ids[1:] if wrote_its_own_bos else ids


@overload
def generate(
    m: Model | Context,
    prompts: str | IdsLike,
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_Options]",
) -> Completion: ...
@overload
def generate(
    m: Model | Context,
    prompts: str | IdsLike,
    *,
    stream: Literal[True],
    **options: "Unpack[_Options]",
) -> Stream: ...
def generate(
    m: Model | Context,
    prompts: str | IdsLike,
    *,
    max_tokens: int = 256,
    sampling: Sampling = _GREEDY,
    stop: str | Iterable[str] = (),
    logprobs: int | None = None,
    parse_special: bool = False,
    stream: bool = False,
    progress: Progress = None,
) -> Completion | Stream:
    """Continue a text, or a list of token ids.

    Given a context, it reuses what that has cached, and may overwrite any of its sequences.
    """
    prompt = _prompt_ids(model_of(m), prompts, parse_special)
    job = _Job(m, prompt, max_tokens, sampling, stop, logprobs)
    return job.run(stream, progress, new_text=False)


@overload
def chat(
    m: Model | Context,
    messages: str | Messages,
    *,
    stream: Literal[False] = False,
    **options: "Unpack[_ChatOptions]",
) -> Completion: ...
@overload
def chat(
    m: Model | Context,
    messages: str | Messages,
    *,
    stream: Literal[True],
    **options: "Unpack[_ChatOptions]",
) -> Stream: ...
def chat(
    m: Model | Context,
    messages: str | Messages,
    *,
    max_tokens: int = 256,
    sampling: Sampling = _GREEDY,
    stop: str | Iterable[str] = (),
    logprobs: int | None = None,
    parse_special: bool = False,
    stream: bool = False,
    progress: Progress = None,
    add_generation_prompt: bool = True,
    chat_template: str | None = None,
    template_args: Mapping[str, Any] | None = None,
) -> Completion | Stream:
    """Reply to a user's text or to a list of messages, through the chat template."""
    prompt = model_of(m).tokenizer.encode_chat(
        [{"role": "user", "content": messages}] if isinstance(messages, str) else messages,
        add_generation_prompt=add_generation_prompt,
        chat_template=chat_template,
        template_args=template_args,
        parse_special=parse_special,
    )
    job = _Job(m, prompt, max_tokens, sampling, stop, logprobs)
    return job.run(stream, progress, new_text=add_generation_prompt)
