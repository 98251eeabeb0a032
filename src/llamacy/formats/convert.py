"""Converting a Hugging Face folder, or another GGUF file, to GGUF."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llamacy._support.progress import Progress, Report, reporting
from llamacy._support.settings import Settings
from llamacy._support.warn import warn
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats import hf_folder, hf_heads, ollama
from llamacy.formats.accounting import UNAPPLIED_KEY, Ledger
from llamacy.formats.generation_config import sampling_metadata
from llamacy.formats.hf_config import read_config
from llamacy.formats.hf_tokenizer import tokenizer_metadata
from llamacy.formats.hf_weights import stored_tensors
from llamacy.formats.sentence_folder import sentence_parts
from llamacy.gguf.file_types import FILE_TYPES, tensor_types
from llamacy.gguf.header import TensorEntry
from llamacy.gguf.shards import Shards
from llamacy.gguf.writer import PendingTensor, write_gguf
from llamacy.modeling.architecture import Architecture, Decoder
from llamacy.modeling.conversion import (
    Conversion,
    LazyTensor,
    LazyTensors,
    halve_gates,
    stack_experts,
)
from llamacy.tensor import QuantizedArray, dequantize, quantize


def _quantized(name: str, tensor: LazyTensor, kind: str) -> QuantizedArray:
    try:
        return quantize(tensor.read(), kind)
    except OverflowError as error:
        raise ModelFileError(f"{name}: {error}") from None


def write_model(
    path: Path,
    metadata: dict[str, Any],
    inputs: LazyTensors,
    wanted: str | None,
    report: Report,
    unchanged: Callable[[str], QuantizedArray] | None = None,
) -> None:
    """Writes a model as a GGUF file, converting one tensor at a time.

    Args:
        path: The file to write, whole or not at all.
        metadata: The GGUF metadata, by key.
        inputs: The tensors, by GGUF name.
        wanted: One of FILE_TYPES, or None for the matrices to keep their types.
        report: What to call with the bytes done and their total.
        unchanged: Returns a tensor's stored bytes by name. It is used for a tensor that has its
            target type already, which is then copied and not quantised again.
    """
    n_layer = metadata.get(f"{metadata['general.architecture']}.block_count")
    shapes = {name: tensor.shape for name, tensor in inputs.items()}
    kinds = tensor_types(
        shapes, int(n_layer) if isinstance(n_layer, int | np.integer) else 0, wanted
    )
    tensors = []
    for name, tensor in inputs.items():
        kind = kinds[name] or tensor.type
        make: Callable[[], QuantizedArray] = partial(_quantized, name, tensor, kind)
        # Quantising a checkpoint's quantised weights again would only lose accuracy.
        if tensor.stored and wanted not in ("f32", "f16", "bf16"):
            kind, make = tensor.type, tensor.stored
        elif unchanged and kind == tensor.type:
            make = partial(unchanged, name)
        tensors.append(PendingTensor(name, kind, tensor.shape, make))
    largest = max(tensors, key=lambda tensor: tensor.nbytes).type if tensors else None
    if (file_type := wanted or largest) in FILE_TYPES and (wanted or not unchanged):
        metadata = {**metadata, "general.file_type": FILE_TYPES[file_type]}
    write_gguf(path, {**metadata, "general.quantization_version": 2}, tensors, report)


def _tie_head(inputs: LazyTensors) -> None:
    """Keeps a tied head only as the embeddings, whichever of the two names it is stored under.

    If both are stored and they differ, both are kept.
    """
    head = inputs.get("output.weight")
    if head is not None:
        embeddings = inputs.setdefault("token_embd.weight", head)
        if embeddings is head or np.array_equal(embeddings.read(), head.read()):
            del inputs["output.weight"]


def _read_tensors(ledger: Ledger, family: type[Architecture], config: Settings) -> LazyTensors:
    """Returns a folder's tensors by their GGUF names, with their values in GGUF's order."""
    conversion, tensors = family.conversion, {}
    settings = Settings(conversion.settings(config))
    files = hf_folder.weight_files(ledger.folder)
    has_bytes = "quantization_config" in config
    for stored in stored_tensors(files, conversion.left_out, has_bytes).values():
        name = conversion.gguf_name(stored.name, settings)
        if "pooler." in stored.name and name in tensors:
            continue  # RoBERTa's classifier has a layer of its own in the pooler's place.
        if not stored.shape or 0 in stored.shape:
            raise ModelFileError(f"{stored.name} cannot have shape {stored.shape}")
        tensors[name] = LazyTensor(stored.type, stored.shape, stored.read).changed(
            partial(_reordered, conversion, name, settings)
        )
    stack_experts(tensors)
    return tensors


def _convert_folder(
    folder: Path, path: Path, wanted: str | None, report: Report, for_llama_cpp: bool
) -> None:
    ledger = Ledger(folder)
    architecture, config = read_config(ledger)
    conversion = architecture.conversion
    if (folder / hf_folder.ADAPTER).exists():
        ledger.note(f"the adapter of {hf_folder.ADAPTER} (LoRA.load opens that)")
    of_sentences, dense_layers, scored_tokens = sentence_parts(ledger, architecture.name)
    settings = conversion.settings(config)
    derived = {key: settings.pop(key) for key in list(settings) if key.endswith(".weight")}
    inputs = {name: LazyTensor("f32", array.shape, array.copy) for name, array in derived.items()}
    inputs |= _read_tensors(ledger, architecture, config)
    conversion.adjust(inputs, config)
    of_head = hf_heads.convert_classifier(ledger, architecture, inputs, config)
    if scored_tokens:
        of_head = hf_heads.classifier_of_tokens(inputs, scored_tokens, architecture.name)
    if not issubclass(architecture, Decoder):
        has_head = "mlm.dense.weight" in inputs and not of_sentences
        if drops_head := has_head and for_llama_cpp and architecture.name != "mpnet":
            warn(
                "the head for masked tokens is left out, since llama.cpp refuses a file "
                "with it; --keep-head keeps it"
            )
        if drops_head or not has_head:
            hf_heads.drop(inputs, *hf_heads.MASK_HEAD)
    halve_gates(inputs)
    conversion.amend(inputs, settings)
    if left := [name for name, tensor in inputs.items() if tensor.type == "u8"]:
        raise UnsupportedError(f"{left[0]} is u8; llamacy converts f32, f16 and bf16")
    if config.flag("tie_word_embeddings", False):
        _tie_head(inputs)
    elif issubclass(architecture, Decoder) and "output.weight" not in inputs:
        if not (of_sentences or of_head):
            raise ModelFileError("the head's weight is missing, and tie_word_embeddings is not set")
        settings["lacks_head"] = True
    # In Gemma 4, "vision" lets only the tokens of an image see each other.
    both_ways = config.raw("use_bidirectional_attention") not in (None, False, "vision")
    if not config.flag("is_causal", True) or both_ways:
        settings["attention.causal"] = False
    metadata = {
        "general.architecture": architecture.name,
        **{f"{architecture.name}.{key}": value for key, value in settings.items()},
        **of_sentences,
        **of_head,
        **sampling_metadata(ledger),
        **tokenizer_metadata(ledger, config),
        UNAPPLIED_KEY: [each.encode(errors="replace").decode() for each in ledger.unapplied()],
    }
    write_model(path, metadata, inputs | dense_layers, wanted, report)


def _reordered(conversion: Conversion, name: str, settings: Settings, values: Any) -> Any:
    return conversion.order_columns(name, conversion.order_rows(name, values, settings), settings)


def _convert_gguf(original: Path, path: Path, wanted: str | None, report: Report) -> None:
    with Shards(original) as shards:
        Settings(shards.metadata).text("general.architecture")
        ollama.respell(shards)

        def lazy(name: str, entry: TensorEntry) -> LazyTensor:
            # A model that was published in MXFP4 has no finer weights to round.
            keeps = entry.kind.name == "mxfp4" and "gpt-oss.block_count" in shards.metadata
            stored = partial(shards.read, name) if keeps else None
            return LazyTensor(
                entry.kind.name, entry.shape, lambda: dequantize(shards.read(name)), stored
            )

        inputs = {name: lazy(name, entry) for name, entry in shards.tensors.items()}
        write_model(path, shards.typed_metadata(), inputs, wanted, report, shards.read)


def convert(
    original: Path,
    path: Path,
    wanted: str | None,
    progress: Progress,
    *,
    for_llama_cpp: bool = False,
) -> None:
    """Converts `original`, a Hugging Face folder or a GGUF file, to the GGUF file `path`.

    `wanted` is one of FILE_TYPES, or None to keep the weights exact. `for_llama_cpp` leaves out a
    head that would keep llama.cpp from opening the file.
    """
    with reporting(progress, "Converting", "B") as report:
        if original.is_dir():
            _convert_folder(original, path, wanted, report, for_llama_cpp)
        else:
            _convert_gguf(original, path, wanted, report)
