"""The LoRA adapters and the control vector that apply to a step."""

import hashlib
import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from llamacy._support import arguments
from llamacy._support.arguments import Floats, PathLike
from llamacy._support.resource import handle_of
from llamacy.gguf.file import naming
from llamacy.model import Model
from llamacy.modeling.variant import LoRAWeights, control_input, rows_input, scale_input
from llamacy.runtime.batch import BatchArrays
from llamacy.runtime.lora import LoRA, adapter_of

ScaledLoRA: TypeAlias = tuple[LoRAWeights, float]


def _in_order(loras: Iterable[ScaledLoRA]) -> list[ScaledLoRA]:
    """Sorts adapters, so that the bits do not depend on the order in which they were given."""
    return sorted(loras, key=lambda entry: (entry[0].fingerprint, entry[1]))


def _inputs(loras: Sequence[ScaledLoRA], control: Mapping[int, Floats]) -> dict[str, Any]:
    inputs = {control_input(layer): row for layer, row in control.items()}
    for index, (weights, scale) in enumerate(loras):
        for rank in weights.ranks:
            inputs[scale_input(index, rank)] = np.full(rank, scale, np.float32)
    return inputs


@dataclass(frozen=True, eq=False)
class Adapters:
    """An immutable set of LoRA adapters with their scales, and a control vector's rows by layer.

    Each change returns a new set, so a running call keeps the one that it started with.
    """

    loras: Mapping[object, ScaledLoRA] = field(default_factory=dict)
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

    def plus(self, other: "Adapters") -> "Adapters":
        """Adds the LoRAs of another set. One that is in both takes the other's scale."""
        if not (self.loras or self.control):
            return other
        return replace(self, loras={**self.loras, **other.loras}) if other.loras else self

    @cached_property
    def active(self) -> list[ScaledLoRA]:
        """The adapters whose scale is not 0, each with that scale, in the order that they apply."""
        return _in_order(entry for entry in self.loras.values() if entry[1])

    @cached_property
    def active_loras(self) -> tuple[LoRAWeights, ...]:
        return tuple(weights for weights, _ in self.active)

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """The graph's inputs by name: the control vector's rows, and the adapters' scales."""
        return _inputs(self.active, self.control)

    @cached_property
    def hash(self) -> int:
        """The adapter hash: 64 bits that identify the set's effect, and are never 0.

        Saved state holds it, so the way that it is computed must not change.
        """
        digest = hashlib.sha256(struct.pack("<I", len(self.active)))
        for weights, scale in self.active:
            digest.update(weights.fingerprint + struct.pack("<f", scale))
        for layer, row in self.control.items():
            digest.update(struct.pack("<I", layer) + row.tobytes())
        return int.from_bytes(digest.digest()[:8], "little") | 1


class RowAdapters(NamedTuple):
    """Adapters that differ between the rows of one step. It has the fields that a graph reads."""

    active_loras: tuple[LoRAWeights, ...]
    control: Mapping[int, Floats]
    inputs: dict[str, Any]


class AdapterMixer:
    """Gives the rows of a step adapters of their own, so that one pass over the weights serves."""

    def __init__(self) -> None:
        self._loras: list[ScaledLoRA] = []  # those of the latest graph

    def mix(
        self, batch: BatchArrays, parts: Sequence[Adapters], lengths: Sequence[int]
    ) -> tuple[BatchArrays, Adapters | RowAdapters]:
        """Returns the batch and the adapters for a step.

        `parts` has the adapters of each run of rows, and `lengths` their lengths. They must all
        have one control vector.
        """
        first = parts[0]
        if all(part is first or part.hash == first.hash for part in parts):
            self._loras = []
            return batch, first
        needed = dict.fromkeys(entry for part in parts for entry in part.active)
        # Each set of adapters needs a graph of its own, and tracing one takes many steps' time.
        if not (needed.keys() <= set(self._loras) and 2 * len(needed) >= len(self._loras)):
            self._loras = _in_order(needed)
        inputs = _inputs(self._loras, first.control)
        for index, entry in enumerate(self._loras):
            flags = np.array([entry in part.active for part in parts], np.int32).repeat(lengths)
            inputs[rows_input(index, "tokens")] = flags
            inputs[rows_input(index, "wanted")] = flags[batch.wanted]
        hashes = np.array([part.hash for part in parts], np.uint64).repeat(lengths)
        loras = tuple(weights for weights, _ in self._loras)
        return batch._replace(adapter_hashes=hashes), RowAdapters(loras, first.control, inputs)
