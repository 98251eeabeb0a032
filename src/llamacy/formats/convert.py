"""Converting a Hugging Face folder, or another GGUF file, to GGUF."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from llamacy._progress import Report
from llamacy._settings import Settings
from llamacy.errors import UnsupportedError
from llamacy.formats import checkpoint
from llamacy.formats.gguf_writer import PendingTensor, write_gguf
from llamacy.formats.hf_tokenizer import tokenizer_metadata
from llamacy.models import Architecture, architecture_for_checkpoint
from llamacy.tensor import GGUFFile, dequantize, quantize, types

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


def _write(
    path: Path,
    metadata: dict[str, Any],
    sources: dict[str, _Source],
    wanted: str | None,
    report: Report,
) -> None:
    def pending(name: str, source: _Source) -> PendingTensor:
        kind = _target_type(name, source, sources, wanted)
        return PendingTensor(name, kind, source.shape, lambda: quantize(source.read(), kind))

    tensors = [pending(name, source) for name, source in sources.items()]
    if tensors:
        file_type = wanted or max(tensors, key=lambda tensor: tensor.nbytes).type
        metadata = {**metadata, "general.file_type": FILE_TYPES[file_type]}
    write_gguf(path, {**metadata, "general.quantization_version": 2}, tensors, report)


def _checkpoint_sources(
    folder: Path, architecture: Architecture, config: Settings, head_size: int
) -> Iterator[tuple[str, _Source]]:
    def read(name: str, stored: checkpoint.StoredTensor) -> NDArray[Any]:
        return architecture.rearrange(name, stored.read(), head_size)

    for stored in checkpoint.stored_tensors(checkpoint.weight_files(folder)).values():
        tied_copy = stored.name == "lm_head.weight" and config.flag("tie_word_embeddings", False)
        if not tied_copy and not stored.name.endswith("rotary_emb.inv_freq"):
            name = architecture.gguf_name(stored.name)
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
