"""Download a model and convert it, so that it then opens with no network."""

import argparse

from llamacy.cli.options import CHAT_MODEL, DEFAULT_MODEL, add_model_options, model_source
from llamacy.formats.sources import resolve


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="the same as --model")
    add_model_options(
        parser, f"both {CHAT_MODEL} and {DEFAULT_MODEL}; the second's path is printed"
    )
    parser.add_argument("--revision", help="a branch or commit of a hub model")


def execute(arguments: argparse.Namespace) -> None:
    named = arguments.source or arguments.model
    source, quantize = model_source(named, arguments.quantize)
    if named is None:
        # `run` and `serve` then need no network, whichever of their two defaults they choose.
        resolve(CHAT_MODEL, None, quantize, None)
    print(resolve(source, arguments.revision, quantize, None))
