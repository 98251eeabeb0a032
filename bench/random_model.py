"""Write a model with random weights, for timing what no small published model has."""

import argparse
from pathlib import Path

from model_shapes import OUTLINES

from llamacy.gguf.file_types import FILE_TYPES
from llamacy.selftest.random_model import write_random_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=OUTLINES, help="see model_shapes.py")
    parser.add_argument("path", type=Path)
    parser.add_argument(
        "--type",
        choices=[*FILE_TYPES, "mxfp4"],
        default="f16",
        help="mxfp4 is for the experts, with q8_0 for the rest, as gpt-oss is published",
    )
    options = parser.parse_args()
    write_random_model(options.path, OUTLINES[options.kind](), options.type)


if __name__ == "__main__":
    main()
