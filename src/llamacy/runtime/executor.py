"""The inside of a context: what it holds, and how a step becomes one native call."""

import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids
from llamacy._support.resource import Closeable, check_open, handle_of
from llamacy.errors import UnsupportedError
from llamacy.gguf import types
from llamacy.modeling.loaded import LoadedModel
from llamacy.modeling.tracer import Declarations
from llamacy.modeling.variant import GraphCache, Variant
from llamacy.runtime.activations import (
    NO_CHANGES,
    Changes,
    is_pattern,
    native_patch,
    pool,
    room_for_keys,
)
from llamacy.runtime.adapters import Adapters, RowAdapters
from llamacy.runtime.batch import BatchArrays, Output
from llamacy.runtime.params import ContextParams
from llamacy.runtime.threads import ThreadPool
from llamacy.runtime.timing import OpTimes
from llamacy.tensor import Graph, Scheduler
from llamacy.tensor.scheduler import pool_of

# This stands in for the adapter hash of tokens whose state cannot be recomputed from their ids.
NOT_REPRODUCIBLE = 0


def never() -> bool:
    return False


class Step(NamedTuple):
    """A request to run a batch.

    With `encoding` the batch goes through the encoder. A decoder can be run that way too, and then
    caches nothing. The step stops early once `cancelled()` is true. `adapters` take the place of
    the context's own. Unless it is None, `hidden` says whether the output has embeddings.
    `capture` and `patch` have been checked.
    """

    batch: BatchArrays
    encoding: bool = False
    pooling: str = "none"
    capture: tuple[str, ...] = ()
    patch: Changes = NO_CHANGES
    cancelled: Callable[[], bool] = never
    adapters: Adapters | RowAdapters | None = None
    hidden: bool | None = None


