"""Show a model file's metadata and tensors."""

import argparse
import math
from collections import Counter
from typing import Any

import numpy as np

from llamacy.cli.options import add_model_options, model_source
from llamacy.formats.sources import resolve
from llamacy.gguf.shards import Shards


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="the same as --model")
    add_model_options(parser)
    parser.add_argument("--tensors", action="store_true", help="list every tensor")


def _printable(text: str) -> str:
    """Escapes control characters, so that an untrusted file cannot send them to the terminal."""
    return text if text.isprintable() else repr(text)


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray | tuple):
        return f"[{len(value)} items]"
    text = f"{value:.7g}" if isinstance(value, float) else _printable(str(value))
    return text if len(text) <= 70 else f"{text[:67]}..."


def execute(arguments: argparse.Namespace) -> None:
    source, quantize = model_source(arguments.source or arguments.model, arguments.quantize)
    with Shards(resolve(source, None, quantize, None)) as file:
        entries = file.tensors.values()
        sizes: Counter[str] = Counter()
        for entry in entries:
            sizes[entry.kind.name.upper()] += entry.nbytes
        print(file.path)
        print(f"{len(entries)} tensors, {sum(math.prod(e.shape) for e in entries):,} parameters")
        for name, size in sizes.most_common():
            print(f"  {name:8} {size / 1e6:10.1f} MB")
        print()
        for key, value in file.metadata.items():
            print(f"{_printable(key):44} {_brief(value)}")
        if arguments.tensors:
            print()
            for entry in entries:
                print(f"{_printable(entry.name):44} {entry.kind.name.upper():8} {entry.shape}")
