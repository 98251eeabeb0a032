"""What the commands that read whole texts share: `embed`, `score`, `classify` and `rerank`."""

import argparse
import math
from collections.abc import Iterable

from llamacy.cli.options import (
    add_device_options,
    add_model_options,
    add_text_options,
    add_thread_option,
)
from llamacy.cli.table_job import TableJob, add_table_options
from llamacy.model import Model


def add_job_options(
    parser: argparse.ArgumentParser, default_model: str | None, outputs: str = "a JSONL file"
) -> None:
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    add_model_options(parser, *filter(None, [default_model]))
    add_device_options(parser)
    add_thread_option(parser)
    add_table_options(parser, outputs)
    add_text_options(parser, has_cache=False)


def job_of(arguments: argparse.Namespace, other_suffixes: tuple[str, ...] = ()) -> TableJob:
    if bool(arguments.texts) == (arguments.input is not None):
        raise ValueError("give either texts or a file of them with --input")
    return TableJob(arguments, arguments.texts, other_suffixes)


def require_template_for_chats(job: TableJob, model: Model) -> None:
    """The task would refuse these rows too, but with advice that suits only `llamacy run`."""
    if "tokenizer.chat_template" not in model.metadata:
        job.refuse_chats("it has messages, and the model has no chat template")


def json_number(value: float) -> float | None:
    """JSON has no NaN or infinity, so those become null."""
    return float(value) if math.isfinite(value) else None


def by_name(names: Iterable[str], values: Iterable[float]) -> dict[str, float | None]:
    return dict(zip(names, map(json_number, values), strict=True))
