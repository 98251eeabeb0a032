"""A model for lm-evaluation-harness. Importing this registers it under the name "llamacy"."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import PathLike
from llamacy._support.extras import optional_module
from llamacy._support.progress import Progress, reporting
from llamacy.chat.options import ChatOptions
from llamacy.context import Context
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.runtime.lora import LoRA
from llamacy.tasks.generation import generate
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.scoring import score_ids
from llamacy.tasks.workspace import max_sequence_length, task_context
from llamacy.tokenizer import templates_of, vocabulary_of

# The harness registers its own models only if the registry is empty, so they are imported first.
optional_module("lm_eval.models", "lm-eval")
_models = optional_module("lm_eval.api.model", "lm-eval")
_registry = optional_module("lm_eval.api.registry", "lm-eval")
_utils = optional_module("lm_eval.utils", "lm-eval")


# These say how transformers loads and runs a model. We always compute in float32.
_FOR_TRANSFORMERS = {
    *("dtype", "softmax_dtype", "mixed_precision_dtype", "trust_remote_code", "parallelize"),
    *("use_fast_tokenizer", "attn_implementation", "logits_cache", "truncation", "backend"),
}


def _progress(disable_tqdm: bool) -> Progress:
    return False if disable_tqdm else None


@_registry.register_model("llamacy")
class LlamacyLM(_models.TemplateLM):  # type: ignore[misc,name-defined]
    """A llamacy model as lm-evaluation-harness's `LM`.

    As in the harness's transformers backend, a prompt that is too long loses its start, and the
    spelling of a special token in a task's text becomes that token.

    Args:
        pretrained: A Model, a Context with its adapters, or a source that `Model` takes.
        quantize: The type to convert a source's weights to, as in `Model`.
        revision: The branch, tag or commit of a source, as in `Model`.
        max_length: The most tokens of a sequence; by default the model's trained length, or what a
            given Context holds.
        n_threads: The number of threads, unless a Context is given.
        kv_type: The type of the KV cache, unless a Context is given.
        seed: The seed for sampling. Each request of a call adds its index to it.
        peft: An adapter to apply: a PEFT folder or a GGUF file.
        gguf_file: The GGUF file to open, within the folder or the repository `pretrained`.
        add_bos_token: Whether a text starts with BOS; by default as the tokenizer says.
        prefix_token_id: The token that stands in for an empty prompt.
        enable_thinking: The chat template's variable of that name.
        chat_template_args: Its other variables.
        think_end_token: A text that ends the reasoning. Only what follows it is the answer.
        batch_size: Ignored, since requests are always batched. The harness passes it to any model.
        max_batch_size: Ignored, like `batch_size`.
        device: Ignored. To use a GPU, give a Model that was opened on it.
        **ignored: The transformers backend's options for loading and running, such as `dtype`.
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
        peft: PathLike | None = None,
        gguf_file: str | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        **ignored: object,
    ) -> None:
        super().__init__()
        if unknown := ignored.keys() - _FOR_TRANSFORMERS:
            raise TypeError(f"llamacy does not apply the model argument {min(unknown)}")
        if gguf_file and not isinstance(pretrained, Model | Context):
            local = arguments.path(pretrained) / gguf_file
            pretrained = local if local.exists() else f"{pretrained}:{local.name}"
        if not isinstance(pretrained, Model | Context):
            pretrained = Model(pretrained, quantize=quantize, revision=revision)
        if isinstance(pretrained, Model):
            pretrained = task_context(pretrained, max_length, n_threads=n_threads, kv_type=kv_type)
        self._context, self._tokenizer, self._seed = pretrained, pretrained.model.tokenizer, seed
        self.max_length = min(max_sequence_length(pretrained), max_length or pretrained.n_ctx)
        self.backend = "causal" if pretrained.model.decoder_start_id is None else "seq2seq"
        if peft:
            pretrained.set_lora(LoRA.load(pretrained.model, peft))
        self._add_bos, self._prefix_token_id = add_bos_token, prefix_token_id
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking
        self._think_end = think_end_token

    @property
    def eot_token_id(self) -> int | None:
        """The id of the end-of-text token, or None if the model has none."""
        return vocabulary_of(self._tokenizer).eos

    @property
    def prefix_token_id(self) -> int | None:
        """The token that stands in for an empty prompt: BOS, or else the end-of-text token."""
        given = (self._prefix_token_id, self._tokenizer.bos_id, self.eot_token_id)
        return next((token for token in given if token is not None), None)

    @property
    def tokenizer_name(self) -> str:
        """A name unique to the model, which the harness puts in the keys of its request cache."""
        return f"llamacy-{self._context.model.fingerprint[:16]}"

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """Returns the token ids of a text, in which special tokens may be spelled out.

        Args:
            string: The text.
            add_special_tokens: Unless it is False, the model's BOS and EOS tokens are added.
            **_: The harness's other options, which are ignored.
        """
        is_chat = bool(self._chat_opening) and string.startswith(self._chat_opening)
        add = add_special_tokens is not False and not is_chat
        ids: list[int] = self._tokenizer.encode(
            string, add_special=add and self._add_bos is not False, parse_special=True
        ).tolist()
        bos = self._tokenizer.bos_id
        if add and self._add_bos and bos is not None and ids[:1] != [bos]:
            return [bos, *ids]
        # The text may spell its own BOS, and the added one would then be a duplicate.
        is_doubled = add and vocabulary_of(self._tokenizer).add_bos and ids[:2] == [bos, bos]
        return ids[1:] if is_doubled else ids

    @cached_property
    def _chat_opening(self) -> str:
        """What every chat starts with, by which its text is known. Its template adds any BOS."""
        texts = []
        for roles in (["user"], ["system", "user"]):
            for content in "ab":
                with suppress(ValueError):
                    chat = [{"role": role, "content": content} for role in roles]
                    texts.append(self.apply_chat_template(chat))
        return os.path.commonprefix(texts)  # noqa: RUF071  (these are not paths)

    def apply_chat_template(
        self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Returns the text of a conversation under the model's chat template.

        Args:
            chat_history: The messages, each with a "role" and a "content".
            add_generation_prompt: Whether the text ends by opening the assistant's turn. Otherwise
                it ends with the last message's content, so that the model continues that message.
        """
        options = ChatOptions(
            add_generation_prompt,
            template_args=self._template_args,
            parse_special=True,
            continue_final_message=not add_generation_prompt,
        )
        return templates_of(self._tokenizer).render(chat_history, options).text

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Scores `(cache key, prompt, continuation)` requests, grouping those of one prompt."""
        by_prompt: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (_, prompt, continuation) in enumerate(requests):
            if not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"a continuation has {len(continuation)} tokens, not 1 to {self.max_length}"
                )
            # A continuation's last token is scored, but is never an input.
            max_prompt = self.max_length - (
                len(continuation) - 1 if self.backend == "causal" else 0
            )
            by_prompt[tuple(prompt[-max_prompt:])].append(index)
        grouped = [
            (np.array(prompt, np.int32), [np.array(requests[i][2], np.int32) for i in indices])
            for prompt, indices in by_prompt.items()
        ]
        results = [(0.0, False)] * len(requests)
        for indices, scores in zip(
            by_prompt.values(),
            score_ids(self._context, grouped, _progress(disable_tqdm)),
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
        """Returns the log-likelihood of each whole text, scored in windows of `max_length` tokens.

        Args:
            requests: The harness's instances, each with a text as its argument.
            disable_tqdm: Whether to hide the progress bar.
        """
        totals: list[float] = []
        with reporting(_progress(disable_tqdm), "Scoring", "text") as report:
            for request in requests:
                windows = _utils.get_rolling_token_windows(
                    self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
                )
                pairs: list[Any] = [(None, *_utils.make_disjoint_window(each)) for each in windows]
                scores = self._loglikelihood_tokens(pairs, True)
                totals.append(math.fsum(total for total, _ in scores))
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
                report(len(totals), len(requests))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Returns the generated text for each request.

        Args:
            requests: The harness's instances, each with a prompt and a dict of generation options.
                An option that llamacy does not apply, such as beam search, raises UnsupportedError.
            disable_tqdm: Whether to hide the progress bar.
        """
        by_options: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_options[repr(request.args[1])].append(index)
        texts = [""] * len(requests)
        for indices in by_options.values():
            options = self._generate_options(dict(requests[indices[0]].args[1]), indices)
            max_prompt = self.max_length - (
                options["max_tokens"] if self.backend == "causal" else 0
            )
            if max_prompt < 1:
                raise ValueError(
                    f"max_gen_toks leaves no room for a prompt in {self.max_length} tokens"
                )
            prompts = [self.tok_encode(requests[index].args[0])[-max_prompt:] for index in indices]
            replies = generate(
                self._context, iter(prompts), progress=_progress(disable_tqdm), **options
            )
            for index, reply in zip(indices, replies, strict=True):
                text = reply.text
                texts[index] = text.split(self._think_end)[-1].lstrip() if self._think_end else text
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def _generate_options(self, given: dict[str, Any], indices: list[int]) -> dict[str, Any]:
        """Translates the harness's options into those of `generate`, for the given requests."""
        lengths = [
            given.pop(key)
            for key in ("max_gen_toks", "max_new_tokens", "max_tokens")
            if key in given
        ]
        temperature, do_sample = given.pop("temperature", None), given.pop("do_sample", None)
        if do_sample is False:
            temperature = 0
        elif not temperature:
            temperature = 1.0 if do_sample else 0.0
        sampling = Sampling(
            temperature=temperature,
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
