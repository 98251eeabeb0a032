"""Low-rank adapters."""

import hashlib
import math
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Floats, PathLike
from llamacy._support.cpu import new_pool
from llamacy._support.parameters import Parameters
from llamacy._support.resource import Resource, handle_of, open_handle
from llamacy._support.warn import warn
from llamacy.errors import ClosedError, ModelFileError, UnsupportedError
from llamacy.gguf import types
from llamacy.gguf.file import naming
from llamacy.model import Model, source_of
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.loaded import LoadedModel
from llamacy.modeling.variant import LoRAWeights, LowRank
from llamacy.modeling.weights import EMBEDDINGS
from llamacy.tensor.program import Constant
from llamacy.tensor.quantized import packed_shape

if TYPE_CHECKING:
    from llamacy.formats.adapter_files import Factors


def _shapes(name: str, shape: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], ...]:
    """Returns the shapes of A and B for the weight `name`, as `Factors` describes them."""
    *experts, rows, cols = shape
    if name == EMBEDDINGS:
        return (rows, rank), (cols, rank)
    return (*experts, rank, cols), (*experts, rows, rank)


def _loaded(model: Model) -> LoadedModel:
    if not isinstance(model, Model):
        raise TypeError(f"an adapter needs a Model, not {type(model).__name__}")
    return open_handle(model)


def _check_fit(model: LoadedModel, name: str, factors: "Factors") -> None:
    matrix, entry = model.definition.declared.adaptable.get(name), model.weights.entries.get(name)
    if matrix is None and (entry is None or len(entry.shape) < 2):
        raise ModelFileError(f"the adapter changes {name}, which is not a matrix of the model")
    if matrix is None:
        raise UnsupportedError(f"the adapter changes {name}, to which llamacy applies none")
    if (factors.a.shape, factors.b.shape) != _shapes(name, matrix.shape, factors.rank):
        raise ModelFileError(
            f"the adapter's {factors.a.shape} and {factors.b.shape} do not fit "
            f"{name} {matrix.shape}"
        )
    if not all(np.isfinite(matrix).all() for matrix in factors.folded()):
        raise ModelFileError(f"the adapter for {name} holds NaN or infinity")


def _upload(model: LoadedModel, factors: Mapping[str, "Factors"]) -> LoRAWeights:
    """Packs the factors, with their scales folded in, on the backends of the weights they adapt."""
    weights, adaptable = model.weights, model.definition.declared.adaptable
    matrices = {name: list(map(np.ascontiguousarray, factors[name].folded())) for name in factors}
    pairs = {
        name: LowRank(
            Constant(packed_shape(types.F32, a.shape)),
            Constant(packed_shape(types.F32, b.shape)),
            factors[name].rank,
        )
        for name, (a, b) in sorted(matrices.items())
    }
    sizes = weights.offload.allocate(
        (half, adaptable[name].weight in weights.on_device and len(adaptable[name].shape) == 2)
        for name, pair in pairs.items()
        for half in (pair.a, pair.b)
    )
    pool, summary = new_pool(), ""
    for name, (a, b, _) in pairs.items():
        for half, matrix in zip((a, b), matrices[name], strict=True):
            half.tensor.fill(matrix, pool, 1)
        summary += f"{name} {a.tensor.checksum} {b.tensor.checksum}\n"
    return LoRAWeights(pairs, hashlib.sha256(summary.encode()).digest(), sizes)


class Adapter:
    """The inside of a LoRA: its float32 factors, which training changes in place."""

    def __init__(self, model: LoadedModel, factors: Mapping[str, "Factors"]) -> None:
        matrices = {
            f"{name}.lora_{half}": matrix
            for name in sorted(factors)
            for half, matrix in zip("ab", factors[name][:2], strict=True)
        }
        parameters = Parameters({name: matrix.shape for name, matrix in matrices.items()})
        for name, matrix in matrices.items():
            parameters[name][:] = matrix
        self._parameters: Parameters | None = parameters
        self._snapshots: dict[object, LoRAWeights] = {}  # by device and number of CPU layers
        self.scales = {name: factors[name].scale for name in sorted(factors)}
        self.architecture, self.settings = model.definition.architecture, model.definition.settings
        self.weight_names = frozenset(model.weights.entries)
        self.has_classifier = model.definition.classifier is not None
        self.model_fingerprint = model.fingerprint
        # A context knows the adapter by this key, because it must not keep the adapter alive.
        self.key = object()
        model.register(self)

    @property
    def closed(self) -> bool:
        return self._parameters is None

    def close(self) -> None:
        self._parameters = None
        self.forget_snapshots()

    def parameters(self) -> Parameters:
        parameters = self._parameters
        if parameters is None:
            raise ClosedError("the LoRA is closed")
        return parameters

    def factors(self) -> dict[str, "Factors"]:
        from llamacy.formats.adapter_files import Factors

        parameters = self.parameters()
        return {
            name: Factors(parameters[f"{name}.lora_a"], parameters[f"{name}.lora_b"], scale)
            for name, scale in self.scales.items()
        }

    def snapshot(self, model: LoadedModel) -> LoRAWeights:
        """Returns the factors as they are now, packed and placed beside the model's weights."""
        snapshots, offload = self._snapshots, model.weights.offload
        key = offload.backends[0].name, offload.n_host_layers
        if key not in snapshots:
            snapshots[key] = _upload(model, self.factors())
        return snapshots[key]

    def forget_snapshots(self) -> None:
        """Drops the cached snapshots, which go stale when the factors change."""
        self._snapshots = {}


