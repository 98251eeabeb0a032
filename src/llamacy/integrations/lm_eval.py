"""A model for lm-evaluation-harness. Importing this registers it under the name "llamacy"."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llamacy._support.arguments import PathLike
from llamacy._support.extras import optional_module
from llamacy._support.progress import Progress
from llamacy.context import Context
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.tasks.generation import generate
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.scoring import score_ids
from llamacy.tasks.workspace import longest_sequence, task_context
from llamacy.tokenizer import vocabulary_of

# The harness registers its own models only if none is registered yet.
optional_module("lm_eval.models", "lm-eval")
_models = optional_module("lm_eval.api.model", "lm-eval")
_registry = optional_module("lm_eval.api.registry", "lm-eval")
_utils = optional_module("lm_eval.utils", "lm-eval")


def _progress(disable_tqdm: bool) -> Progress:
    return False if disable_tqdm else None


@_registry.register_model("llamacy")
class LlamacyLM(_models.TemplateLM):  # type: ignore[misc,name-defined]
    """`pretrained` is a Model, a Context with its adapters, or what `Model` takes.

    As with the harness's transformers backend, a context that is too long loses its start, and
    tasks may spell special tokens. Requests are batched whatever `batch_size` is.
    """

    def __init__(
        self,
        pretrained: Model | Context | PathLike,
        *,
        quantize: str | None = None,
        revision: str | None = None,
        max_length: int | None = None,
        n_threads: int | None = None,
        kv_type: str = "f16",
        seed: int = 0,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Model | Context):
            pretrained = Model(pretrained, quantize=quantize, revision=revision)
        if isinstance(pretrained, Model):
            pretrained = task_context(pretrained, max_length, n_threads=n_threads, kv_type=kv_type)
        self._context, self._tokenizer, self._seed = pretrained, pretrained.model.tokenizer, seed
        self.max_length = min(longest_sequence(pretrained), max_length or pretrained.n_ctx)
        self.backend = "causal" if pretrained.model.decoder_start_id is None else "seq2seq"

    @property
    def eot_token_id(self) -> int | None:
        return vocabulary_of(self._tokenizer).eos

    @property
    def prefix_token_id(self) -> int | None:
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    @property
    def tokenizer_name(self) -> str:
        return f"llamacy-{self._context.model.fingerprint[:16]}"

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        add = add_special_tokens is not False
        ids: list[int] = self._tokenizer.encode(
            string, add_special=add, parse_special=True
        ).tolist()
        # A chat template writes its own.
        return (
            ids[1:]
            if add
            and ids[:2] == [self._tokenizer.bos_id] * 2
            and vocabulary_of(self._tokenizer).add_bos
            else ids
        )

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        text = self._tokenizer.decode(
            self._tokenizer.encode_chat(chat_history, add_generation_prompt=add_generation_prompt)
        )
        last = chat_history[-1]["content"].strip()
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        by_context: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (_, context, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"a continuation has {len(continuation)} tokens, not 1 to {self.max_length}"
                )
            room = self.max_length - (len(continuation) - 1 if self.backend == "causal" else 0)
            by_context[tuple(context[-room:])].append(index)
        questions = [
            (np.array(context, np.int32), [np.array(requests[i][2], np.int32) for i in indices])
            for context, indices in by_context.items()
        ]
        results = [(0.0, False)] * len(requests)
        for indices, scores in zip(
            by_context.values(),
            score_ids(self._context, questions, _progress(disable_tqdm)),
            strict=True,
        ):
            for index, result in zip(indices, scores, strict=True):
                results[index] = result
                if requests[index][0] is not None:
                    self.cache_hook.add_partial("loglikelihood", requests[index][0], result)
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        totals = []
        for request in requests:
            windows = _utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
            pairs: list[Any] = [(None, *_utils.make_disjoint_window(window)) for window in windows]
            totals.append(math.fsum(total for total, _ in self._loglikelihood_tokens(pairs, True)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        by_options: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_options[repr(request.args[1])].append(index)
        texts = [""] * len(requests)
        for indices in by_options.values():
            options = self._options(dict(requests[indices[0]].args[1]), indices)
            room = self.max_length - (options["max_tokens"] if self.backend == "causal" else 0)
            if room < 1:
                raise ValueError(
                    f"max_gen_toks leaves no room for a prompt in {self.max_length} tokens"
                )
            prompts = [self.tok_encode(requests[index].args[0])[-room:] for index in indices]
            replies = generate(
                self._context, iter(prompts), progress=_progress(disable_tqdm), **options
            )
            for index, reply in zip(indices, replies, strict=True):
                texts[index] = reply.text
                self.cache_hook.add_partial("generate_until", requests[index].args, reply.text)
        return texts

    def _options(self, given: dict[str, Any], indices: list[int]) -> dict[str, Any]:
        lengths = [
            given.pop(key)
            for key in ("max_gen_toks", "max_new_tokens", "max_tokens")
            if key in given
        ]
        temperature, sampled = given.pop("temperature", None), given.pop("do_sample", None)
        sampling = Sampling(
            temperature=0 if sampled is False else temperature or float(bool(sampled)),
            repeat_penalty=given.pop("repetition_penalty", 1.0),
            repeat_last_n=-1,
            seed=[self._seed + index for index in indices],
            **{key: given.pop(key) for key in ("top_k", "top_p", "min_p") if key in given},
        )
        until = given.pop("until", None) or []
        if given.pop("num_beams", 1) != 1 or given:
            raise UnsupportedError(f"llamacy does not apply {', '.join(given) or 'num_beams'}")
        stop = [until] if isinstance(until, str) else list(filter(None, until))
        return {"max_tokens": lengths[0] if lengths else 256, "sampling": sampling, "stop": stop}
