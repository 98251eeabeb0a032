"""Writing a model with its trained weights, or its adapter, in place."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from llamacy import tensor as lt
from llamacy._arguments import Floats
from llamacy._progress import Report
from llamacy.formats.adapter_files import Factors
from llamacy.formats.convert import write_model
from llamacy.model import Model
from llamacy.models.conversion import Source
from llamacy.models.weights import EMBEDDINGS, HEAD


def merged(model: Model, name: str, factors: Factors) -> Floats:
    a, b = factors.folded()
    change = lt.matmul(a, b) if name == EMBEDDINGS else lt.matmul(b, np.transpose(a))
    return model.tensor(name if name in model._weights.entries else EMBEDDINGS) + change


def write_changed(
    path: Path,
    model: Model,
    changed: Mapping[str, Callable[[], Floats]],
    untied: bool,
    wanted: str | None,
    report: Report,
) -> None:
    """Without a `wanted` type, what has changed is float32 and the rest is as it was."""
    weights = model._weights
    origins = {name: name for name in weights.entries}
    if untied:
        origins.setdefault(HEAD, EMBEDDINGS)
    sources = {
        name: Source(
            "f32" if name in changed else weights.stored_type(origin),
            weights.entries[origin].shape,
            changed.get(name) or partial(weights.read, origin),
        )
        for name, origin in origins.items()
    }

    def stored(name: str) -> lt.QuantizedArray:
        return (
            lt.quantize(changed[name](), "f32")
            if name in changed
            else weights.restore(origins[name])
        )

    metadata = {
        key: value for key, value in model._typed_metadata.items() if key != "general.file_type"
    }
    write_model(path, metadata, sources, wanted, report, stored)
