"""Writing a model with its trained weights, or its adapter, in place."""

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


def merged(model: Model, name: str, factors: Factors) -> Floats:
    a, b = factors.folded()
    change = lt.matmul(a, b) if name == EMBEDDINGS else lt.matmul(b, np.transpose(a))
    return model.tensor(name if name in handle_of(model).weights.entries else EMBEDDINGS) + change


def write_changed(
    path: Path,
    model: Model,
    changed: Mapping[str, Callable[[], Floats]],
    untied: bool,
    wanted: str | None,
    report: Report,
) -> None:
    """Without a `wanted` type, what has changed is float32 and the rest is as it was."""
    weights = handle_of(model).weights
    copied_from = {name: name for name in weights.entries}
    if untied:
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
    write_model(path, metadata, inputs, wanted, report, stored)
