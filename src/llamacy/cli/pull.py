"""Download a model and convert it, so that it then opens with no network."""

import argparse

from llamacy.cli.options import add_model_options, model_source
from llamacy.formats.sources import resolve


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="the same as --model")
    add_model_options(parser)
    parser.add_argument("--revision", help="a branch or commit of a hub model")


def execute(arguments: argparse.Namespace) -> None:
    source, quantize = model_source(arguments.source or arguments.model, arguments.quantize)
    print(resolve(source, arguments.revision, quantize, None))
