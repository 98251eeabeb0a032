"""A model: weights that never change, and the graphs traced over them."""

import hashlib
import os
import threading
import time
import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from llamacy import _arguments
from llamacy._arguments import Floats, PathLike
from llamacy._progress import Progress, reporting
from llamacy._resource import Resource
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats.sources import discarding_if_bad, resolve
from llamacy.models.definition import Definition
from llamacy.tensor import Backend, Graph, Scheduler
from llamacy.tensor.gguf_file import naming
from llamacy.tensor.gguf_shards import Shards
from llamacy.tokenizer import Tokenizer


class Model(Resource):
    """A language model, which any number of contexts and threads may share.

    `source` is a GGUF file, a Hugging Face folder, "owner/repo" on huggingface.co, or
    "owner/repo:Q4_K_M" for one of a repository's GGUF files. Safetensors weights are converted
    once, into the cache folder. `quantize` names the type to convert to; None keeps the weights
    exact. `device` is one of `devices()`; it takes the last `n_gpu_layers` layers, or all of them.
    `long_rope` picks the long factors of a model that has two sets.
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
            if n_gpu_layers and device == "cpu":
                warnings.warn("n_gpu_layers does nothing without a device", stacklevel=2)
        long_rope = _arguments.flag("long_rope", long_rope)
        local = _arguments.path(source)
        where = str(local.absolute()) if local.exists() else os.fspath(source)
        options = {"revision": revision, "quantize": quantize, "device": device}
        self._reference = where, {**options, "n_gpu_layers": n_gpu_layers, "long_rope": long_rope}
        self._dependants: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._dependants_lock = threading.RLock()
        started = time.perf_counter()
        self._parts = ExitStack()
        self._backend = Backend(device)
        self._handle = self._backend._handle
        try:
            path = resolve(source, revision, quantize, progress)
            with discarding_if_bad(path, source), Shards(path) as shards:
                self._path, self._metadata = shards.path, shards.metadata
                self._typed_metadata = shards.typed_metadata()
                with naming(shards.path):
                    self._definition = Definition(shards, self._backend, n_gpu_layers, long_rope)
                self._parts.callback(self._definition.close)
                self._size, self._weights = self._definition.size, self._definition.weights
                with reporting(progress, "Loading", "B") as report:
                    self._weights.load(shards, report)
        except BaseException:
            # The traceback, which a notebook keeps, would otherwise keep the weights too.
            self.close()
            raise
        self._load_ms = 1000 * (time.perf_counter() - started)
        self._fingerprint = self._take_fingerprint()

    def _register(self, dependant: Resource) -> None:
        """To be closed with the model."""
        with self._dependants_lock:
            self._check_open()
            self._dependants.add(dependant)

    def _take_fingerprint(self) -> str:
        """Saved state holds this, so how it is made must not change."""
        lines = [
            f"{key} {np.asarray(value).tolist()!a}"
            for key, value in self._metadata.items()
            if key.startswith(f"{self.architecture}.") and not isinstance(value, tuple)
        ] + [
            f"{name} {entry.kind.id} {entry.shape} {self._weights.tensors[name].checksum}"
            for name, entry in self._weights.entries.items()
        ]
        lines += ["long_rope"] * self._definition.long_rope
        return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and the architecture's settings, the same on every machine."""
        return self._fingerprint

    @property
    def architecture(self) -> str:
        return self._definition.architecture.name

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
    def decoder_start_id(self) -> int | None:
        """The token with which an encoder-decoder model starts each reply; None for the others."""
        return self._definition.decoder_start_id

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self._metadata

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with naming(self._path):
            tokenizer = Tokenizer(self._metadata)
            if (count := len(tokenizer._vocabulary.tokens)) > self.n_vocab:
                raise ModelFileError(f"there are {count} tokens, and embeddings for {self.n_vocab}")
        return tokenizer

    def tensor(self, name: str) -> Floats:
        """A float32 copy of the tensor with this GGUF name."""
        self._check_open()
        if name not in self._weights.entries:
            raise KeyError(f"the model has no tensor named {name!r}")
        return self._weights.read(name)

    def unembed(self, hidden: ArrayLike) -> Floats:
        """Hidden states `[..., n_embd]` through the final norm and the head, as logits."""
        self._check_open()
        leading = np.shape(hidden)[:-1]
        rows = _arguments.floats("hidden", hidden, (*leading, self.n_embd))
        with Scheduler(self._weights.offload.backends) as scheduler:
            logits = scheduler.run(self._unembedding, hidden=rows.reshape(-1, self.n_embd))[
                "logits"
            ]
        return logits.reshape(*leading, self.n_vocab)

    @cached_property
    def _unembedding(self) -> Graph:
        self._check_decodes()
        self._register(graph := self._definition.trace_unembedding())
        return graph

    def _check_decodes(self) -> None:
        if not self._definition.decodes:
            raise UnsupportedError(
                f"this {self.architecture} model gives no logits; it serves embed() and rerank()"
            )

    def save(self, path: PathLike, *, progress: Progress = None) -> None:
        """Write the model as one GGUF file, whole or not at all. Its weights stay as they are."""
        from llamacy.formats.gguf_writer import PendingTensor, write_gguf

        self._check_open()
        weights = self._weights
        tensors = [
            PendingTensor(
                name, weights.stored_type(name), entry.shape, partial(weights.restore, name)
            )
            for name, entry in weights.entries.items()
        ]
        with reporting(progress, "Saving", "B") as report:
            write_gguf(_arguments.path(path), self._typed_metadata, tensors, report)

    def close(self) -> None:
        """Free the weights, and close the model's contexts and adapters."""
        with self._dependants_lock:
            self._backend.close()
            dependants = list(self._dependants)
        for dependant in dependants:
            dependant.close()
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
