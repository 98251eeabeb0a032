"""Low-rank adapters."""

import hashlib
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from llamacy import _arguments
from llamacy._arguments import PathLike
from llamacy._cpu import new_pool
from llamacy._parameters import Parameters, matching
from llamacy._resource import Resource
from llamacy.errors import ClosedError, ModelFileError, UnsupportedError
from llamacy.model import Model
from llamacy.models.variant import LoRAWeights, LowRank
from llamacy.models.weights import EMBEDDINGS, HEAD
from llamacy.tensor import types
from llamacy.tensor.gguf_file import naming
from llamacy.tensor.program import Shape
from llamacy.tensor.quantized import packed_shape

if TYPE_CHECKING:
    from llamacy.formats.adapter_files import Factors

_USUAL_TARGETS = re.compile(r".*blk\.\d+\.(cross_)?(attn|ffn)_(?!gate_inp).*")


def _shapes(name: str, rows: int, cols: int, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return ((rows, rank), (cols, rank)) if name == EMBEDDINGS else ((rank, cols), (rows, rank))


def _check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"an adapter needs a Model, not {type(model).__name__}")
    model._check_open()


def _check_fit(model: Model, name: str, factors: "Factors") -> None:
    entries = model._weights.entries
    entry = entries.get(name) or (entries[EMBEDDINGS] if name == HEAD else None)
    if entry is None or len(entry.shape) != 2:
        raise ModelFileError(f"the adapter changes {name}, which is not a matrix of the model")
    if name not in model._definition.adaptable:
        raise UnsupportedError(f"the adapter changes {name}, to which llamacy applies none")
    if (factors.a.shape, factors.b.shape) != _shapes(
        name, entry.shape[0], entry.shape[1], factors.b.shape[1]
    ):
        raise ModelFileError(
            f"the adapter's {factors.a.shape} and {factors.b.shape} do not fit {name} {entry.shape}"
        )
    if not all(np.isfinite(matrix).all() for matrix in factors.folded()):
        raise ModelFileError(f"the adapter for {name} holds NaN or infinity")


def _upload(model: Model, factors: Mapping[str, "Factors"]) -> LoRAWeights:
    matrices = {
        f"{name}.{half}": np.ascontiguousarray(matrix)
        for name, pair in factors.items()
        for half, matrix in zip("ab", pair.folded(), strict=True)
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
    """A low-rank adapter for one model, from `LoRA.load` or `LoRA.new`."""

    def __init__(self, model: Model, factors: Mapping[str, "Factors"]) -> None:
        if not isinstance(factors, Mapping):
            raise TypeError("an adapter is made by LoRA.load(model, path) or LoRA.new(model)")
        matrices = {
            f"{name}.lora_{half}": matrix
            for name in sorted(factors)
            for half, matrix in zip("ab", factors[name][:2], strict=True)
        }
        parameters = Parameters({name: matrix.shape for name, matrix in matrices.items()})
        for name, matrix in matrices.items():
            parameters[name][:] = matrix
        self._parameters: Parameters | None = parameters
        self._scales = {name: factors[name].scale for name in sorted(factors)}
        self._architecture, self._model_fingerprint = model.architecture, model.fingerprint
        self._snapshots: dict[object, LoRAWeights] = {}  # by where the model's layers are
        self._key = object()
        model._register(self)

    @classmethod
    def load(cls, model: Model, path: PathLike) -> "LoRA":
        """From a llama.cpp adapter file, or a PEFT folder."""
        from llamacy.formats.adapter_files import read_lora

        _check_model(model)
        path = _arguments.path(path)
        with naming(path):
            factors = read_lora(path, model._definition.architecture, model._size.head_size)
            if not factors:
                raise ModelFileError("the adapter has no tensors")
            for name, pair in factors.items():
                _check_fit(model, name, pair)
        return cls(model, factors)

    @classmethod
    def new(
        cls,
        model: Model,
        *,
        rank: int = 8,
        alpha: float = 16,
        targets: str | Iterable[str] | None = None,
        seed: int = 0,
    ) -> "LoRA":
        """One that changes nothing until it is trained: A is random, and B is zero.

        `targets` is globs over GGUF names; by default, every attention and feed-forward matrix.
        """
        from llamacy.formats.adapter_files import Factors, lora_scale

        _check_model(model)
        rank, seed = (
            _arguments.integer("rank", rank, 1, 4096),
            _arguments.integer("seed", seed, 0, 2**32 - 1),
        )
        scale = lora_scale(_arguments.number("alpha", alpha, 1e-9, 1e9), rank)
        entries, factors = model._weights.entries, {}
        names = [name for name in entries if name in model._definition.adaptable]
        for name in (
            filter(_USUAL_TARGETS.fullmatch, names)
            if targets is None
            else matching("targets", targets, names)
        ):
            rows, cols = entries[name].shape
            a_shape, b_shape = _shapes(name, rows, cols, rank)
            random = np.random.RandomState([seed, zlib.crc32(name.encode())])
            a = (2 * random.random_sample(a_shape) - 1) / (
                1 if name == EMBEDDINGS else math.sqrt(cols)
            )
            factors[name] = Factors(a.astype(np.float32), np.zeros(b_shape, np.float32), scale)
        return cls(model, factors)

    def save(self, path: PathLike) -> None:
        """Write it as a llama.cpp adapter, whole or not at all."""
        from llamacy.formats.adapter_files import write_lora

        write_lora(_arguments.path(path), self._architecture, self._factors())

    @property
    def closed(self) -> bool:
        return self._parameters is None

    def close(self) -> None:
        """Contexts that have it set keep their snapshot."""
        self._parameters = None
        self._forget_snapshots()

    def _open_parameters(self) -> Parameters:
        parameters = self._parameters
        if parameters is None:
            raise ClosedError("the LoRA is closed")
        return parameters

    def _factors(self) -> dict[str, "Factors"]:
        from llamacy.formats.adapter_files import Factors

        parameters = self._open_parameters()
        return {
            name: Factors(parameters[f"{name}.lora_a"], parameters[f"{name}.lora_b"], scale)
            for name, scale in self._scales.items()
        }

    def _snapshot(self, model: Model) -> LoRAWeights:
        snapshots, offload = self._snapshots, model._weights.offload
        key = offload.backends[0].name, offload.n_host_layers
        if key not in snapshots:
            snapshots[key] = _upload(model, self._factors())
        return snapshots[key]

    def _forget_snapshots(self) -> None:
        self._snapshots = {}

    def _describe(self) -> str:
        factors = self._factors()
        return f"{len(factors)} matrices, rank {max(pair.b.shape[1] for pair in factors.values())}"


def checked_lora(lora: LoRA, model: Model | None = None) -> LoRA:
    if not isinstance(lora, LoRA):
        raise TypeError(f"expected a LoRA, not {type(lora).__name__}")
    if model and lora._model_fingerprint != model.fingerprint:
        raise ValueError("the adapter was loaded for another model")
    return lora
