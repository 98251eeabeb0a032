"""A model: weights that never change, and the graphs traced over them."""

import os
import sys
import time
import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from llamacy._support import arguments
from llamacy._support.arguments import Floats, PathLike
from llamacy._support.progress import Progress, reporting
from llamacy._support.resource import Resource, handle_of, open_handle
from llamacy._support.settings import Settings
from llamacy.architectures import family_named
from llamacy.errors import ModelFileError
from llamacy.formats import ollama
from llamacy.formats.accounting import warn_of_model_file
from llamacy.formats.sources import discarding_if_bad, resolve
from llamacy.gguf.file import naming
from llamacy.gguf.shards import Shards
from llamacy.modeling.definition import Definition
from llamacy.modeling.loaded import LoadedModel
from llamacy.modeling.packed_file import map_weights
from llamacy.tensor import Backend, Scheduler
from llamacy.tokenizer import Tokenizer
from llamacy.tokenizer.vocabulary import within_embeddings

if TYPE_CHECKING:
    from llamacy.tasks.sampling import Sampling

_USUAL_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("revision", "quantize", "n_gpu_layers")),
    "device": "cpu",
    "long_rope": False,
    "mmap": False,
}
# The pickled references of the models that are open, with the state of their files.
_open_models: "weakref.WeakKeyDictionary[Model, object]" = weakref.WeakKeyDictionary()
# A worker process keeps its latest model, since each of its tasks unpickles that and drops it.
_kept_by_worker: list["Model"] = []


