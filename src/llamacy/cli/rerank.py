"""Score texts, or each row of a file, for how well they answer a query."""

import argparse
from collections.abc import Iterator
from typing import Any

from llamacy._support.arguments import Floats
from llamacy.cli.options import open_model
from llamacy.cli.text_jobs import add_job_options, job_of, json_number
from llamacy.context import Context
from llamacy.tasks.embedding import documents_to_rank
from llamacy.tasks.jobs import ManyInputs

DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query")
    add_job_options(parser, DEFAULT_MODEL)
    parser.add_argument("--truncate", action="store_true", help="cut texts that are too long")
    parser.add_argument("--prompt", help="an instruction, in place of the model's own")


def execute(arguments: argparse.Namespace) -> None:
    job = job_of(arguments)
    job.refuse_chats("a reranker takes texts, and not messages")
    options = {name: getattr(arguments, name) for name in ("truncate", "prompt", "parse_special")}
    with open_model(arguments, DEFAULT_MODEL) as model:
        context = Context(model, n_threads=arguments.threads)

        def make_task(texts: Iterator[Any], errors: str) -> ManyInputs[Floats]:
            return documents_to_rank(context, arguments.query, texts, errors=errors, **options)

        settings = ["rerank", model.fingerprint, arguments.query, options]
        with job.run(settings, make_task, lambda row: {"score": json_number(row[0])}) as results:
            job.write_jsonl(results)
