"""Options that several subcommands share."""

import argparse

from llamacy.gguf.file_types import FILE_TYPES
from llamacy.model import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_QUANTIZE = "q8_0"


def add_model_options(
    parser: argparse.ArgumentParser, default: str = f"{DEFAULT_MODEL} at {DEFAULT_QUANTIZE}"
) -> None:
    parser.add_argument(
        "-m",
        "--model",
        help=f"a GGUF file, a Hugging Face folder or owner/repo[:Q4_K_M] (default: {default})",
    )
    parser.add_argument("-q", "--quantize", help=f"convert first, to {', '.join(FILE_TYPES)}")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda:N or vulkan:N")
    parser.add_argument(
        "-ngl", "--n-gpu-layers", type=int, help="layers on the device (default: all)"
    )


def add_text_options(parser: argparse.ArgumentParser, *, has_cache: bool = True) -> None:
    """Adds the flags that the library's errors and warnings about a text may advise."""
    add = parser.add_argument
    add("--parse-special", action="store_true", help="parse special tokens in the text")
    add("--long-rope", action="store_true", help="use the model's RoPE factors for long texts")
    if has_cache:
        add("--kv-type", choices=("f32", "f16", "q8_0"), default="f16", help="the cache's type")


def add_thread_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--threads", type=int, help="default: the cores that may be used")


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
    )
