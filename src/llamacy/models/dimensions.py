"""A transformer's sizes."""

from dataclasses import dataclass
from typing import Any

from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError

MAX_LAYERS = MAX_HEADS = MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Dimensions:
    n_vocab: int
    n_embd: int
    n_layer: int
    n_ff: int
    n_head: int
    n_kv_head: int
    head_size: int
    n_ctx_train: int
    window: int  # 0 for none
    eps: float

    @classmethod
    def read(cls, settings: Settings, n_vocab: int) -> "Dimensions":
        """From the metadata under an architecture's name."""
        if settings.integer("expert_count", 0, least=0):
            raise UnsupportedError(
                "mixtures of experts are not supported; llamacy has dense models"
            )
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
            n_layer=settings.integer("block_count", most=MAX_LAYERS),
            n_ff=settings.integer("feed_forward_length"),
            n_head=n_head,
            n_kv_head=n_kv_head,
            head_size=head_size,
            n_ctx_train=settings.integer("context_length"),
            window=settings.integer("attention.sliding_window", 0, least=0),
            eps=settings.number("attention.layer_norm_rms_epsilon", zero=True),
        )


def convert_dimensions(config: Settings) -> dict[str, Any]:
    """The same settings, from config.json."""
    n_embd, n_head = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", n_embd // n_head, most=MAX_HEAD_SIZE)
    return {
        "vocab_size": config.integer("vocab_size"),
        "embedding_length": n_embd,
        "block_count": config.integer("num_hidden_layers"),
        "feed_forward_length": config.integer("intermediate_size"),
        "context_length": config.integer("max_position_embeddings"),
        "attention.head_count": n_head,
        "attention.head_count_kv": config.integer("num_key_value_heads", n_head),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6, zero=True),
    }