class Model(Resource[LoadedModel]):
    """A language model, which any number of contexts and threads may share.

    Closing it frees the weights, and closes its contexts, adapters and trainers.

    Args:
        source: A GGUF file, a Hugging Face folder, "owner/repo" on huggingface.co, or
            "owner/repo:Q4_K_M" for one of a repository's GGUF files. Safetensors weights are
            converted once, into the cache folder.
        revision: A branch, tag or commit of a repository on huggingface.co.
        quantize: The type to convert the weights to, such as "q8_0". None keeps them exact.
        device: One of `devices()`.
        n_gpu_layers: How many of the last layers go on the device; None or -1 for all of them.
        long_rope: Whether to use the long RoPE factors of a model that has two sets.
        mmap: Whether to write the packed weights once to the cache folder, and map them from there.
            Then the model opens at once, processes share it, and it may be larger than memory.
        progress: Whether to show a bar, or a function to call with (done, total). None shows a
            bar for slow work, in a terminal or notebook.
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
        mmap: bool = False,
        progress: Progress = None,
    ) -> None:
        if n_gpu_layers is not None:
            arguments.integer("n_gpu_layers", n_gpu_layers, -1)
            if n_gpu_layers and device == "cpu":
                warnings.warn("n_gpu_layers does nothing without a device", stacklevel=2)
        long_rope = arguments.flag("long_rope", long_rope)
        if (mmap := arguments.flag("mmap", mmap)) and device != "cpu":
            raise ValueError("mmap is for the CPU; a device needs its own copy of the weights")
        local = arguments.path(source)
        where = str(local.absolute()) if local.exists() else os.fspath(source)
        options: dict[str, Any] = {"revision": revision, "quantize": quantize, "device": device}
        options |= {"n_gpu_layers": n_gpu_layers, "long_rope": long_rope, "mmap": mmap}
        self._reference = where, options
        started = time.perf_counter()
        # A failure frees the weights at once, since a notebook keeps the traceback that holds them.
        with ExitStack() as on_failure:
            backend = on_failure.enter_context(Backend(device))
            path = resolve(source, revision, quantize, progress)
            with discarding_if_bad(path, source), Shards(path) as shards:
                with naming(shards.path):
                    ollama.respell(shards)
                    family = family_named(Settings(shards.metadata).text("general.architecture"))
                    definition = Definition(family, shards, backend, n_gpu_layers, long_rope)
                on_failure.callback(definition.close)
                warn_of_model_file(source, shards.metadata)
                with reporting(progress, "Loading", "B") as report:
                    if mmap:
                        map_weights(definition.weights, shards, source, report)
                    else:
                        definition.weights.load(shards, report)
            load_ms = 1000 * (time.perf_counter() - started)
            self._handle = LoadedModel(definition, backend, shards, load_ms)
            _open_models[self] = _file_state(self._reference, path)
            on_failure.pop_all()

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and the architecture's settings, the same on every machine."""
        return self._handle.fingerprint

    @property
    def architecture(self) -> str:
        """GGUF's name for the model's family, such as "llama"."""
        return self._handle.definition.architecture.name

    @property
    def n_vocab(self) -> int:
        """The number of token ids, which is the length of a row of logits."""
        return self._handle.definition.declared.n_vocab

    @property
    def n_embd(self) -> int:
        """The length of a hidden state."""
        return self._handle.definition.architecture.n_embd

    @property
    def n_layer(self) -> int:
        """The number of layers; the decoder's, if there is an encoder too."""
        return self._handle.definition.architecture.n_layer

    @property
    def n_ctx_train(self) -> int:
        """The number of positions that the model was trained on."""
        return self._handle.definition.architecture.n_ctx_train

    @property
    def decoder_start_id(self) -> int | None:
        """The token with which an encoder-decoder model starts each reply; None for the others."""
        return self._handle.definition.decoder_start_id

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a classifier's outputs, in order. Other models have none."""
        classifier = self._handle.definition.classifier
        return classifier.labels if classifier else ()

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The GGUF file's metadata, by key."""
        return self._handle.metadata

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        with naming(self._handle.path):
            return Tokenizer(within_embeddings(self.metadata, self.n_vocab))

    @property
    def sampling(self) -> "Sampling":
        """The sampling that the publisher advises, or else greedy. No task uses it unasked."""
        from llamacy.tasks.advice import advised_sampling

        with naming(self._handle.path):
            return advised_sampling(self.metadata)

    def tensor(self, name: str) -> Floats:
        """Returns a float32 copy of the tensor with this GGUF `name`."""
        weights = open_handle(self).weights
        if name not in weights.entries:
            raise KeyError(f"the model has no tensor named {name!r}")
        return weights.read(name)

    def unembed(self, hidden: ArrayLike) -> Floats:
        """Returns the logits, `[..., n_vocab]`, of `hidden` states, `[..., n_embd]`.

        They go through the final norm and the head, with no adapters.
        """
        loaded = open_handle(self)
        leading = np.shape(hidden)[:-1]
        rows = arguments.floats("hidden", hidden, (*leading, self.n_embd)).reshape(-1, self.n_embd)
        with Scheduler(loaded.weights.offload.backends) as scheduler:
            logits = scheduler.run(loaded.definition.unembedding, hidden=rows)["logits"]
        return logits.reshape(*leading, self.n_vocab)

    def save(self, path: PathLike, *, progress: Progress = None) -> None:
        """Writes the model to `path` as one GGUF file, whole or not at all, in the types it has.

        `progress` is as in `Model`.
        """
        from llamacy.gguf.writer import PendingTensor, write_gguf

        loaded = open_handle(self)
        weights = loaded.weights
        tensors = [
            PendingTensor(
                name, weights.stored_type(name), entry.shape, partial(weights.restore, name)
            )
            for name, entry in weights.entries.items()
        ]
        with reporting(progress, "Saving", "B") as report:
            write_gguf(arguments.path(path), loaded.typed_metadata, tensors, report)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles by reference: the other process opens the same source."""
        return _reopen, (*self._reference, open_handle(self).fingerprint)

    def _describe(self) -> str:
        name = self._handle.path.name
        return f"{self.architecture}, {self.n_layer} layers of {self.n_embd}, {name}"


def source_of(model: Model) -> str:
    """Returns the path or the name on the hub that a model was opened from."""
    return model._reference[0]  # noqa: SLF001


def _file_state(reference: tuple[str, dict[str, Any]], path: Path) -> object:
    return reference, path.absolute(), path.stat().st_mtime_ns, path.stat().st_size


def open_shared(source: PathLike, **options: Any) -> Model:
    """Is `Model(source, **options)`, but shares the weights of an equal model that is open."""
    local = arguments.path(source)
    where = str(local.absolute()) if local.exists() else os.fspath(source)
    reference = where, _USUAL_OPTIONS | options
    path = resolve(source, reference[1]["revision"], reference[1]["quantize"], False)
    state = _file_state(reference, path)
    twins = (_twin(each) for each, own in list(_open_models.items()) if own == state)
    model = next(filter(None, twins), None) or Model(source, **options, progress=False)
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        _kept_by_worker[:] = filter(None, [_twin(model)])
    return model


def _twin(model: Model) -> Model | None:
    """Returns another Model with the same weights, which closes by itself; None if it is closed."""
    if (handle := handle_of(model).twin()) is None:
        return None
    twin = Model.__new__(Model)
    vars(twin).update(vars(model), _handle=handle)
    _open_models[twin] = _open_models[model]
    return twin


def _reopen(source: str, options: dict[str, Any], fingerprint: str) -> Model:
    """Opens a pickled model again. Pickles call it by name, so it must not be renamed or moved."""
    model = open_shared(source, **options)
    if model.fingerprint != fingerprint:
        model.close()
        raise ModelFileError(f"{source} has changed since the model was pickled")
    return model