class LoRA(Resource[Adapter]):
    """A low-rank adapter for one model.

    Make one with `LoRA.load` or `LoRA.new`, which find the `factors` for a `model`. Contexts that
    have it set keep their own snapshot, which `close()` leaves alone.
    """

    def __init__(self, model: Model, factors: Mapping[str, "Factors"]) -> None:
        if not isinstance(factors, Mapping):
            raise TypeError("an adapter is made by LoRA.load(model, path) or LoRA.new(model)")
        self._handle = Adapter(_loaded(model), factors)
        self._source = source_of(model)

    @classmethod
    def load(cls, model: Model, path: PathLike) -> "LoRA":
        """Reads an adapter for `model` from `path`, a llama.cpp adapter file or a PEFT folder."""
        from llamacy.formats.adapter_files import read_lora
        from llamacy.formats.peft import read_peft

        loaded = _loaded(model)
        path = arguments.path(path)
        with naming(path):
            if path.is_dir():
                factors = read_peft(path, loaded.definition)
            else:
                factors = read_lora(path, loaded.definition.architecture)
            if not factors:
                raise ModelFileError("the adapter has no tensors")
            for name, pair in factors.items():
                _check_fit(loaded, name, pair)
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
        """Returns an adapter to train. A is random and B is zero, so at first it changes nothing.

        Args:
            model: The model to adapt.
            rank: The inner dimension of each pair of matrices.
            alpha: Sets the scale: the adapter adds `alpha / rank * B @ A` to each weight.
            targets: The weights to adapt: globs over their GGUF names, or names of modules as
                PEFT takes them, such as "q_proj" or "all-linear". By default they are all the
                attention, recurrent and feed-forward matrices, but for those of experts.
            seed: The seed of the random A matrices.
        """
        from llamacy.formats.adapter_files import Factors, lora_scale
        from llamacy.formats.targets import chosen_targets

        loaded = _loaded(model)
        rank = arguments.integer("rank", rank, 1, 4096)
        seed = arguments.integer("seed", seed, 0, 2**32 - 1)
        scale = lora_scale(arguments.number("alpha", alpha, 1e-9, 1e9), rank)
        adaptable, factors = loaded.definition.declared.adaptable, {}
        for name in chosen_targets(loaded.definition, targets):
            a_shape, b_shape = _shapes(name, adaptable[name].shape, rank)
            random = np.random.RandomState([seed, zlib.crc32(name.encode())])
            divisor = 1 if name == EMBEDDINGS else math.sqrt(a_shape[-1])
            a = (2 * random.random_sample(a_shape) - 1) / divisor
            factors[name] = Factors(a.astype(np.float32), np.zeros(b_shape, np.float32), scale)
        return cls(model, factors)

    def save(self, path: PathLike) -> None:
        """Writes the adapter to `path` as a llama.cpp adapter file, whole or not at all."""
        from llamacy.formats.adapter_files import write_lora

        path = arguments.path(path)
        if path.suffix in (".safetensors", ".bin", ".pt"):
            warn(f"{path} is written as GGUF, whatever its name; for PEFT, use save_peft")
        write_lora(path, self._handle.architecture.name, self._handle.factors())

    def save_peft(self, folder: PathLike) -> None:
        """Writes the adapter into `folder`, for PEFT to load onto transformers' language model."""
        from llamacy.formats.peft_writer import BaseModel, write_peft

        adapter = self._handle
        if not isinstance(adapter.architecture, Decoder):
            raise UnsupportedError("save_peft is for the adapters of models that generate text")
        is_folder = not os.path.isfile(self._source) and ":" not in os.path.basename(self._source)
        base = BaseModel(
            adapter.architecture,
            adapter.settings,
            adapter.weight_names,
            self._source if is_folder else None,
            adapter.has_classifier,
        )
        write_peft(arguments.path(folder), adapter.factors(), base)

    @property
    def weights(self) -> dict[str, Floats]:
        """Copies of the matrices, named as in `Trainer.gradients`: "blk.0.attn_q.weight.lora_a"."""
        return {name: array.copy() for name, array in self._handle.parameters().items()}

    def _describe(self) -> str:
        factors = self._handle.factors()
        return f"{len(factors)} matrices, rank {max(pair.rank for pair in factors.values())}"


def adapter_of(lora: LoRA, model: Model | None = None) -> Adapter:
    """Returns the inside of a user's LoRA, after checking that it is for `model`, if given."""
    if not isinstance(lora, LoRA):
        raise TypeError(f"expected a LoRA, not {type(lora).__name__}")
    if model and handle_of(lora).model_fingerprint != model.fingerprint:
        raise ValueError("the adapter was loaded for another model")
    return handle_of(lora)
