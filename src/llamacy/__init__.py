"""Language models inside a Python process."""

import importlib
from typing import TYPE_CHECKING

from llamacy import tensor
from llamacy._cpu import cpu_info
from llamacy._native import live_objects
from llamacy.batch import Batch, Output
from llamacy.context import Context
from llamacy.errors import (
    AbortedError,
    BackendError,
    BusyError,
    ClosedError,
    ContextFullError,
    LlamacyError,
    ModelFileError,
    StateError,
    UnsupportedError,
)
from llamacy.lora import LoRA
from llamacy.model import Model
from llamacy.tasks.generation import chat, generate
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.stream import Completion
from llamacy.tensor.backend import devices
from llamacy.threads import ThreadPool
from llamacy.tokenizer import Tokenizer

# Imported on first use, which keeps starting quick.
_LATE = {
    "SGD": "training.optimizers",
    "AdamW": "training.optimizers",
    "Trainer": "training.trainer",
    "embed": "tasks.embedding",
    "get_include": "driver",
    "perplexity": "tasks.perplexity",
    "rerank": "tasks.embedding",
    "score": "tasks.scoring",
}

if TYPE_CHECKING:
    from llamacy.driver import get_include
    from llamacy.tasks.embedding import embed, rerank
    from llamacy.tasks.perplexity import perplexity
    from llamacy.tasks.scoring import score
    from llamacy.training.optimizers import SGD, AdamW
    from llamacy.training.trainer import Trainer
else:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'llamacy' has no attribute {name!r}")
        return getattr(importlib.import_module(f"llamacy.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE})


__version__ = "0.1.0"

__all__ = [
    "SGD",
    "AbortedError",
    "AdamW",
    "BackendError",
    "Batch",
    "BusyError",
    "ClosedError",
    "Completion",
    "Context",
    "ContextFullError",
    "LlamacyError",
    "LoRA",
    "Model",
    "ModelFileError",
    "Output",
    "Sampling",
    "StateError",
    "ThreadPool",
    "Tokenizer",
    "Trainer",
    "UnsupportedError",
    "chat",
    "cpu_info",
    "devices",
    "embed",
    "generate",
    "get_include",
    "live_objects",
    "perplexity",
    "rerank",
    "score",
    "tensor",
]
