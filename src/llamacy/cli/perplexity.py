"""Measure perplexity on a text file, as llama-perplexity does."""

import argparse

from llamacy._support import arguments as checks
from llamacy.cli.options import (
    add_device_options,
    add_model_options,
    add_text_options,
    add_thread_option,
    open_model,
)
from llamacy.cli.text_files import read_text
from llamacy.context import Context
from llamacy.tasks.inputs import text_ids
from llamacy.tasks.perplexity import perplexity


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", required=True, help="the text")
    add_model_options(parser)
    add_device_options(parser)
    add_thread_option(parser)
    add_text_options(parser)
    parser.add_argument("-c", "--n-ctx", type=int, default=512, help="tokens in a window (512)")
    parser.add_argument("--chunks", type=int, help="score only this many windows")


def execute(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.file).removesuffix("\n")
    with open_model(arguments) as model:
        context = Context(
            model, n_ctx=arguments.n_ctx, n_threads=arguments.threads, kv_type=arguments.kv_type
        )
        most = None
        if arguments.chunks is not None:
            most = checks.integer("--chunks", arguments.chunks, 1) * arguments.n_ctx
        tokens = text_ids(model, text, arguments.parse_special, add_special=True, enough=most)[
            :most
        ]
        result = perplexity(context, tokens, n_ctx=arguments.n_ctx)
    print(f"perplexity {result.value:.4f} +/- {result.stderr:.4f} over {result.n_tokens} tokens")
