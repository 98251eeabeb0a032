"""Writing a model with its trained weights, or with its adapter merged in."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from llamacy import tensor as lt
from llamacy._support.arguments import Floats
from llamacy._support.progress import Report
from llamacy._support.resource import handle_of
from llamacy.formats.adapter_files import Factors
from llamacy.formats.convert import write_model
from llamacy.model import Model
from llamacy.modeling.conversion import LazyTensor
from llamacy.modeling.weights import EMBEDDINGS, HEAD


def _merged(model: Model, name: str, updates: Mapping[str, Factors]) -> Floats:
    loaded = handle_of(model)
    weight = model.tensor(name if name in loaded.weights.entries else EMBEDDINGS)
    for part, factors in updates.items():
        (a, b), first = factors.folded(), loaded.definition.declared.adaptable[part].first_row
        if name == EMBEDDINGS:
            weight += lt.matmul(a, b)
            continue
        scale, count = name.removesuffix("weight") + "scale", len(b) if b.ndim == 3 else 1
        entry = loaded.weights.entries.get(scale)
        # The product is later multiplied by any scale. The last of a mixture has the adapter's too.
        is_scaled = entry and entry.shape == (count,) and "ffn_down_exps" not in name
        scales = model.tensor(scale) if is_scaled else np.ones(count, np.float32)
        stacks = (x.reshape(count, *x.shape[-2:]) for x in (weight, a, b))
        for matrix, own_a, own_b, own_scale in zip(*stacks, scales, strict=True):
            matrix[first : first + len(own_b)] += lt.matmul(own_b, own_a.T) / own_scale
    return weight


def merged_weights(model: Model, factors: Mapping[str, Factors]) -> dict[str, Callable[[], Floats]]:
    """Returns, for each weight that an adapter changes, a function that gives the sum."""
    adaptable = handle_of(model).definition.declared.adaptable
    updates: dict[str, dict[str, Factors]] = defaultdict(dict)
    for name, pair in factors.items():
        # A tied head gets a tensor of its own.
        updates[name if name == HEAD else adaptable[name].weight][name] = pair
    return {name: partial(_merged, model, name, own) for name, own in updates.items()}


def write_trained_model(
    path: Path,
    model: Model,
    changed: Mapping[str, Callable[[], Floats]],
    untie_head: bool,
    quantize: str | None,
    report: Report,
) -> None:
    """Writes a copy of a model as a GGUF file, with some of its weights replaced.

    Args:
        path: The file to write.
        model: The model to copy.
        changed: For each replaced weight, by GGUF name, a function that returns its values.
        untie_head: Whether a head that is tied to the embeddings gets a tensor of its own.
        quantize: The file's type. With None, changed weights are float32 and the others are copied.
        report: A function to call with (done, total) bytes.
    """
    weights = handle_of(model).weights
    copied_from = {name: name for name in weights.entries}
    if untie_head:
        copied_from.setdefault(HEAD, EMBEDDINGS)
    inputs = {
        name: LazyTensor(
            "f32" if name in changed else weights.stored_type(stored_name),
            weights.entries[stored_name].shape,
            changed.get(name) or partial(weights.read, stored_name),
        )
        for name, stored_name in copied_from.items()
    }

    def stored(name: str) -> lt.QuantizedArray:
        return (
            lt.quantize(changed[name](), "f32")
            if name in changed
            else weights.restore(copied_from[name])
        )

    metadata = {
        key: value
        for key, value in handle_of(model).typed_metadata.items()
        if key != "general.file_type"
    }
    write_model(path, metadata, inputs, quantize, report, stored)
