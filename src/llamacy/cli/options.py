"""Options that several subcommands share."""

import argparse
import os

from llamacy.formats.sources import locate
from llamacy.gguf.file_types import FILE_TYPES
from llamacy.model import Model
from llamacy.tasks.drafting import Draft, checked_draft

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_QUANTIZE = "q8_0"
# `run` and `serve` prefer this model, which answers better. Adapters, file jobs and measurements
# keep DEFAULT_MODEL, so that the files and figures made with it stay valid.
CHAT_MODEL = "ibm-granite/granite-4.0-350m"
# The values of --draft that name no model.
_NO_DRAFT_MODEL = ("auto", "none")


def add_model_options(
    parser: argparse.ArgumentParser, default: str = f"{DEFAULT_MODEL} at {DEFAULT_QUANTIZE}"
) -> None:
    parser.add_argument(
        "-m",
        "--model",
        help=f"a GGUF file, a Hugging Face folder or owner/repo[:Q4_K_M] (default: {default})",
    )
    parser.add_argument("-q", "--quantize", help=f"convert first, to {', '.join(FILE_TYPES)}")


def chat_default(exceptions: str) -> str:
    """Describes the default model of a command that replies, for its help."""
    return f"{CHAT_MODEL} at {DEFAULT_QUANTIZE}; with {exceptions}, {DEFAULT_MODEL}"


def prefer_chat_model(arguments: argparse.Namespace) -> None:
    """Makes CHAT_MODEL the default, unless a flag names something that was made for the other."""
    is_tied = arguments.lora or vars(arguments).get("input") is not None
    if arguments.model is None and not is_tied and arguments.draft in _NO_DRAFT_MODEL:
        arguments.model, arguments.quantize = CHAT_MODEL, arguments.quantize or DEFAULT_QUANTIZE


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda:N or vulkan:N")
    parser.add_argument(
        "-ngl", "--n-gpu-layers", type=int, help="layers on the device (default: all)"
    )
    parser.add_argument(
        "--mmap", action="store_true", help="keep the packed weights in the cache, and map them"
    )


def add_text_options(parser: argparse.ArgumentParser, *, has_cache: bool = True) -> None:
    """Adds the flags that the library's errors and warnings about a text may advise."""
    add = parser.add_argument
    add("--parse-special", action="store_true", help="parse special tokens in the text")
    add("--long-rope", action="store_true", help="use the model's RoPE factors for long texts")
    if has_cache:
        add("--kv-type", choices=("f32", "f16", "q8_0"), default="f16", help="the cache's type")


def add_draft_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        metavar="MODEL",
        default="auto",
        help="a small model of the same family, to guess tokens ahead; or none, for no guessing",
    )


def add_thread_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--threads", type=int, help="default: one socket's performance cores")


def model_source(model: str | None, quantize: str | None) -> tuple[str, str | None]:
    """Returns the source and the type to open, which are the defaults if no model is named."""
    return (DEFAULT_MODEL, quantize or DEFAULT_QUANTIZE) if model is None else (model, quantize)


def open_model(arguments: argparse.Namespace, default: str | None = None) -> Model:
    source, quantize = model_source(arguments.model or default, arguments.quantize)
    return Model(
        source,
        quantize=quantize,
        device=arguments.device,
        n_gpu_layers=arguments.n_gpu_layers,
        long_rope=vars(arguments).get("long_rope", False),
        mmap=vars(arguments).get("mmap", False),
    )


def find_lora_and_draft(arguments: argparse.Namespace) -> None:
    """Raises if either is mistyped, before the model's long download or load."""
    if arguments.lora:
        os.stat(arguments.lora)
    if arguments.draft not in _NO_DRAFT_MODEL:
        locate(arguments.draft, None, None)


def open_draft(arguments: argparse.Namespace, model: Model) -> Draft:
    """Returns the `draft` for replies of `model`."""
    if arguments.draft in _NO_DRAFT_MODEL:
        return "auto" if arguments.draft == "auto" else None
    # A smaller draft is quicker, and changes no result. A GGUF file has the type that was wanted.
    is_gguf = arguments.draft.endswith(".gguf") or ":" in os.path.splitdrive(arguments.draft)[1]
    draft = Model(arguments.draft, quantize=None if is_gguf else DEFAULT_QUANTIZE)
    checked_draft(model, draft)
    return draft
