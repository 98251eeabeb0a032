"""A transformer's sizes."""

from dataclasses import dataclass

from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError

MAX_LAYERS = MAX_HEADS = MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Dimensions:
    n_vocab: int
    n_embd: int
    n_layer: int  # of the decoder, if there is an encoder too
    n_ff: int
    n_head: int
    n_kv_head: int
    head_size: int
    n_ctx_train: int
    eps: float
    centered_norms: bool

    @classmethod
    def read(cls, settings: Settings, n_vocab: int, centered_norms: bool) -> "Dimensions":
        """From the metadata under an architecture's name."""
        epsilon = "layer_norm_epsilon" if centered_norms else "layer_norm_rms_epsilon"
        n_layer = settings.integer("block_count", most=MAX_LAYERS)
        n_embd = settings.integer("embedding_length")
        n_head = settings.integer("attention.head_count", most=MAX_HEADS)
        n_kv_head = settings.integer("attention.head_count_kv", n_head)
        head_size = settings.integer("attention.key_length", n_embd // n_head, most=MAX_HEAD_SIZE)
        if n_head % n_kv_head:
            raise ModelFileError(f"{n_head} heads cannot share {n_kv_head} key heads evenly")
        if settings.integer("attention.value_length", head_size) != head_size:
            raise UnsupportedError("keys and values of different lengths are not supported")
        return cls(
            n_vocab=n_vocab,
            n_embd=n_embd,
            n_layer=settings.integer("decoder_block_count", n_layer, most=MAX_LAYERS),
            n_ff=settings.integer("feed_forward_length"),
            n_head=n_head,
            n_kv_head=n_kv_head,
            head_size=head_size,
            n_ctx_train=settings.integer("context_length"),
            eps=settings.number(f"attention.{epsilon}", zero=True),
            centered_norms=centered_norms,
        )
