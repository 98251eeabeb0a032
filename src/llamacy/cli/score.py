"""Give the log-probabilities of texts by word, or the likeliest of some choices after each."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from llamacy.cli.options import open_model
from llamacy.cli.table_job import TableJob
from llamacy.cli.text_jobs import (
    add_job_options,
    by_name,
    job_of,
    json_number,
    require_template_for_chats,
)
from llamacy.context import Context
from llamacy.tasks.jobs import ManyInputs
from llamacy.tasks.scoring import prompts_to_choose
from llamacy.tasks.surprisal import TokenLogprobs, texts_to_score
from llamacy.tasks.workspace import max_sequence_length, task_context


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser, None)
    add = parser.add_argument
    add(
        "-c",
        "--n-ctx",
        type=int,
        help="the most tokens of a text or a window (default: as trained)",
    )
    add("--stride", type=int, help="score a longer text in windows that start so many tokens apart")
    add("--tokens", action="store_true", help="give each token's log-probability and entropy too")
    add("--choices", nargs="+", metavar="TEXT", help="give the probabilities of these replies")
    add("--system", help="with --choices, a system message")
    add(
        "--raw", action="store_true", help="with --choices, continue the text with no chat template"
    )


def _scores(result: TokenLogprobs, with_tokens: bool) -> dict[str, Any]:
    scored = result.logprobs[~np.isnan(result.logprobs)]
    total = json_number(math.fsum(scored)) if len(scored) else None
    record: dict[str, Any] = {"logprob": total, "n_scored": len(scored)}
    if result.offsets is not None:
        words = (w._asdict() | {"logprob": json_number(w.logprob)} for w in result.words())
        record["words"] = list(words)
    if with_tokens:
        record["tokens"] = result.tokens.tolist()
        record["offsets"] = None if result.offsets is None else result.offsets.tolist()
        record["logprobs"] = list(map(json_number, result.logprobs))
        record["entropy"] = list(map(json_number, result.entropy))
    return record


def _score(context: Context, job: TableJob, settings: Any, arguments: argparse.Namespace) -> None:
    def make_task(texts: Iterator[Any], errors: str) -> ManyInputs[Any]:
        return texts_to_score(context, texts, arguments.stride, arguments.parse_special, errors)

    with job.run(settings, make_task, lambda result: _scores(result, arguments.tokens)) as results:
        job.write_jsonl(results)


def _choose(context: Context, job: TableJob, settings: Any, arguments: argparse.Namespace) -> None:
    choices = arguments.choices
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    has_template = "tokenizer.chat_template" in context.model.metadata
    if system and not has_template:
        raise ValueError("--system needs a chat template, which the model lacks")
    raw = arguments.raw or not has_template

    def as_prompt(value: Any) -> Any:
        if isinstance(value, str) and not raw:
            value = [{"role": "user", "content": value}]
        return system + value if isinstance(value, list) else value

    def make_task(values: Iterator[Any], errors: str) -> ManyInputs[Any]:
        prompts = map(as_prompt, values)
        return prompts_to_choose(context, prompts, choices, arguments.parse_special, errors)

    def to_json(row: Any) -> dict[str, Any]:
        return {"choice": choices[row.argmax()], "probabilities": by_name(choices, row)}

    with job.run(settings, make_task, to_json) as results:
        job.write_jsonl(results)


def execute(arguments: argparse.Namespace) -> None:
    if arguments.choices and (arguments.tokens or arguments.stride is not None):
        raise ValueError("--choices takes no --tokens or --stride")
    if not arguments.choices and (arguments.raw or arguments.system is not None):
        raise ValueError("--raw and --system go with --choices")
    if arguments.raw and arguments.system is not None:
        raise ValueError("--raw takes no --system")
    if arguments.choices and len(set(arguments.choices)) < len(arguments.choices):
        raise ValueError("--choices has one twice")
    if "" in (arguments.choices or ()):
        raise ValueError("--choices has an empty one")
    if arguments.choices and not arguments.texts and arguments.input is None:
        raise ValueError("--choices takes all that follows it, so give the texts first, or --input")
    job = job_of(arguments)
    with open_model(arguments) as model:
        require_template_for_chats(job, model)
        context = task_context(model, arguments.n_ctx, n_threads=arguments.threads)
        names = ("stride", "tokens", "choices", "system", "raw", "parse_special")
        settings = ["score", model.fingerprint, max_sequence_length(context)]
        settings += [str(model.metadata.get("tokenizer.chat_template"))]
        settings += [getattr(arguments, name) for name in names]
        (_choose if arguments.choices else _score)(context, job, settings, arguments)
