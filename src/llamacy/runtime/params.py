"""A context's options, checked."""

from dataclasses import dataclass

from llamacy._support import arguments
from llamacy._support.cpu import thread_count
from llamacy.modeling.definition import POOLINGS


@dataclass(frozen=True)
class ContextParams:
    """The options of a context, each of which `Context` explains.

    `Context(model, **vars(ctx.params))` makes a context like `ctx`.
    """

    n_ctx: int
    n_batch: int | None
    n_ubatch: int
    n_seq_max: int | None
    n_threads: int
    n_threads_batch: int
    kv_type: str
    output_embeddings: bool
    pooling: str
    causal_attn: bool
    swa_full: bool = True

    def __post_init__(self) -> None:
        values = vars(self)
        limits = [name for name in ("n_batch", "n_seq_max") if values[name] is not None]
        for name in ("n_ctx", "n_ubatch", *limits):
            values[name] = arguments.integer(name, values[name], 1)
        for name in ("n_threads", "n_threads_batch"):
            values[name] = thread_count(name, values[name])
        for name in ("output_embeddings", "causal_attn", "swa_full"):
            values[name] = arguments.flag(name, values[name])
        arguments.one_of("kv_type", self.kv_type, ("f32", "f16", "q8_0"))
        arguments.one_of("pooling", self.pooling, POOLINGS)
