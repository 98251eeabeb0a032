"""Options and inputs that several subcommands share."""

import argparse
import codecs
from pathlib import Path

from llamacy.model import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_QUANTIZE = "q8_0"


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m",
        "--model",
        help="a GGUF file, a Hugging Face folder or owner/repo "
        f"(default: {DEFAULT_MODEL} at {DEFAULT_QUANTIZE})",
    )
    parser.add_argument("-q", "--quantize", help="convert to f32, f16, bf16, q8_0 or q4_0 first")


def add_thread_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--threads", type=int, help="default: the cores that may be used")


def model_source(model: str | None, quantize: str | None) -> tuple[str, str | None]:
    return (DEFAULT_MODEL, quantize or DEFAULT_QUANTIZE) if model is None else (model, quantize)


def open_model(arguments: argparse.Namespace) -> Model:
    source, quantize = model_source(arguments.model, arguments.quantize)
    return Model(source, quantize=quantize)


def read_text(path: str) -> str:
    """UTF-8, or whatever a byte order mark says, with Unix line ends."""
    data = Path(path).expanduser().read_bytes()
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from None
