"""A model: weights that never change, and the graphs traced over them."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from llamacy import _arguments
from llamacy._arguments import Floats, PathLike
from llamacy._progress import Progress, reporting
from llamacy._resource import Resource
from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats.sources import resolve
from llamacy.models import architecture_named
from llamacy.models.dimensions import Dimensions
from llamacy.models.layers import Network
from llamacy.models.weights import Weights
from llamacy.tensor import Backend, GGUFFile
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
        self._contexts: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._parts = ExitStack()
        self._backend = self._parts.enter_context(Backend(device))
        self._handle = self._backend._handle
        try:
            with GGUFFile(resolve(source, revision, quantize, progress)) as file:
                with naming(file.path):
                    self._prepare(file)
                with reporting(progress, "Loading", "B") as report:
                    self._weights.load(file, report)
        except BaseException:
            # The traceback, which a notebook keeps, would otherwise keep the weights too.
            self.close()
            raise

    def _prepare(self, file: GGUFFile) -> None:
        """Everything but reading the weights. Tracing is what checks their shapes."""
        self._path, self._metadata = file.path, file.metadata
        metadata = Settings(file.metadata)
        if metadata.integer("split.count", 0, least=0) > 1:
            raise UnsupportedError("this is one shard of a split file; merge the shards first")
        self._architecture = architecture_named(metadata.text("general.architecture"))
        if "token_embd.weight" not in file.tensors:
            raise ModelFileError("this is not a whole model: token_embd.weight is missing")
        settings = metadata.under(self._architecture.name)
        self._size = Dimensions.read(settings, file.tensors["token_embd.weight"].shape[0])
        self._weights = self._parts.enter_context(Weights(file, self._backend))

        net = Network(self._weights, settings, self._size)
        self._graph = self._parts.enter_context(net.graph)
        self._graph.output("logits", net.head(self._architecture.forward(net)))
        if net.unused:
            raise UnsupportedError(
                f"the tensor {min(net.unused)} has no place in a {self.architecture} model"
            )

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

    def close(self) -> None:
        """Free the weights, and close every context of the model."""
        for context in list(self._contexts):
            context.close()
        self._parts.close()

    def _describe(self) -> str:
        return f"{self.architecture}, {self.n_layer} layers of {self.n_embd}, {self._path.name}"
