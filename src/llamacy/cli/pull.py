"""Download a model and convert it, so that it then opens with no network."""

import argparse

from llamacy.cli.options import CHAT_MODEL, DEFAULT_QUANTIZE, add_model_options
from llamacy.formats.sources import resolve


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="the same as --model")
    add_model_options(parser, f"{CHAT_MODEL} at {DEFAULT_QUANTIZE}, which `run` chats with")
    parser.add_argument("--revision", help="a branch or commit of a hub model")


def execute(arguments: argparse.Namespace) -> None:
    source, quantize = arguments.source or arguments.model, arguments.quantize
    if source is None:
        source, quantize = CHAT_MODEL, quantize or DEFAULT_QUANTIZE
    print(resolve(source, arguments.revision, quantize, None))
