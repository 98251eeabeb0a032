"""Embed texts, or each row of a file."""

import argparse
import base64
from collections.abc import Iterator
from typing import Any

import numpy as np

from llamacy._support.arguments import Floats
from llamacy._support.files import replacing
from llamacy._support.warn import warn
from llamacy.cli.options import (
    open_model,
)
from llamacy.cli.table_job import Failure
from llamacy.cli.text_jobs import add_job_options, job_of, require_template_for_chats
from llamacy.context import Context
from llamacy.tasks.embedding import embedding_size, texts_to_embed
from llamacy.tasks.jobs import ManyInputs
from llamacy.tasks.texts import chosen_prompt

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser, DEFAULT_MODEL, "a .npy or JSONL file")
    parser.add_argument("--pooling", choices=("mean", "cls", "last"), help="default: the model's")
    parser.add_argument(
        "--no-normalize", action="store_true", help="do not scale vectors to length 1"
    )
    parser.add_argument("--truncate", action="store_true", help="cut texts that are too long")
    parser.add_argument("--prompt", help="what to put before each text")
    parser.add_argument("--prompt-name", help="one of the model's own prompts, such as query")
    parser.add_argument("--dimensions", type=int, help="cut vectors to this length")


def _to_json(vector: Floats) -> str:
    # The journal holds JSON, and base64 keeps every bit of a vector.
    return base64.b64encode(vector.tobytes()).decode()


def _vector(stored: str) -> Floats:
    return np.frombuffer(base64.b64decode(stored), np.float32)


def execute(arguments: argparse.Namespace) -> None:
    job = job_of(arguments, other_suffixes=(".npy",))
    normalize, truncate = not arguments.no_normalize, arguments.truncate
    with open_model(arguments, DEFAULT_MODEL) as model:
        require_template_for_chats(job, model)
        context = Context(model, n_threads=arguments.threads, pooling=arguments.pooling)
        settings = ["embed", model.fingerprint, context.pooling, (normalize, truncate)]
        size, prompt = embedding_size(model, arguments.dimensions), arguments.prompt
        prompt = chosen_prompt(model, prompt, arguments.prompt_name)
        # The first release knew none of these, not even a folder's truncate_dim.
        if arguments.dimensions is None and job.was_begun(settings) and size < model.n_embd:
            size = embedding_size(model, model.n_embd)
        if (more := (size, prompt, arguments.parse_special)) != (model.n_embd, "", False):
            settings.append(more)

        def make_task(texts: Iterator[Any], errors: str) -> ManyInputs[Floats]:
            return texts_to_embed(
                context,
                texts,
                normalize=normalize,
                truncate=truncate,
                prompt=prompt,
                dimensions=size,
                parse_special=arguments.parse_special,
                errors=errors,
            )

        with job.run(settings, make_task, _to_json) as results:
            if job.output is None or job.output.suffix.lower() != ".npy":
                job.write_jsonl(
                    each if isinstance(each, Failure) else {"embedding": _vector(each).tolist()}
                    for each in results
                )
                return
            if blank := job.blank_rows:
                warn(f"blank rows, first {blank[0]}, were skipped; later vectors move up")
            header = {
                "descr": "<f4",
                "fortran_order": False,
                "shape": (len(job.rows), size),
            }
            with replacing(job.output) as partial, partial.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                missing = np.full(size, np.nan, np.float32)
                for each in results:
                    file.write((missing if isinstance(each, Failure) else _vector(each)).tobytes())
