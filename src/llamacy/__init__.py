"""Language models inside a Python process."""

from llamacy import tensor
from llamacy._cpu import cpu_info
from llamacy._native import live_objects
from llamacy.adapters import LoRA
from llamacy.batch import Batch, Output
from llamacy.context import Context
from llamacy.driver import get_include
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
from llamacy.model import Model
from llamacy.tasks.embedding import embed, rerank
from llamacy.tasks.generation import chat, generate
from llamacy.tasks.perplexity import perplexity
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.scoring import score
from llamacy.tasks.stream import Completion
from llamacy.tensor.backend import devices
from llamacy.threads import ThreadPool
from llamacy.tokenizer import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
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
