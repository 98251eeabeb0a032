"""The inside of a context: what it holds, and how a batch becomes one native call."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from llamacy import _arguments, _native
from llamacy._arguments import Floats
from llamacy._resource import Resource
from llamacy.activations import Patch, captured_names, patch_arrays, pool
from llamacy.adapters import Adapters
from llamacy.batch import Batch, Output
from llamacy.errors import UnsupportedError
from llamacy.memory import Memory
from llamacy.model import Model
from llamacy.models.variant import GraphCache, Variant
from llamacy.params import ContextParams
from llamacy.tensor import Graph, Scheduler, types
from llamacy.threads import ThreadPool
from llamacy.timing import Profile


class Runner(Resource):
    _handle: _native.Context

    def __init__(self, model: Model, params: ContextParams) -> None:
        self._params, definition = params, model._definition
        if self._params.pooling == "rank" and not definition.ranks:
            raise UnsupportedError("rank pooling needs a classifier head, which this model lacks")
        self._definition = definition
        self._model = model
        self._adapters = Adapters()
        self._adapted_graphs = GraphCache()
        self._pools: tuple[ThreadPool, ThreadPool] | None = None
        self._abort_callback: Callable[[], object] | None = None
        self._n_aborts = 0
        self._longest_for_tasks = self._params.n_ctx
        self._task_lock = threading.Lock()
        self._spent: defaultdict[str, Any] = defaultdict(int)
        self._profiles: tuple[Profile, ...] = ()
        self._scheduler = Scheduler(model._weights.offload.backends, n_threads=params.n_threads)
        self._handle = self._new_handle(self._params.n_ctx)
        self._memory = Memory(self._handle, self._params.n_seq_max, definition.rotation())
        model._register(self)

    def _new_handle(self, n_ctx: int) -> _native.Context:
        size = self._model._size
        return _native.Context(
            self._scheduler._handle,
            n_vocab=size.n_vocab,
            n_layers=size.n_layer,
            n_kv_heads=size.n_kv_head,
            head_size=size.head_size,
            kv_type=types.supported(self._params.kv_type).id,
            n_ctx=n_ctx,
            n_ubatch=self._params.n_ubatch,
            n_batch=self._params.n_batch or 0,
            n_seq_max=self._params.n_seq_max or 0,
            n_device_layers=self._model._weights.offload.n_device_layers,
            n_positions=self._definition.n_positions or 0,
            has_sources=self._definition.has_sources,
        )

    def _check_idle(self) -> None:
        self._handle.used()

    def close(self) -> None:
        """Free the cache and threads. A call that another thread is making is aborted first."""
        self.abort()
        super().close()
        self._scheduler.close()
        self._adapted_graphs.clear()
        self._adapters, self._pools, self._abort_callback = Adapters(), None, None

    def abort(self) -> None:
        """From any thread: make the running call or task raise AbortedError. Idle, do nothing."""
        self._n_aborts += 1
        self._handle.abort()

    def _pooling_in_force(self, encoding: bool) -> str:
        return self._params.pooling if encoding or self._params.output_embeddings else "none"

    def _compute(
        self,
        batch: Batch,
        encoding: bool,
        pooling: str,
        capture: str | Iterable[str] = (),
        patch: Patch | None = None,
        cancelled: Callable[[], bool] = bool,
    ) -> Output:
        """A decoder too can run as if `encoding`, with no cache."""
        n_aborts, started = self._n_aborts, time.perf_counter()
        self._check_open()
        self._check_batch(batch)
        adapters, all_names = self._adapters, self._definition.activation_names
        names, inputs = all_names.get(encoding) or all_names[False], adapters.inputs
        if patch is not None:
            inputs = inputs | patch_arrays(patch, names, len(batch), self._model.n_embd)
        variant = self._variant(
            adapters,
            encoding,
            pooling,
            from_embeddings=batch._embeddings is not None,
            capture=captured_names(capture, names),
            patch=tuple(sorted(patch or ())),
        )
        call = self._call(len(batch), n_aborts, cancelled)
        try:
            results = self._run(
                self._handle, variant, batch, inputs, 0 if patch else adapters.origin, call
            )
            embeddings = results.get("output_embeddings")
            output = Output(
                batch._wanted,
                results["output_embeddings"][:, :0].copy() if encoding else results["logits"],
                embeddings,
                pool(results["hidden"], batch._seq_ids, pooling) if variant.pooled else {},
                {name: results[name] for name in variant.capture},
            )
            for profile in self._profiles:
                profile._nanoseconds.update(call.nanoseconds_by_op())
            kind = "eval" if len(batch) == 1 else "p_eval"
            self._spent[f"t_{kind}_ms"] += 1000 * (time.perf_counter() - started)
            self._spent[f"n_{kind}"] += len(batch)
            return output
        except BaseException:
            # Ctrl-C late in a call is raised only here, after the engine has finished.
            if call.succeeded and not self.closed and not encoding:
                self._handle.retract(batch._seq_ids)
            raise

    def _check_batch(self, batch: Batch) -> None:
        width, n_types = self._model.n_embd, self._definition.n_token_types
        if batch._embeddings is not None and batch._embeddings.shape[1] != width:
            raise ValueError(f"embeddings must be {width} wide, not {batch._embeddings.shape[1]}")
        if batch._types is not None and batch._types.any():
            if not n_types:
                raise UnsupportedError(f"a {self._model.architecture} model has no token types")
            _arguments.ids("token_types", batch._types, n_types - 1)

    def _variant(self, adapters: Adapters, encoding: bool, pooling: str, **options: Any) -> Variant:
        steered = not (encoding and self._definition.has_sources)
        return Variant(
            encoding=encoding,
            embeddings=encoding or self._params.output_embeddings,
            pooled=pooling != "none",
            ranked=pooling == "rank",
            steered_layers=tuple(adapters.control) if steered else (),
            loras=adapters.active_loras,
            **options,
        )

    def _graph(self, variant: Variant) -> Graph:
        graphs = self._adapted_graphs if variant.loras else self._definition.graphs
        return graphs.get(variant, self._definition.trace)

    def _threads(self, n_tokens: int) -> tuple[_native.Pool, int]:
        if self._pools:
            return self._pools[n_tokens > 1]._handle, self._pools[n_tokens > 1].n_threads
        params = self._params
        return self._scheduler._pool, params.n_threads_batch if n_tokens > 1 else params.n_threads

    def _call(
        self, n_tokens: int, n_aborts: int, cancelled: Callable[[], bool] = bool
    ) -> _native.Call:
        callback = self._abort_callback

        # The count catches an abort that came before the engine was entered.
        def should_stop() -> object:
            stopped = self._n_aborts != n_aborts or cancelled()
            return stopped or (callback is not None and callback())

        return _native.Call(
            *self._threads(n_tokens), should_stop, callback is not None, bool(self._profiles)
        )

    def _run(
        self,
        handle: _native.Context,
        variant: Variant,
        batch: Batch,
        inputs: dict[str, Any],
        origin: int,
        call: _native.Call,
    ) -> dict[str, Floats]:
        graph = self._graph(variant)
        results = graph._empty_outputs((len(batch), int(np.count_nonzero(batch._wanted))))
        handle.run(
            variant.encoding,
            graph._lower(self._scheduler._device),
            batch._tokens,
            batch._seq_ids,
            batch._positions,
            batch._wanted,
            self._params.causal_attn and not (variant.encoding and self._definition.has_sources),
            origin,
            [inputs[name] if name in inputs else batch._input(name) for name in graph.inputs[3:]],
            results.values(),
            call,
        )
        return results
