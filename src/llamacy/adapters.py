"""LoRA adapters, and the set of adapters and control vector that a context has in force."""

import hashlib
import os
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from llamacy import _arguments
from llamacy._arguments import Floats, PathLike
from llamacy._cpu import new_pool
from llamacy._resource import Resource
from llamacy.errors import ClosedError, ModelFileError, UnsupportedError
from llamacy.model import Model
from llamacy.models.variant import LoRAWeights, LowRank, control_input, scale_input
from llamacy.tensor import types
from llamacy.tensor.gguf_file import naming
from llamacy.tensor.program import Shape
from llamacy.tensor.quantized import packed_shape

if TYPE_CHECKING:
    from llamacy.formats.adapter_files import Factors


def _check_fit(model: Model, name: str, factors: "Factors") -> None:
    entries, embeddings = model._weights.entries, "token_embd.weight"
    entry = entries.get(name) or (entries[embeddings] if name == "output.weight" else None)
    if entry is None or len(entry.shape) != 2:
        raise ModelFileError(f"the adapter changes {name}, which is not a matrix of the model")
    if name not in model._definition.adaptable:
        raise UnsupportedError(f"the adapter changes {name}, to which llamacy applies none")
    (rows, cols), rank = entry.shape, factors.b.shape[1]
    expected = ((rows, rank), (cols, rank)) if name == embeddings else ((rank, cols), (rows, rank))
    if (factors.a.shape, factors.b.shape) != expected:
        raise ModelFileError(
            f"the adapter's {factors.a.shape} and {factors.b.shape} do not fit {name} {entry.shape}"
        )
    if not all(np.isfinite(matrix).all() for matrix in factors):
        raise ModelFileError(f"the adapter for {name} holds NaN or infinity")


def _upload(model: Model, factors: Mapping[str, "Factors"]) -> LoRAWeights:
    matrices = {
        f"{name}.{half}": np.ascontiguousarray(matrix)
        for name, pair in factors.items()
        for half, matrix in zip("ab", pair, strict=True)
    }
    tensors, sizes = model._weights.offload.place(
        {name: Shape(*packed_shape(types.F32, m.shape)) for name, m in matrices.items()}
    )
    pool = new_pool()
    for name, matrix in matrices.items():
        tensors[name].fill(matrix, pool, 1)
    pairs = {
        name: LowRank(tensors[f"{name}.a"], tensors[f"{name}.b"], factors[name].b.shape[1])
        for name in sorted(factors)
    }
    summary = "".join(f"{name} {a.checksum} {b.checksum}\n" for name, (a, b, _) in pairs.items())
    return LoRAWeights(pairs, hashlib.sha256(summary.encode()).digest(), sizes)


class LoRA(Resource):
    """A low-rank adapter for one model. Use `LoRA.load`, then `Context.set_lora`."""

    def __init__(self, model: Model, weights: LoRAWeights) -> None:
        if not isinstance(weights, LoRAWeights):
            raise TypeError("an adapter is made by LoRA.load(model, path)")
        self._model_fingerprint = model.fingerprint
        self._weights: LoRAWeights | None = weights
        self._key = object()
        model._register(self)

    @classmethod
    def load(cls, model: Model, path: PathLike) -> "LoRA":
        """From a llama.cpp adapter file, or a PEFT folder."""
        from llamacy.formats.adapter_files import read_lora

        if not isinstance(model, Model):
            raise TypeError(f"an adapter needs a Model, not {type(model).__name__}")
        model._check_open()
        path = _arguments.path(path)
        with naming(path):
            factors = read_lora(path, model._definition.architecture, model._size.head_size)
            if not factors:
                raise ModelFileError("the adapter has no tensors")
            for name, pair in factors.items():
                _check_fit(model, name, pair)
        return cls(model, _upload(model, factors))

    @property
    def closed(self) -> bool:
        return self._weights is None

    def close(self) -> None:
        """Contexts that have it set keep their snapshot."""
        self._weights = None

    def _snapshot(self) -> LoRAWeights:
        weights = self._weights
        if weights is None:
            raise ClosedError("the LoRA is closed")
        return weights

    def _describe(self) -> str:
        pairs = self._snapshot().pairs
        return f"{len(pairs)} matrices, rank {max(pair.rank for pair in pairs.values())}"


def _checked(lora: LoRA) -> LoRA:
    if not isinstance(lora, LoRA):
        raise TypeError(f"expected a LoRA, not {type(lora).__name__}")
    return lora


@dataclass(frozen=True, eq=False)
class Adapters:
    """Never changes: each setter gives a new one, so a running call keeps what it started with."""

    loras: Mapping[object, tuple[LoRAWeights, float]] = field(default_factory=dict)
    control: Mapping[int, Floats] = field(default_factory=dict)

    def with_lora(self, model: Model, lora: LoRA, scale: float) -> "Adapters":
        if _checked(lora)._model_fingerprint != model.fingerprint:
            raise ValueError("the adapter was loaded for another model")
        entry = lora._snapshot(), float(np.float32(_arguments.number("scale", scale, -1e30, 1e30)))
        return replace(self, loras={**self.loras, lora._key: entry})

    def without_lora(self, lora: LoRA) -> "Adapters":
        if _checked(lora)._key not in self.loras:
            raise ValueError("the adapter is not set on this context")
        return replace(self, loras={k: v for k, v in self.loras.items() if k is not lora._key})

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

            path = _arguments.path(vector)
            with naming(path):
                vector = read_control_vector(path, model.n_layer, model.n_embd)
        shape = (model.n_layer, model.n_embd)
        rows = _arguments.floats("a control vector", vector, shape).astype(np.float64)
        rows *= _arguments.number("strength", strength, -1e30, 1e30)
        scaled = _arguments.floats("the control vector times its strength", rows, shape)
        chosen = {
            _arguments.integer("a layer", layer, 0, model.n_layer - 1)
            for layer in (range(model.n_layer) if layers is None else layers)
        }
        return replace(self, control={i: scaled[i] for i in sorted(chosen) if scaled[i].any()})

    @cached_property
    def _active(self) -> list[tuple[LoRAWeights, float]]:
        """In a fixed order, so that the bits do not depend on the order in which they were set."""
        entries = (entry for entry in self.loras.values() if entry[1])
        return sorted(entries, key=lambda entry: (entry[0].fingerprint, entry[1]))

    @cached_property
    def active_loras(self) -> tuple[LoRAWeights, ...]:
        return tuple(weights for weights, _ in self._active)

    @cached_property
    def inputs(self) -> dict[str, Any]:
        """What the graph takes for them."""
        inputs = {control_input(layer): row for layer, row in self.control.items()}
        for index, (weights, scale) in enumerate(self._active):
            for rank in {pair.rank for pair in weights.pairs.values()}:
                inputs[scale_input(index, rank)] = np.full(rank, scale, np.float32)
        return inputs

    @cached_property
    def origin(self) -> int:
        """A 64-bit name for their effect, never 0. Saved state holds it, so it must not change."""
        digest = hashlib.sha256(struct.pack("<I", len(self._active)))
        for weights, scale in self._active:
            digest.update(weights.fingerprint + struct.pack("<f", scale))
        for layer, row in self.control.items():
            digest.update(struct.pack("<I", layer) + row.tobytes())
        return int.from_bytes(digest.digest()[:8], "little") | 1
