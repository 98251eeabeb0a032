"""Converting a Hugging Face folder, or another GGUF file, to GGUF."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._progress import Report
from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats import checkpoint
from llamacy.formats.gguf_writer import PendingTensor, write_gguf
from llamacy.formats.hf_tokenizer import tokenizer_metadata
from llamacy.models import Architecture, architecture_for_checkpoint
from llamacy.tensor import GGUFFile, QuantizedArray, dequantize, quantize, types

# Each with its number for `general.file_type`.
FILE_TYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7, "q4_0": 2}


@dataclass(frozen=True)
class _Source:
    type: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


def _target_type(name: str, source: _Source, names: Collection[str], wanted: str | None) -> str:
    if len(source.shape) == 1:
        return "f32"
    if wanted is None:
        return source.type
    if source.shape[-1] % types.supported(wanted).block_length:
        return "f16"
    # The head loses most from rounding.
    head = "output.weight" if "output.weight" in names else "token_embd.weight"
    return "q8_0" if wanted == "q4_0" and name == head else wanted


def _rounded(name: str, source: _Source, kind: str) -> QuantizedArray:
    try:
        return quantize(source.read(), kind)
    except OverflowError as error:
        raise ModelFileError(f"{name}: {error}") from None


def _write(
    path: Path,
    metadata: dict[str, Any],
    sources: dict[str, _Source],
    wanted: str | None,
    report: Report,
) -> None:
    def pending(name: str, source: _Source) -> PendingTensor:
        kind = _target_type(name, source, sources, wanted)
        return PendingTensor(name, kind, source.shape, partial(_rounded, name, source, kind))

    tensors = [pending(name, source) for name, source in sources.items()]
    if tensors:
        file_type = wanted or max(tensors, key=lambda tensor: tensor.nbytes).type
        metadata = {**metadata, "general.file_type": FILE_TYPES[file_type]}
    write_gguf(path, {**metadata, "general.quantization_version": 2}, tensors, report)


def _tie_head(tensors: dict[str, checkpoint.StoredTensor], tied: bool) -> None:
    """A tied matrix may be stored under either name, or both. Two that differ are both kept."""
    head = tensors.get("output.weight")
    if head is None and not tied:
        raise ModelFileError("the head's weight is missing, and tie_word_embeddings is not set")
    if head is not None and tied:
        embeddings = tensors.setdefault("token_embd.weight", head)
        if embeddings is head or np.array_equal(embeddings.read(), head.read()):
            del tensors["output.weight"]


def _checkpoint_sources(
    folder: Path, architecture: Architecture, config: Settings, head_size: int
) -> Iterator[tuple[str, _Source]]:
    def read(name: str, stored: checkpoint.StoredTensor) -> NDArray[Any]:
        return architecture.rearrange(name, stored.read(), head_size)

    tensors = checkpoint.stored_tensors(checkpoint.weight_files(folder)).values()
    named = {
        architecture.gguf_name(each.name): each
        for each in tensors
        if not each.name.endswith("rotary_emb.inv_freq")
    }
    _tie_head(named, config.flag("tie_word_embeddings", False))
    for name, stored in named.items():
        yield name, _Source(stored.type, stored.shape, partial(read, name, stored))


def convert_folder(folder: Path, path: Path, wanted: str | None, report: Report) -> None:
    config = Settings(checkpoint.read_json(folder / checkpoint.CONFIG, required=True))
    if "quantization_config" in config:
        raise UnsupportedError(f"{folder} is already quantised; llamacy converts float weights")
    architecture = architecture_for_checkpoint(config.text("model_type"))
    settings, derived = architecture.convert_settings(config)
    metadata = {
        "general.architecture": architecture.name,
        **{f"{architecture.name}.{key}": value for key, value in settings.items()},
        **tokenizer_metadata(folder, config),
    }
    sources = {name: _Source("f32", array.shape, array.copy) for name, array in derived.items()}
    sources.update(
        _checkpoint_sources(folder, architecture, config, settings["attention.key_length"])
    )
    _write(path, metadata, sources, wanted, report)


def convert_gguf(source: Path, path: Path, wanted: str, report: Report) -> None:
    with GGUFFile(source) as file:
        Settings(file.metadata).text("general.architecture")

        def read(name: str) -> NDArray[Any]:
            return dequantize(file.read(name))

        sources = {
            name: _Source(entry.kind.name, entry.shape, partial(read, name))
            for name, entry in file.tensors.items()
        }
        _write(path, dict(file.metadata), sources, wanted, report)
