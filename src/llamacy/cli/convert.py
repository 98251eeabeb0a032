"""Write a model as one GGUF file, quantised or exact."""

import argparse

from llamacy._support import arguments as checks
from llamacy._support.files import writable
from llamacy.formats.accounting import warn_of_model_file
from llamacy.formats.convert import convert
from llamacy.formats.sources import file_type, files_of, locate
from llamacy.gguf.file import GGUFFile
from llamacy.gguf.file_types import FILE_TYPES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a GGUF file, a Hugging Face folder or owner/repo")
    parser.add_argument("output", help="the GGUF file to write")
    parser.add_argument("-q", "--quantize", help=f"{', '.join(FILE_TYPES)} (default: exact)")
    parser.add_argument("--revision", help="a branch or commit of a hub model")
    parser.add_argument(
        "--keep-head",
        action="store_true",
        help="keep an encoder's head for masked tokens, though llama.cpp then refuses the file",
    )


def execute(arguments: argparse.Namespace) -> None:
    quantize, output = file_type(arguments.quantize), writable(checks.path(arguments.output))
    source = locate(arguments.source, arguments.revision, None)
    if output in {path.resolve() for path in files_of(source)}:
        raise ValueError("the output would replace the source")
    convert(source, output, quantize, None, for_llama_cpp=not arguments.keep_head)
    with GGUFFile(output) as file:
        warn_of_model_file(arguments.source, file.metadata)
