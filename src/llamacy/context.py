"""A context: the cache, adapters and threads with which a model decodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

from numpy.typing import ArrayLike

from llamacy._support import arguments
from llamacy._support.arguments import IdsLike, PathLike
from llamacy._support.cpu import thread_count
from llamacy._support.files import replacing
from llamacy._support.resource import Resource, check_open, handle_of, open_handle
from llamacy.errors import UnsupportedError
from llamacy.model import Model
from llamacy.runtime import saved_state
from llamacy.runtime.activations import Patch, captured_names, checked_patch
from llamacy.runtime.batch import Batch, Output, arrays_of
from llamacy.runtime.executor import Executor, Step
from llamacy.runtime.lora import LoRA
from llamacy.runtime.memory import Memory, checked_seq_id
from llamacy.runtime.params import ContextParams
from llamacy.runtime.threads import ThreadPool
from llamacy.runtime.timing import OpTimes, Perf, Profile
from llamacy.tensor import Graph, Scheduler
from llamacy.tensor.backend import is_device

_Value = TypeVar("_Value")


class _Option(Generic[_Value]):
    """A field of `params`, as a property of the context."""

    def __init__(self, *, settable: bool = False) -> None:
        self._settable = settable

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, context: "Context | None", owner: type) -> _Value:
        return self if context is None else getattr(context.params, self._name)  # type: ignore[return-value]

    def __set__(self, context: "Context", value: _Value) -> None:
        if not self._settable:
            raise AttributeError(f"{self._name} is fixed when the context is made")
        executor = handle_of(context)
        executor.check_idle()
        changes: dict[str, Any] = {self._name: value}
        executor.params = replace(executor.params, **changes)


class Context(Resource[Executor]):
    """A cache of sequences, and the threads with which a model decodes them.

    It serves one call at a time, and each call is all or nothing. Closing it from another thread
    aborts a running call. Each option reads back as a property.

    Args:
        model: The model to run.
        n_ctx: The quota of cached tokens over all sequences; by default the model's trained
            length. Memory is taken only for the tokens in use.
        n_batch: The most tokens in one call, or None for no limit.
        n_ubatch: A call runs in micro-batches of so many tokens.
        n_seq_max: Sequence ids must be below this, unless it is None.
        n_threads: The threads for calls of one token; by default `cpu_info().n_threads`.
        n_threads_batch: The threads for the other calls; by default `n_threads`.
        kv_type: The type of the KV cache: "f32", "f16" or "q8_0".
        output_embeddings: Whether `decode` also returns hidden states.
        pooling: How those are pooled for each sequence: "none", "mean", "cls", "last" or "rank".
            By default, as the model's file says.
        causal_attn: Whether a token sees only earlier ones. By default, as the model's file says.
        swa_full: With False, sliding-window layers free the pages that have left their window.
            The bits are the same.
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
    swa_full = _Option[bool]()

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
        swa_full: bool = True,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"a context needs a Model, not {type(model).__name__}")
        loaded = open_handle(model)
        n_threads = thread_count("n_threads", n_threads)
        definition = loaded.definition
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
            swa_full=swa_full,
        )
        self._model = model
        self._handle = Executor(loaded, params)
        self._memory = Memory(self._handle)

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
        """Appends tokens to their sequences, and computes the outputs that the batch asks for.

        Args:
            batch: A Batch; or bare token ids, which continue sequence 0 and get the last logits.
            capture: The names of activations to return, or globs over them.
            patch: By an activation's name, `{batch index: vector}` to overwrite those rows, or a
                function that is given the batch's whole array and returns its replacement.
        """
        executor = self._handle
        if not executor.definition.decodes:
            return self.encode(batch, capture=capture, patch=patch)
        return self._run(batch if isinstance(batch, Batch) else Batch(batch), False, capture, patch)

    def encode(
        self,
        batch: Batch | IdsLike,
        *,
        capture: str | Iterable[str] = (),
        patch: Patch | None = None,
    ) -> Output:
        """Runs the encoder over whole sequences, for their embeddings.

        With an encoder-decoder model, each sequence is emptied and keeps this output for `decode`.

        Args:
            batch: A Batch; or bare token ids, which are sequence 0 and get an embedding each.
            capture: The names of activations to return, or globs over them.
            patch: By an activation's name, `{batch index: vector}` to overwrite those rows, or a
                function that is given the batch's whole array and returns its replacement.
        """
        executor = open_handle(self)
        if not executor.definition.encodes:
            raise UnsupportedError(f"a {self._model.architecture} model has no encoder; use decode")
        batch = batch if isinstance(batch, Batch) else Batch(batch, output="all")
        return self._run(batch, True, capture, patch)

    def _run(
        self, batch: Batch, encoding: bool, capture: str | Iterable[str], patch: Patch | None
    ) -> Output:
        executor = open_handle(self)
        shapes, pooling = (
            executor.definition.activations(encoding),
            executor.effective_pooling(encoding),
        )
        changes = checked_patch(patch, shapes, lambda index: arguments.index(index, len(batch)))
        step = Step(arrays_of(batch), encoding, pooling, captured_names(capture, shapes), changes)
        executor.drop_set_aside()
        return executor.run(step)

    def warmup(self) -> None:
        """Pays the costs of a first call now. The cache and `perf` stay as they are."""
        self._handle.warm_up()

    # ---- Threads and stopping ----

    def attach_threadpool(self, pool: ThreadPool, batch_pool: ThreadPool | None = None) -> None:
        """Runs calls on all the threads of `pool`; those of several tokens on any `batch_pool`."""
        self._handle.check_idle()
        pools = (pool, pool if batch_pool is None else batch_pool)
        for each in pools:
            if not isinstance(each, ThreadPool):
                raise TypeError(f"expected a ThreadPool, not {type(each).__name__}")
            check_open(each)
        self._handle.pools = pools

    def detach_threadpool(self) -> None:
        """Goes back to the context's own threads."""
        self._handle.check_idle()
        self._handle.pools = None

    def abort(self) -> None:
        """Makes the running call or task, if any, raise AbortedError. Any thread may call it."""
        self._handle.abort()

    def set_abort_callback(self, callback: Callable[[], object] | None) -> None:
        """Has `callback()` asked as each call starts and about every 50 ms; None removes it.

        A true result stops the call, which raises AbortedError.
        """
        self._handle.check_idle()
        if callback is not None and not callable(callback):
            raise TypeError("the abort callback must be a function or None")
        self._handle.abort_callback = callback

    def synchronize(self) -> None:
        """Waits until no other thread is inside a call."""
        self._handle.native.wait()

    # ---- Adapters ----

    def set_lora(self, lora: LoRA, scale: float = 1.0) -> None:
        """Applies `lora`, times `scale`, from now on. Tokens that are cached stay as they are.

        Several adapters add up. Setting one again changes its scale, and takes its present weights.
        """
        self._handle.set_adapters(self._handle.adapters.with_lora(self._model, lora, scale))

    def remove_lora(self, lora: LoRA) -> None:
        """Stops applying `lora`, which must have been set."""
        open_handle(self).set_adapters(self._handle.adapters.without_lora(lora))

    def clear_loras(self) -> None:
        """Stops applying every adapter."""
        self._handle.set_adapters(replace(self._handle.adapters, loras={}))

    def set_control_vector(
        self,
        vector: ArrayLike | PathLike | None,
        *,
        strength: float = 1.0,
        layers: Iterable[int] | None = None,
    ) -> None:
        """Adds a fixed vector to the output of each layer, from now on.

        Args:
            vector: `[n_layer, n_embd]`, or the path of llama.cpp's file; None removes it.
            strength: A factor on the vector.
            layers: The indices of the layers that get their row; by default all.
        """
        adapters = self._handle.adapters.with_control(self._model, vector, strength, layers)
        self._handle.set_adapters(adapters)

    # ---- Saved state ----

    def _chosen(self, seq_id: int | None) -> int:
        """Starts a call on saved state, and returns the engine's id for one sequence or all."""
        self._handle.drop_set_aside()
        return -1 if seq_id is None else checked_seq_id(self._handle, seq_id)

    def state_size(self, seq_id: int | None = None) -> int:
        """Returns the size in bytes of what `get_state` gives for `seq_id`, without making it."""
        return saved_state.size(self._handle, self._chosen(seq_id))

    def get_state(self, seq_id: int | None = None) -> bytes:
        """Returns sequence `seq_id` as bytes; or, with None, all the sequences."""
        return bytes(saved_state.save(self._handle, self._chosen(seq_id)))

    def set_state(self, data: bytes | bytearray | memoryview, seq_id: int | None = None) -> None:
        """Loads the `data` of `get_state`.

        Its only sequence replaces sequence `seq_id`; or, with None, its sequences replace them all.
        """
        self._handle.check_idle()
        saved_state.load(self._handle, self._chosen(seq_id), data)

    def save_state(self, path: PathLike, seq_id: int | None = None) -> None:
        """Writes what `get_state` gives for `seq_id` to the file at `path`, whole or not at all."""
        data = saved_state.save(self._handle, self._chosen(seq_id))
        with replacing(arguments.path(path)) as partial:
            partial.write_bytes(data)

    def load_state(self, path: PathLike, seq_id: int | None = None) -> None:
        """Reads the file at `path`, and loads it as `set_state` does with `seq_id`."""
        with arguments.path(path).open("rb") as file:
            # A model given by mistake is refused before all of it is read.
            saved_state.check_magic(file.peek(64))
            self.set_state(file.read(), seq_id)

    # ---- Looking inside ----

    @property
    def model(self) -> Model:
        """The model that the context runs."""
        return self._model

    @property
    def memory(self) -> Memory:
        """The cached sequences, to look at, copy, cut and move."""
        return self._memory

    @property
    def params(self) -> ContextParams:
        """All the options, as they are now."""
        return self._handle.params

    @property
    def n_ctx_per_seq(self) -> int:
        """The most tokens of one sequence, which may use the whole quota."""
        return self.n_ctx

    @property
    def scheduler(self) -> Scheduler:
        """The tensor layer's scheduler that runs the context's graphs."""
        return self._handle.scheduler

    @property
    def graph(self) -> Graph:
        """A copy of the graph that `decode` runs now. Printing it lists the ops."""
        executor = open_handle(self)
        encoding = not executor.definition.decodes
        variant = executor.variant(
            executor.adapters, encoding, executor.effective_pooling(encoding)
        )
        graph = executor.definition.trace(variant)
        executor.model.register(handle_of(graph))
        return graph

    @property
    def perf(self) -> Perf:
        """The time and the tokens of the calls since `reset_perf`."""
        return Perf(self._handle.model.load_ms, **self._handle.perf)

    def reset_perf(self) -> None:
        """Starts the counts of `perf` again."""
        self._handle.perf.clear()

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Times each op in the calls within a `with` block."""
        executor, times = open_handle(self), OpTimes()
        executor.profiles += (times,)
        try:
            yield Profile(times)
        finally:
            executor.profiles = tuple(each for each in executor.profiles if each is not times)

    def memory_usage(self) -> dict[str, dict[str, int]]:
        """Returns bytes by purpose, and then by backend. The model's contexts share its weights."""
        executor, backends = self._handle, self.scheduler.backends
        executor.native.commit()  # frees the pages that were kept only to undo the last call
        used, loras = executor.native.used(), [each for each, _ in executor.adapters.loras.values()]
        usage: dict[str, dict[str, int]] = defaultdict(dict)
        for backend in backends:
            name, on_device = backend.name, is_device(backend)
            spare = used["spare_bytes"] if backend is backends[0] else 0
            usage["weights"][name] = executor.model.weights.sizes[name]
            usage["adapters"][name] = sum(lora.sizes.get(name, 0) for lora in loras)
            usage["cache"][name] = used["device_bytes" if on_device else "host_bytes"]
            usage["compute"][name] = handle_of(self.scheduler).size(on_device) + spare
        return dict(usage)
