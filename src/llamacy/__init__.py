"""Language models inside a Python process."""

import importlib
import sys
from typing import TYPE_CHECKING

from llamacy import tensor
from llamacy._native import live_objects
from llamacy._support.cpu import cpu_info
from llamacy.chat.parts import ToolCall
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
from llamacy.model import Model
from llamacy.runtime.batch import Batch, Output
from llamacy.runtime.lora import LoRA
from llamacy.runtime.threads import ThreadPool
from llamacy.tasks.engine import Engine
from llamacy.tasks.generation import chat, generate
from llamacy.tasks.sampling import Sampling
from llamacy.tasks.stream import Completion
from llamacy.tensor.backend import devices
from llamacy.tokenizer import Tokenizer

# These names are imported from their modules on first use, to keep `import llamacy` fast.
_LAZY_IMPORTS = {
    "AdamW": "training.optimizers",
    "SGD": "training.optimizers",
    "Trainer": "training.trainer",
    "capture": "tasks.capturing",
    "choose": "tasks.scoring",
    "classify": "tasks.classification",
    "classify_tokens": "tasks.classification",
    "embed": "tasks.embedding",
    "fill_mask": "tasks.masks",
    "get_include": "driver",
    "perplexity": "tasks.perplexity",
    "rerank": "tasks.embedding",
    "score": "tasks.scoring",
    "token_logprobs": "tasks.surprisal",
}

if TYPE_CHECKING:
    from llamacy.driver import get_include
    from llamacy.tasks.capturing import capture
    from llamacy.tasks.classification import classify, classify_tokens
    from llamacy.tasks.embedding import embed, rerank
    from llamacy.tasks.masks import fill_mask
    from llamacy.tasks.perplexity import perplexity
    from llamacy.tasks.scoring import choose, score
    from llamacy.tasks.surprisal import token_logprobs
    from llamacy.training.optimizers import SGD, AdamW
    from llamacy.training.trainer import Trainer
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module 'llamacy' has no attribute {name!r}")
        return getattr(importlib.import_module(f"llamacy.{_LAZY_IMPORTS[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_IMPORTS})


# Pickles written by earlier releases name these modules, and users' programs may import them.
_MODULE_ALIASES = {
    "_cpu": "_support.cpu",
    "batch": "runtime.batch",
    "lora": "runtime.lora",
    "memory": "runtime.memory",
    "params": "runtime.params",
    "threads": "runtime.threads",
    "timing": "runtime.timing",
    "tensor.gguf_file": "gguf.file",
    "tensor.gguf_header": "gguf.header",
    "tensor.types": "gguf.types",
}
for _alias, _target in _MODULE_ALIASES.items():
    _package, _, _name = f"llamacy.{_alias}".rpartition(".")
    sys.modules[f"llamacy.{_alias}"] = _module = importlib.import_module(f"llamacy.{_target}")
    setattr(sys.modules[_package], _name, _module)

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
    "Engine",
    "LlamacyError",
    "LoRA",
    "Model",
    "ModelFileError",
    "Output",
    "Sampling",
    "StateError",
    "ThreadPool",
    "Tokenizer",
    "ToolCall",
    "Trainer",
    "UnsupportedError",
    "capture",
    "chat",
    "choose",
    "classify",
    "classify_tokens",
    "cpu_info",
    "devices",
    "embed",
    "fill_mask",
    "generate",
    "get_include",
    "live_objects",
    "perplexity",
    "rerank",
    "score",
    "tensor",
    "token_logprobs",
]
