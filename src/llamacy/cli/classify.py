"""Classify texts, or each row of a file, or each of their tokens."""

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import Any

from llamacy._support.arguments import Floats
from llamacy._support.resource import handle_of
from llamacy.cli.options import open_model
from llamacy.cli.text_jobs import (
    add_job_options,
    by_name,
    job_of,
    json_number,
    require_template_for_chats,
)
from llamacy.context import Context
from llamacy.tasks.classification import TokenLabels, texts_to_classify, texts_to_tag
from llamacy.tasks.jobs import ManyInputs

DEFAULT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser, DEFAULT_MODEL)
    parser.add_argument("--truncate", action="store_true", help="cut texts that are too long")
    parser.add_argument("--raw", action="store_true", help="give scores, and not probabilities")


def _tokens(result: TokenLabels, labels: tuple[str, ...]) -> dict[str, Any]:
    assert result.offsets is not None  # Only messages lack them, and those were refused.
    tokens = [
        {
            "start": start,
            "end": end,
            "label": labels[row.argmax()],
            "probability": json_number(row.max()),
        }
        for (start, end), row in zip(result.offsets.tolist(), result.probabilities, strict=True)
        if end > 0
    ]
    return {"tokens": tokens}


def _distinct(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Numbers any labels that share a name, since they become the keys of a JSON object."""
    counts = Counter(labels)
    return tuple(f"{x} ({index})" if counts[x] > 1 else x for index, x in enumerate(labels))


def execute(arguments: argparse.Namespace) -> None:
    job = job_of(arguments)
    truncate, raw, parse_special = arguments.truncate, arguments.raw, arguments.parse_special
    with open_model(arguments, DEFAULT_MODEL) as model:
        context, labels = Context(model, n_threads=arguments.threads), _distinct(model.labels)
        classifier = handle_of(model).definition.classifier
        if (per_token := bool(classifier and classifier.per_token)) and (truncate or raw):
            raise ValueError("a classifier of tokens takes no --truncate or --raw")

        if per_token:
            job.refuse_chats("a classifier of tokens takes texts, and not messages")
        else:
            require_template_for_chats(job, model)

        def make_task(texts: Iterator[Any], errors: str) -> ManyInputs[Any]:
            if per_token:
                return texts_to_tag(context, texts, parse_special, errors)
            return texts_to_classify(context, texts, truncate, raw, parse_special, errors)

        def to_json(result: Floats | TokenLabels) -> dict[str, Any]:
            if isinstance(result, TokenLabels):
                return _tokens(result, labels)
            if classifier and classifier.problem == "regression":
                return {"scores": by_name(labels, result)}
            key = "scores" if raw else "probabilities"
            return {"label": labels[result.argmax()], key: by_name(labels, result)}

        checksums = handle_of(model).weights.checksums  # The fingerprint leaves some heads out.
        settings = ["classify", model.fingerprint, checksums, labels, truncate, raw, parse_special]
        with job.run(settings, make_task, to_json) as results:
            job.write_jsonl(results)
