"""Embed texts, or each row of a file."""

import argparse
import base64
import warnings
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from llamacy._support.files import replacing
from llamacy.cli.options import add_device_options, add_model_options, add_thread_option, open_model
from llamacy.cli.table_job import TableJob, add_table_options
from llamacy.cli.tables import Row
from llamacy.context import Context
from llamacy.tasks.embedding import embeddings_in_batches

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    add_model_options(parser, DEFAULT_MODEL)
    add_device_options(parser)
    add_thread_option(parser)
    add_table_options(parser, "a .npy or JSONL file")
    parser.add_argument("--pooling", choices=("mean", "cls", "last"), help="default: the model's")
    parser.add_argument(
        "--no-normalize", action="store_true", help="do not scale vectors to length 1"
    )
    parser.add_argument("--truncate", action="store_true", help="cut texts that are too long")


def execute(arguments: argparse.Namespace) -> None:
    if bool(arguments.texts) == (arguments.input is not None):
        raise ValueError("give either texts or a file of them with --input")
    job = TableJob(arguments, arguments.texts, other_suffixes=(".npy",))
    normalize, truncate = not arguments.no_normalize, arguments.truncate
    with open_model(arguments, DEFAULT_MODEL) as model:
        context = Context(model, n_threads=arguments.threads, pooling=arguments.pooling)

        def compute(rows: list[Row]) -> Iterator[tuple[int, str]]:
            texts = (row.value for row in rows)
            _, batches = embeddings_in_batches(context, texts, normalize, truncate)
            for first, vectors in batches:
                for index, vector in enumerate(vectors, first):
                    # The journal holds JSON, and base64 keeps every bit of a vector.
                    yield index, base64.b64encode(vector.tobytes()).decode()

        settings = ["embed", model.fingerprint, context.pooling, (normalize, truncate)]
        with job.run(settings, compute) as journal:
            vectors = (base64.b64decode(journal[index]) for index in range(len(job.rows)))
            if job.output is None or job.output.suffix.lower() != ".npy":
                job.write_jsonl(
                    {"embedding": np.frombuffer(each, np.float32).tolist()} for each in vectors
                )
                return
            gaps = [a.number + 1 for a, b in pairwise(job.rows) if b.number > a.number + 1]
            if gaps:
                warnings.warn(
                    f"blank rows, first {gaps[0]}, were skipped; later vectors move up",
                    stacklevel=1,
                )
            header = {
                "descr": "<f4",
                "fortran_order": False,
                "shape": (len(job.rows), model.n_embd),
            }
            with replacing(job.output) as partial, partial.open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(vectors)
