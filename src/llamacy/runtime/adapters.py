"""The LoRA adapters and the control vector that are set on a context."""

import hashlib
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from llamacy._support import arguments
from llamacy._support.arguments import Floats, PathLike
from llamacy._support.resource import handle_of
from llamacy.gguf.file import naming
from llamacy.model import Model
from llamacy.modeling.variant import LoRAWeights, control_input, scale_input
from llamacy.runtime.lora import LoRA, adapter_of


@dataclass(frozen=True, eq=False)
class Adapters:
    """An immutable set of LoRA adapters with their scales, and a control vector's rows by layer.

    Each change returns a new set, so a running call keeps the one that it started with.
    """

    loras: Mapping[object, tuple[LoRAWeights, float]] = field(default_factory=dict)
    control: Mapping[int, Floats] = field(default_factory=dict)

    def with_lora(self, model: Model, lora: LoRA, scale: float) -> "Adapters":
        adapter = adapter_of(lora, model)
        weights = adapter.snapshot(handle_of(model))
        scale = float(np.float32(arguments.number("scale", scale, -1e30, 1e30)))
        return replace(self, loras={**self.loras, adapter.key: (weights, scale)})

    def without_lora(self, lora: LoRA) -> "Adapters":
        if (key := adapter_of(lora).key) not in self.loras:
            raise ValueError("the adapter is not set on this context")
        return replace(self, loras={k: v for k, v in self.loras.items() if k is not key})

    def with_control(
        self,
        model: Model,
        vector: ArrayLike | PathLike | None,
        strength: float,
        layers: Iterable[int] | None,
    ) -> "Adapters":
        if vector is None:
            return replace(self, control={})
        if isinstance(vector, str | os.PathLike):
            from llamacy.formats.adapter_files import read_control_vector

            path = arguments.path(vector)
            with naming(path):
                vector = read_control_vector(path, model.n_layer, model.n_embd)
        shape = (model.n_layer, model.n_embd)
        rows = arguments.floats("a control vector", vector, shape).astype(np.float64)
        rows *= arguments.number("strength", strength, -1e30, 1e30)
        scaled = arguments.floats("the control vector times its strength", rows, shape)
        chosen = {
            arguments.integer("a layer", layer, 0, model.n_layer - 1)
            for layer in (range(model.n_layer) if layers is None else layers)
        }
        return replace(self, control={i: scaled[i] for i in sorted(chosen) if scaled[i].any()})

    @cached_property
    def _active(self) -> list[tuple[LoRAWeights, float]]:
        """The adapters whose scale is not 0, each with that scale.

        They are sorted, so that the bits do not depend on the order in which they were set.
        """
        entries = (entry for entry in self.loras.values() if entry[1])
        return sorted(entries, key=lambda entry: (entry[0].fingerprint, entry[1]))

    @cached_property
    def active_loras(self) -> tuple[LoRAWeights, ...]:
        return tuple(weights for weights, _ in self._active)

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """The graph's inputs by name: the control vector's rows, and the adapters' scales."""
        inputs = {control_input(layer): row for layer, row in self.control.items()}
        for index, (weights, scale) in enumerate(self._active):
            for rank in {pair.rank for pair in weights.pairs.values()}:
                inputs[scale_input(index, rank)] = np.full(rank, scale, np.float32)
        return inputs

    @cached_property
    def hash(self) -> int:
        """The adapter hash: 64 bits that identify the set's effect, and are never 0.

        Saved state holds it, so the way that it is computed must not change.
        """
        digest = hashlib.sha256(struct.pack("<I", len(self._active)))
        for weights, scale in self._active:
            digest.update(weights.fingerprint + struct.pack("<f", scale))
        for layer, row in self.control.items():
            digest.update(struct.pack("<I", layer) + row.tobytes())
        return int.from_bytes(digest.digest()[:8], "little") | 1