class Executor:
    """Owns a native context. It is the only place where a native step is assembled."""

    def __init__(self, model: LoadedModel, params: ContextParams) -> None:
        self.model, self.definition, self.params = model, model.definition, params
        if params.pooling == "rank" and not self.definition.ranks:
            raise UnsupportedError("rank pooling needs a classifier head, which this model lacks")
        self.adapters = Adapters()
        self.pools: tuple[ThreadPool, ThreadPool] | None = None  # for one token, and for several
        self.abort_callback: Callable[[], object] | None = None
        self.n_aborts = 0
        self.set_aside: set[int] = set()  # the sequences that only the prefix cache knows of
        self.longest_for_tasks = params.n_ctx  # the most tokens that a task puts in one sequence
        self.perf: defaultdict[str, Any] = defaultdict(int)
        self._latest_kind = "eval"  # under which the latest step's tokens were counted
        self.companions: weakref.WeakSet[Closeable] = weakref.WeakSet()  # closed with it
        self.profiles: tuple[OpTimes, ...] = ()
        state = self.definition.declared.state
        self.recurrent_bytes = state.recurrent_bytes()  # of one sequence
        # Whether a sequence cannot be cut at just any length.
        self.needs_checkpoints = bool(
            self.recurrent_bytes or (state.has("windowed") and not params.swa_full)
        )
        self._adapted_graphs = GraphCache()
        self.scheduler = Scheduler(model.weights.offload.backends, n_threads=params.n_threads)
        self._pool = pool_of(self.scheduler)
        self.native = self.new_native(self.definition.declared, params)
        self.sampler = _native.Sampler(self.definition.declared.n_vocab)
        model.register(self)

    def new_native(self, declared: Declarations, params: ContextParams) -> _native.Context:
        """Makes a native context, on this one's scheduler, for the state that is `declared`."""
        kv_type = types.supported(params.kv_type).id
        return _native.Context(
            handle_of(self.scheduler),
            [group.params(kv_type, declared.weights) for group in declared.state.groups],
            n_vocab=declared.n_vocab,
            n_ctx=params.n_ctx,
            n_ubatch=params.n_ubatch,
            n_batch=params.n_batch or 0,
            n_seq_max=params.n_seq_max or 0,
            n_positions=declared.n_positions or 0,
            swa_full=params.swa_full,
        )

    # ---- Lifetime ----

    @property
    def closed(self) -> bool:
        return self.native.closed

    def close(self) -> None:
        self.abort()
        self.native.close()
        for companion in list(self.companions):
            companion.close()
        self.sampler.close()
        self.scheduler.close()
        self._adapted_graphs.clear()
        self.adapters, self.pools, self.abort_callback = Adapters(), None, None

    def abort(self) -> None:
        self.n_aborts += 1
        self.native.abort()

    def check_idle(self) -> None:
        """Raises ClosedError or BusyError unless a call could start now."""
        self.native.used()

    def drop_set_aside(self) -> None:
        """Frees the sequences that tasks have set aside. A user's own call starts with this."""
        for seq_id in tuple(self.set_aside):
            self.native.drop(seq_id)
            self.set_aside.discard(seq_id)

    def set_adapters(self, adapters: Adapters) -> None:
        self.check_idle()
        kept = {weights for weights, _ in adapters.loras.values()}
        if any(weights not in kept for weights, _ in self.adapters.loras.values()):
            # The scheduler's latest graph may keep the removed adapters' memory alive.
            handle_of(self.scheduler).trim()
        self._adapted_graphs.keep_only(kept)
        self.adapters = adapters

    # ---- The parts of a native call ----

    def effective_pooling(self, encoding: bool) -> str:
        """Returns the context's pooling, or "none" for a call that gives no embeddings."""
        return self.params.pooling if encoding or self.params.output_embeddings else "none"

    def variant(
        self, adapters: Adapters | RowAdapters, encoding: bool, pooling: str, **options: Any
    ) -> Variant:
        """Returns the variant of the graph for a call. `options` are its other fields."""
        steered = not (encoding and self.definition.is_encoder_decoder)
        return Variant(
            encoding=encoding,
            embeddings=encoding or self.params.output_embeddings,
            pooled=pooling != "none",
            steered_layers=tuple(adapters.control) if steered else (),
            loras=adapters.active_loras,
            loras_by_row=isinstance(adapters, RowAdapters),
            **options,
        )

    def _graph(self, variant: Variant) -> Graph:
        graphs = self._adapted_graphs if variant.loras else self.definition.graphs
        return graphs.get(variant, self.definition.trace)

    def new_call(
        self,
        n_tokens: int,
        n_aborts: int | None = None,
        cancelled: Callable[[], bool] = never,
        patch: Callable[[int, bytearray], bytearray] | None = None,
    ) -> _native.Call:
        """Returns a native call, with the threads for `n_tokens` tokens and a check for stopping.

        `n_aborts` is the count from when the work began, so that no abort since then is missed.
        """
        callback, several = self.abort_callback, n_tokens > 1
        n_aborts = self.n_aborts if n_aborts is None else n_aborts

        def should_stop() -> object:
            stopped = self.n_aborts != n_aborts or cancelled()
            return stopped or (callback is not None and callback())

        if pools := self.pools:
            shared = pools[1] if several else pools[0]
            threads = handle_of(shared), shared.n_threads
        else:
            threads = self._pool, self.params.n_threads_batch if several else self.params.n_threads
        return _native.Call(*threads, should_stop, callback is not None, bool(self.profiles), patch)

    def _forward(
        self,
        graph: Graph,
        inputs: Mapping[str, Any],
        encoding: bool,
        adapter_hash: int,
        call: _native.Call,
        whole: bool = False,
    ) -> _native.Forward:
        if self.recurrent_bytes and not self.params.causal_attn:
            raise UnsupportedError("recurrent layers see only earlier tokens, so need causal_attn")
        builder = handle_of(graph)
        return _native.Forward(
            builder.lowered(self.model.weights.offload.device),
            [inputs[name] for name in builder.program.inputs if name not in _native.MODEL_INPUTS],
            encoding,
            self.params.causal_attn and not (encoding and self.definition.is_encoder_decoder),
            adapter_hash,
            call,
            whole,
        )

    def plain_forward(self, n_tokens: int) -> _native.Forward:
        """Returns what native code needs to decode by itself, for logits and nothing more."""
        adapters = self.adapters
        graph = self._graph(self.variant(adapters, False, "none")._replace(embeddings=False))
        return self._forward(graph, adapters.inputs, False, adapters.hash, self.new_call(n_tokens))

    def run_graph(
        self,
        graph: Graph,
        batch: BatchArrays,
        inputs: Mapping[str, Any],
        outputs: Iterable[Floats],
        call: _native.Call,
        *,
        encoding: bool,
        adapter_hash: int = NOT_REPRODUCIBLE,
        native: _native.Context | None = None,
        whole: bool = False,
    ) -> None:
        """Runs a traced graph over a batch, given its other inputs by name, into `outputs`."""
        (native or self.native).step(
            self._forward(graph, inputs, encoding, adapter_hash, call, whole),
            batch.tokens,
            batch.seq_ids,
            batch.positions,
            batch.wanted,
            batch.checkpoints,
            batch.adapter_hashes,
            batch.drafts,
            outputs,
        )

    # ---- Steps ----

    def run(self, step: Step) -> Output:
        """Runs a step, all or nothing."""
        n_aborts, started, batch = self.n_aborts, time.perf_counter(), step.batch
        check_open(self, "Context")
        self._check_batch(batch)
        adapters, n_tokens = step.adapters or self.adapters, len(batch.seq_ids)
        n_keys = self._n_keys(step) if any(map(is_pattern, step.capture)) else 0
        variant = self.variant(
            adapters,
            step.encoding,
            step.pooling,
            from_embeddings=batch.embeddings is not None,
            capture=step.capture,
            n_keys=n_keys and room_for_keys(n_keys),
            patch=tuple(step.patch.by_name),
        )
        if step.hidden is not None:
            variant = variant._replace(embeddings=step.hidden)
        shapes = self.definition.activations(step.encoding)
        patch = native_patch(step.patch, shapes) if variant.patch else None
        call = self.new_call(n_tokens, n_aborts, step.cancelled, patch)
        # Rows whose adapters differ have their hashes in the batch.
        adapter_hash = NOT_REPRODUCIBLE
        if variant.patch:
            batch = batch._replace(adapter_hashes=None)
        elif isinstance(adapters, Adapters):
            adapter_hash = adapters.hash
        try:
            results = self._run_variant(
                variant, batch, adapters.inputs, adapter_hash, call, whole=step.patch.whole
            )
            output = self._output(step, results, n_keys)
            n_drafts = 0 if batch.drafts is None else int(np.count_nonzero(batch.drafts))
            self._record_timing(n_tokens - n_drafts, call, started)
            return output
        except BaseException:
            # Ctrl-C late in a call is raised only here, after the engine has finished.
            if call.succeeded:
                self.native.retract()
            raise

    def _n_keys(self, step: Step) -> int:
        """Returns the length that the longest of a step's sequences will have."""
        seq_ids, counts = np.unique(step.batch.seq_ids, return_counts=True)
        if not step.encoding:
            # A sequence has 8 bytes a token.
            counts += [len(self.native.sequence(seq_id)[0]) // 8 for seq_id in seq_ids.tolist()]
        return int(counts.max())

    def _output(self, step: Step, results: dict[str, Floats], n_keys: int) -> Output:
        shapes, n_tokens = self.definition.activations(step.encoding), len(step.batch.seq_ids)
        activations = {
            name: results[name].reshape(n_tokens, *shapes[name]) for name in step.capture
        }
        for name in filter(is_pattern, step.capture):
            activations[name] = np.ascontiguousarray(activations[name][:, :, :n_keys])
        pooled = {}
        if step.pooling == "rank":
            pooling = self.definition.architecture.classifier_pooling
            rows = pool(results["hidden"], step.batch.seq_ids, pooling)
            pooled = dict(
                zip(rows, self.run_head("labels", np.stack(list(rows.values()))), strict=True)
            )
        elif step.pooling != "none":
            pooled = pool(results["hidden"], step.batch.seq_ids, step.pooling)
        wanted = step.batch.wanted
        logits = np.empty((wanted.sum(), 0), np.float32) if step.encoding else results["logits"]
        return Output(wanted, logits, results.get("output_embeddings"), pooled, activations)

    def run_head(
        self,
        head: str,
        hidden: Floats,
        targets: Ids | None = None,
        cancelled: Callable[[], bool] = never,
    ) -> Floats:
        """Takes hidden states, `[n, n_embd]`, through a head of `Definition.trace_head`."""
        adapters = self.adapters
        builder = handle_of(self._graph(Variant(head=head, loras=adapters.active_loras)))
        inputs: dict[str, Any] = adapters.inputs | {"hidden": hidden, "targets": targets}
        outputs = builder.empty_outputs([len(hidden)])
        call = self.new_call(len(hidden), cancelled=cancelled)
        handle_of(self.scheduler).run(
            builder.lowered(self.model.weights.offload.device),
            [len(hidden)],
            [inputs[name] for name in builder.program.inputs],
            outputs.values(),
            call,
        )
        for profile in self.profiles:
            profile.add(call)
        return outputs[head]

    def warm_up(self) -> None:
        """Runs one token through each stage of the model, in a temporary native context."""
        self.check_idle()
        adapters, definition = self.adapters, self.definition
        native = self.new_native(definition.declared, replace(self.params, n_ctx=2))
        batch = BatchArrays.joining([(0, np.zeros(1, np.int32), 1)])
        for encoding in [True] * definition.encodes + [False] * definition.decodes:
            variant = self.variant(adapters, encoding, self.effective_pooling(encoding))
            call = self.new_call(n_tokens=2)
            self._run_variant(variant, batch, adapters.inputs, NOT_REPRODUCIBLE, call, native)

    def _check_batch(self, batch: BatchArrays) -> None:
        architecture, n_types = self.definition.architecture, self.definition.declared.n_token_types
        if batch.embeddings is not None and batch.embeddings.shape[1] != architecture.n_embd:
            raise ValueError(
                f"embeddings must be {architecture.n_embd} wide, not {batch.embeddings.shape[1]}"
            )
        if batch.token_types is not None and batch.token_types.any():
            if not n_types:
                raise UnsupportedError(f"a {architecture.name} model has no token types")
            arguments.ids("token_types", batch.token_types, n_types - 1)

    def _run_variant(
        self,
        variant: Variant,
        batch: BatchArrays,
        inputs: dict[str, Any],
        adapter_hash: int,
        call: _native.Call,
        native: _native.Context | None = None,
        *,
        whole: bool = False,
    ) -> dict[str, Floats]:
        graph, n_tokens = self._graph(variant), len(batch.seq_ids)
        if variant.from_embeddings:
            inputs = inputs | {"embeddings": batch.embeddings}
        if self.definition.declared.n_token_types:
            given = batch.token_types
            inputs = inputs | {
                "token_types": np.zeros(n_tokens, np.int32) if given is None else given
            }
        results = handle_of(graph).empty_outputs(
            row_counts(n_tokens, int(np.count_nonzero(batch.wanted)))
        )
        self.run_graph(
            graph,
            batch,
            inputs,
            results.values(),
            call,
            encoding=variant.encoding,
            adapter_hash=adapter_hash,
            native=native,
            whole=whole,
        )
        return results

    def _record_timing(self, n_tokens: int, call: _native.Call, started: float) -> None:
        for profile in self.profiles:
            profile.add(call)
        kind = self._latest_kind = "eval" if n_tokens == 1 else "p_eval"
        self.perf[f"t_{kind}_ms"] += 1000 * (time.perf_counter() - started)
        self.perf[f"n_{kind}"] += n_tokens

    def count_accepted(self, n_drafts: int) -> None:
        """Adds the latest step's right drafts to `perf`, which so counts what it would without."""
        self.perf[f"n_{self._latest_kind}"] += n_drafts


def row_counts(n_tokens: int, n_wanted: int) -> list[int]:
    """Returns the values of a model graph's symbolic row counts, in the engine's order."""
    counts = {"tokens": n_tokens, "wanted": n_wanted}
    return [counts[symbol] for symbol in _native.MODEL_SYMBOLS]
