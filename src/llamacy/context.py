"""A context: the cache, adapters and threads with which a model decodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

from numpy.typing import ArrayLike

from llamacy import _arguments, state
from llamacy._arguments import IdsLike, PathLike
from llamacy.activations import Patch
from llamacy.adapters import Adapters
from llamacy.batch import Batch, Output
from llamacy.errors import UnsupportedError
from llamacy.formats.files import replacing
from llamacy.lora import LoRA
from llamacy.memory import Memory
from llamacy.model import Model
from llamacy.params import ContextParams
from llamacy.runner import Runner
from llamacy.tensor import Graph, Scheduler
from llamacy.tensor.scheduler import thread_count
from llamacy.threads import ThreadPool
from llamacy.timing import Perf, Profile

_Value = TypeVar("_Value")


class _Option(Generic[_Value]):
    """A field of `params`, as a property of the context."""

    def __init__(self, *, settable: bool = False) -> None:
        self._settable = settable

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, context: "Context | None", owner: type) -> _Value:
        return self if context is None else getattr(context._params, self._name)  # type: ignore[return-value]

    def __set__(self, context: "Context", value: _Value) -> None:
        if not self._settable:
            raise AttributeError(f"{self._name} is fixed when the context is made")
        context._check_idle()
        changes: dict[str, Any] = {self._name: value}
        context._params = replace(context._params, **changes)


class Context(Runner):
    """Holds any number of sequences, and serves one call at a time. Each call is all or nothing.

    `n_ctx` is a quota of cached tokens over all sequences, by default the model's trained length.
    Memory is taken only for the tokens in use. `n_batch` limits the tokens of a call, and sequence
    ids must be below `n_seq_max`; neither has a limit by default. A call runs in micro-batches of
    `n_ubatch` tokens. `n_threads` serves calls of one token, and `n_threads_batch` the others.
    """

    n_ctx = _Option[int]()
    n_batch = _Option[int | None]()
    n_ubatch = _Option[int]()
    n_seq_max = _Option[int | None]()
    n_threads = _Option[int](settable=True)
    n_threads_batch = _Option[int](settable=True)
    kv_type = _Option[str]()
    output_embeddings = _Option[bool](settable=True)
    pooling = _Option[str]()
    causal_attn = _Option[bool](settable=True)

    def __init__(
        self,
        model: Model,
        *,
        n_ctx: int | None = None,
        n_batch: int | None = None,
        n_ubatch: int = 512,
        n_seq_max: int | None = None,
        n_threads: int | None = None,
        n_threads_batch: int | None = None,
        kv_type: str = "f16",
        output_embeddings: bool = False,
        pooling: str | None = None,
        causal_attn: bool | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"a context needs a Model, not {type(model).__name__}")
        model._check_open()
        n_threads = thread_count("n_threads", n_threads)
        definition = model._definition
        params = ContextParams(
            n_ctx=model.n_ctx_train if n_ctx is None else n_ctx,
            n_batch=n_batch,
            n_ubatch=n_ubatch,
            n_seq_max=n_seq_max,
            n_threads=n_threads,
            n_threads_batch=n_threads if n_threads_batch is None else n_threads_batch,
            kv_type=kv_type,
            output_embeddings=output_embeddings,
            pooling=definition.pooling if pooling is None else pooling,
            causal_attn=definition.causal if causal_attn is None else causal_attn,
        )
        super().__init__(model, params)

    def _describe(self) -> str:
        return f"n_ctx={self.n_ctx}, kv_type={self.kv_type}, n_threads={self.n_threads}"

    # ---- Decoding ----

    def decode(
        self,
        batch: Batch | IdsLike,
        *,
        capture: str | Iterable[str] = (),
        patch: Patch | None = None,
    ) -> Output:
        """Append the batch's tokens to their sequences, and compute the outputs that it asks for.

        Bare ids continue sequence 0, with logits for the last one. `capture` names activations to
        return, with globs; `patch` is {name: {batch index: vector}}, and overwrites those rows.
        """
        if not self._definition.decodes:
            return self.encode(batch, capture=capture, patch=patch)
        batch = batch if isinstance(batch, Batch) else Batch(batch)
        return self._compute(batch, False, self._pooling_in_force(False), capture, patch)

    def encode(
        self,
        batch: Batch | IdsLike,
        *,
        capture: str | Iterable[str] = (),
        patch: Patch | None = None,
    ) -> Output:
        """Run the encoder over whole sequences, for their embeddings. Bare ids get a row each.

        With an encoder-decoder model, each sequence is emptied and keeps this output for `decode`.
        """
        self._check_open()
        if not self._definition.encodes:
            raise UnsupportedError(f"a {self._model.architecture} model has no encoder; use decode")
        batch = batch if isinstance(batch, Batch) else Batch(batch, output="all")
        return self._compute(batch, True, self._pooling_in_force(True), capture, patch)

    def warmup(self) -> None:
        """Pay the costs of a first call now. The cache and `perf` stay as they are."""
        self._check_idle()
        adapters, handle, batch = self._adapters, self._new_handle(2), Batch([0])
        for encoding in sorted(self._definition.activation_names, reverse=True):
            variant = self._variant(adapters, encoding, self._pooling_in_force(encoding))
            self._run(handle, variant, batch, adapters.inputs, 0, self._call(2, self._n_aborts))

    # ---- Threads and stopping ----

    def attach_threadpool(self, pool: ThreadPool, batch_pool: ThreadPool | None = None) -> None:
        """Run on all the threads of `pool`; calls of several tokens on `batch_pool`, if given."""
        self._check_idle()
        pools = (pool, pool if batch_pool is None else batch_pool)
        for each in pools:
            if not isinstance(each, ThreadPool):
                raise TypeError(f"expected a ThreadPool, not {type(each).__name__}")
            each._check_open()
        self._pools = pools

    def detach_threadpool(self) -> None:
        self._check_idle()
        self._pools = None

    def set_abort_callback(self, callback: Callable[[], object] | None) -> None:
        """It is asked as each call starts and about every 50 ms. A true result stops the call."""
        self._check_idle()
        if callback is not None and not callable(callback):
            raise TypeError("the abort callback must be a function or None")
        self._abort_callback = callback

    def synchronize(self) -> None:
        """Wait until no other thread is inside a call."""
        self._handle.wait()

    # ---- Adapters ----

    def _adapt(self, adapters: Adapters) -> None:
        self._check_idle()
        kept = {each for each, _ in adapters.loras.values()}
        if any(each not in kept for each, _ in self._adapters.loras.values()):
            # Its latest graph may hold their memory.
            self._scheduler._handle.trim()
        self._adapted_graphs.keep_only(kept)
        self._adapters = adapters

    def set_lora(self, lora: LoRA, scale: float = 1.0) -> None:
        """Add an adapter, or change its scale. Tokens that are cached stay as they are."""
        self._adapt(self._adapters.with_lora(self._model, lora, scale))

    def remove_lora(self, lora: LoRA) -> None:
        self._check_open()
        self._adapt(self._adapters.without_lora(lora))

    def clear_loras(self) -> None:
        self._adapt(replace(self._adapters, loras={}))

    def set_control_vector(
        self,
        vector: ArrayLike | PathLike | None,
        *,
        strength: float = 1.0,
        layers: Iterable[int] | None = None,
    ) -> None:
        """Add row l of `[n_layer, n_embd]`, or of llama.cpp's file, to the output of layer l."""
        self._adapt(self._adapters.with_control(self._model, vector, strength, layers))

    # ---- State ----

    def _chosen(self, seq_id: int | None) -> int:
        return -1 if seq_id is None else self._memory._id(seq_id)

    def _take_state(self, seq_id: int | None) -> memoryview:
        return state.take(
            self._handle, self._chosen(seq_id), self._model.fingerprint, self._adapters.origin
        )

    def state_size(self, seq_id: int | None = None) -> int:
        """The length of `get_state(seq_id)`."""
        return state.size(self._handle, self._chosen(seq_id))

    def get_state(self, seq_id: int | None = None) -> bytes:
        """One sequence, or all of them."""
        return bytes(self._take_state(seq_id))

    def set_state(self, data: bytes | bytearray | memoryview, seq_id: int | None = None) -> None:
        """Replace all sequences with the state's, or sequence `seq_id` with its only one."""
        self._check_idle()
        sequences = state.sequences_of(data, self._model.fingerprint, self._adapters.origin)
        self._handle.read_state(self._chosen(seq_id), sequences)

    def save_state(self, path: PathLike, seq_id: int | None = None) -> None:
        """The file is written whole or not at all."""
        data = self._take_state(seq_id)
        with replacing(_arguments.path(path)) as partial:
            partial.write_bytes(data)

    def load_state(self, path: PathLike, seq_id: int | None = None) -> None:
        with _arguments.path(path).open("rb") as file:
            # A model given by mistake is refused before all of it is read.
            state.check_magic(file.peek(64))
            self.set_state(file.read(), seq_id)

    # ---- Looking inside ----

    @property
    def model(self) -> Model:
        return self._model

    @property
    def memory(self) -> Memory:
        return self._memory

    @property
    def params(self) -> ContextParams:
        return self._params

    @property
    def n_ctx_per_seq(self) -> int:
        """One sequence may use the whole quota."""
        return self.n_ctx

    @property
    def scheduler(self) -> Scheduler:
        return self._scheduler

    @property
    def graph(self) -> Graph:
        """A copy of the graph that `decode` runs now. Printing it lists the ops."""
        self._check_open()
        encoding = not self._definition.decodes
        variant = self._variant(self._adapters, encoding, self._pooling_in_force(encoding))
        graph = self._definition.trace(variant)
        self._model._register(graph)
        return graph

    @property
    def perf(self) -> Perf:
        return Perf(self._model._load_ms, **self._spent)

    def reset_perf(self) -> None:
        self._spent.clear()

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Time each op in the calls within the block."""
        self._check_open()
        profile = Profile()
        self._profiles += (profile,)
        try:
            yield profile
        finally:
            self._profiles = tuple(each for each in self._profiles if each is not profile)

    def memory_usage(self) -> dict[str, dict[str, int]]:
        """Bytes by purpose, then by backend. The model's contexts share its weights."""
        used, loras = self._handle.used(), [each for each, _ in self._adapters.loras.values()]
        usage: dict[str, dict[str, int]] = defaultdict(dict)
        for backend in self._scheduler.backends:
            name, on_device, cache = backend.name, backend._is_device, used["device_cache_size"]
            working = used["working_size"] if backend is self._scheduler.backends[0] else 0
            usage["weights"][name] = self._model._weights.sizes[name]
            usage["adapters"][name] = sum(lora.sizes.get(name, 0) for lora in loras)
            usage["cache"][name] = cache if on_device else used["cache_size"] - cache
            usage["compute"][name] = self._scheduler._handle.size(on_device) + working
        return dict(usage)
