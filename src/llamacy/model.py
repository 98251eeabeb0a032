"""A model: weights that never change, and the graphs traced over them."""

import hashlib
import os
import threading
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from llamacy import _arguments
from llamacy._arguments import Floats, PathLike
from llamacy._progress import Progress, reporting
from llamacy._resource import Resource
from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats.sources import discarding_if_bad, resolve
from llamacy.models import architecture_named
from llamacy.models.dimensions import Dimensions
from llamacy.models.layers import Network
from llamacy.models.rope import Rotation
from llamacy.models.variant import GraphCache, Variant
from llamacy.models.weights import Weights
from llamacy.tensor import Backend, GGUFFile, Graph, Scheduler
from llamacy.tensor.gguf_file import naming
from llamacy.tokenizer import Tokenizer


class Model(Resource):
    """A language model, which any number of contexts and threads may share.

    `source` is a GGUF file, a Hugging Face folder, or "owner/repo" on huggingface.co. Safetensors
    weights are converted once, into the cache folder. `quantize` names the type to convert to;
    None keeps the weights exact.
    """

    def __init__(
        self,
        source: PathLike,
        *,
        revision: str | None = None,
        quantize: str | None = None,
        device: str = "cpu",
        n_gpu_layers: int | None = None,
        long_rope: bool = False,
        progress: Progress = None,
    ) -> None:
        if n_gpu_layers is not None:
            _arguments.integer("n_gpu_layers", n_gpu_layers, -1)
        if long_rope:
            raise UnsupportedError("long_rope is for a model with two sets of RoPE factors")
        local = _arguments.path(source)
        where = str(local.absolute()) if local.exists() else os.fspath(source)
        self._reference = where, {"revision": revision, "quantize": quantize, "device": device}
        self._dependants: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._dependants_lock = threading.RLock()
        self._graphs = GraphCache()
        started = time.perf_counter()
        self._parts = ExitStack()
        self._backend = Backend(device)
        self._handle = self._backend._handle
        try:
            path = resolve(source, revision, quantize, progress)
            with discarding_if_bad(path, source), GGUFFile(path) as file:
                with naming(file.path):
                    self._prepare(file)
                with reporting(progress, "Loading", "B") as report:
                    self._weights.load(file, report)
        except BaseException:
            # The traceback, which a notebook keeps, would otherwise keep the weights too.
            self.close()
            raise
        self._load_ms = 1000 * (time.perf_counter() - started)
        self._fingerprint = self._take_fingerprint()

    def _prepare(self, file: GGUFFile) -> None:
        """Everything but reading the weights. Tracing is what checks their shapes."""
        self._path, self._metadata = file.path, file.metadata
        metadata = Settings(file.metadata)
        if metadata.integer("split.count", 0, least=0) > 1:
            raise UnsupportedError("this is one shard of a split file; merge the shards first")
        self._architecture = architecture_named(metadata.text("general.architecture"))
        if "token_embd.weight" not in file.tensors:
            raise ModelFileError("this is not a whole model: token_embd.weight is missing")
        self._settings = metadata.under(self._architecture.name)
        self._size = Dimensions.read(self._settings, file.tensors["token_embd.weight"].shape[0])
        self._weights = Weights(file, self._backend)
        self._parts.callback(self._weights.close)

        net = self._network(Variant())
        self._graphs.get(Variant(), lambda _: net.graph)
        net.decoder(self._architecture.forward)
        self._activation_names, self._plain_rotation = tuple(net.activations), net.rotation
        if net.unused:
            raise UnsupportedError(
                f"the tensor {min(net.unused)} has no place in a {self.architecture} model"
            )

    def _register(self, dependant: Resource) -> None:
        """To be closed with the model."""
        with self._dependants_lock:
            self._check_open()
            self._dependants.add(dependant)

    def _network(self, variant: Variant) -> Network:
        self._check_open()
        return Network(self._weights, self._settings, self._size, variant)

    def _trace(self, variant: Variant) -> Graph:
        return self._network(variant).decoder(self._architecture.forward)

    def _rotation(self) -> Rotation | None:
        rotation = self._plain_rotation
        if rotation and "rope_freqs.weight" in self._weights.entries:
            return rotation._replace(
                frequencies=rotation.frequencies / self.tensor("rope_freqs.weight")
            )
        return rotation

    def _take_fingerprint(self) -> str:
        """Saved state holds this, so how it is made must not change."""
        lines = [
            f"{key} {np.asarray(value).tolist()!a}"
            for key, value in self._metadata.items()
            if key.startswith(self._settings.prefix) and not isinstance(value, tuple)
        ] + [
            f"{name} {entry.kind.id} {entry.shape} {self._weights.tensors[name].checksum}"
            for name, entry in self._weights.entries.items()
        ]
        return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and the architecture's settings, the same on every machine."""
        return self._fingerprint

    @property
    def architecture(self) -> str:
        return self._architecture.name

    @property
    def n_vocab(self) -> int:
        return self._size.n_vocab

    @property
    def n_embd(self) -> int:
        return self._size.n_embd

    @property
    def n_layer(self) -> int:
        return self._size.n_layer

    @property
    def n_ctx_train(self) -> int:
        return self._size.n_ctx_train

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with naming(self._path):
            return Tokenizer(self._metadata)

    def tensor(self, name: str) -> Floats:
        """A float32 copy of the tensor with this GGUF name."""
        self._check_open()
        if name not in self._weights.entries:
            raise KeyError(f"the model has no tensor named {name!r}")
        return self._weights.read(name)

    def unembed(self, hidden: ArrayLike) -> Floats:
        """Hidden states `[..., n_embd]` through the final norm and the head, as logits."""
        leading = np.shape(hidden)[:-1]
        rows = _arguments.floats("hidden", hidden, (*leading, self.n_embd))
        with (
            self._network(Variant()).unembedding() as graph,
            Scheduler([self._backend]) as scheduler,
        ):
            logits = scheduler.run(graph, hidden=rows.reshape(-1, self.n_embd))["logits"]
        return logits.reshape(*leading, self.n_vocab)

    def close(self) -> None:
        """Free the weights, and close the model's contexts and adapters."""
        with self._dependants_lock:
            self._backend.close()
            dependants = list(self._dependants)
        for dependant in dependants:
            dependant.close()
        self._graphs.clear()
        self._parts.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """By reference: the other process opens the same source."""
        self._check_open()
        return _reopen, (*self._reference, self._fingerprint)

    def _describe(self) -> str:
        return f"{self.architecture}, {self.n_layer} layers of {self.n_embd}, {self._path.name}"


def _reopen(source: str, options: dict[str, Any], fingerprint: str) -> Model:
    model = Model(source, **options, progress=False)
    if model.fingerprint != fingerprint:
        model.close()
        raise ModelFileError(f"{source} has changed since the model was pickled")
    return model
