"""A context: the cache and threads with which a model decodes."""

import threading

import numpy as np

from llamacy import _arguments, _native
from llamacy._arguments import IdsLike
from llamacy._cpu import new_pool
from llamacy._resource import Resource
from llamacy.batch import Batch, Output
from llamacy.errors import UnsupportedError
from llamacy.memory import Memory
from llamacy.model import Model
from llamacy.tensor import types
from llamacy.tensor.scheduler import thread_count

_KV_TYPES = ("f32", "f16")


def _limit(name: str, value: int | None) -> int | None:
    return None if value is None else _arguments.integer(name, value, 1)


class Context(Resource):
    """Holds any number of sequences, and serves one call at a time. Each call is all or nothing.

    `n_ctx` is a quota of cached tokens over all sequences, by default the model's trained length.
    Memory is taken only for the tokens in use. `n_batch` limits the tokens of a call, and sequence
    ids must be below `n_seq_max`; neither has a limit by default. A call runs in micro-batches of
    `n_ubatch` tokens. `n_threads` serves calls of one token, and `n_threads_batch` the others.
    """

    _handle: _native.Context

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
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"a context needs a Model, not {type(model).__name__}")
        model._check_open()
        if kv_type == "q8_0":
            raise UnsupportedError("a q8_0 cache is not supported; llamacy has f32 and f16")
        self._model = model
        self._n_ctx = _limit("n_ctx", n_ctx) or model.n_ctx_train
        self._n_batch = _limit("n_batch", n_batch)
        self._n_ubatch = _arguments.integer("n_ubatch", n_ubatch, 1)
        self._n_seq_max = _limit("n_seq_max", n_seq_max)
        self._kv_type = _arguments.one_of("kv_type", kv_type, _KV_TYPES)
        self._n_threads = thread_count("n_threads", n_threads)
        self.n_threads_batch = self._n_threads if n_threads_batch is None else n_threads_batch
        self._task_lock = threading.Lock()
        self._pool = new_pool()
        self._handle = _native.Context(
            _native.Scheduler(model._backend._handle),
            n_vocab=model.n_vocab,
            n_layers=model.n_layer,
            n_kv_heads=model._size.n_kv_head,
            head_size=model._size.head_size,
            kv_type=types.supported(kv_type).id,
            n_ctx=self._n_ctx,
            n_ubatch=self._n_ubatch,
        )
        self._memory = Memory(self._handle, self._n_seq_max)
        model._contexts.add(self)

    def decode(self, batch: Batch | IdsLike) -> Output:
        """Append the batch's tokens to their sequences, and compute the logits that it asks for.

        Bare ids continue sequence 0, with logits for the last one.
        """
        self._check_open()
        if not isinstance(batch, Batch):
            batch = Batch(batch)
        if self._n_batch is not None and len(batch) > self._n_batch:
            raise ValueError(f"the batch has {len(batch)} tokens, and n_batch is {self._n_batch}")
        if self._n_seq_max is not None and batch._seq_ids.max() >= self._n_seq_max:
            raise ValueError(
                f"sequence id {batch._seq_ids.max()} is not below n_seq_max, {self._n_seq_max}"
            )
        logits = np.empty((np.count_nonzero(batch._wanted), self._model.n_vocab), np.float32)
        self._handle.decode(
            self._model._graph._lower(),
            batch._tokens,
            batch._seq_ids,
            batch._positions,
            batch._wanted,
            [logits],
            self._pool,
            self._n_threads if len(batch) == 1 else self._n_threads_batch,
        )
        return Output(logits, batch._wanted)

    def close(self) -> None:
        """Free the cache and threads. A call that another thread is making is aborted first."""
        super().close()
        self._pool.close()

    @property
    def model(self) -> Model:
        return self._model

    @property
    def memory(self) -> Memory:
        return self._memory

    @property
    def n_ctx(self) -> int:
        return self._n_ctx

    @property
    def n_ctx_per_seq(self) -> int:
        """One sequence may use the whole quota."""
        return self._n_ctx

    @property
    def n_batch(self) -> int | None:
        return self._n_batch

    @property
    def n_ubatch(self) -> int:
        return self._n_ubatch

    @property
    def n_seq_max(self) -> int | None:
        return self._n_seq_max

    @property
    def kv_type(self) -> str:
        return self._kv_type

    @property
    def n_threads(self) -> int:
        return self._n_threads

    @n_threads.setter
    def n_threads(self, count: int) -> None:
        self._n_threads = thread_count("n_threads", count)

    @property
    def n_threads_batch(self) -> int:
        return self._n_threads_batch

    @n_threads_batch.setter
    def n_threads_batch(self, count: int) -> None:
        self._n_threads_batch = thread_count("n_threads_batch", count)

    def _describe(self) -> str:
        return f"n_ctx={self._n_ctx}, kv_type={self._kv_type}, n_threads={self._n_threads}"
