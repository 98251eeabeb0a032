"""The inside of a Model: its definition, its file, and what must be closed with it."""

import copy
import hashlib
import threading
import weakref
from functools import cached_property

import numpy as np

from llamacy._support.resource import Closeable, check_open
from llamacy.gguf.shards import Shards
from llamacy.modeling.definition import Definition
from llamacy.tensor import Backend


class LoadedModel:
    """A model whose weights are in memory."""

    def __init__(
        self, definition: Definition, backend: Backend, shards: Shards, load_ms: float
    ) -> None:
        self.definition = definition
        self.weights = definition.weights
        self.backend = backend
        self.path = shards.path
        self.metadata = shards.metadata
        self.typed_metadata = shards.typed_metadata()
        self.load_ms = load_ms
        self._dependants: weakref.WeakSet[Closeable] = weakref.WeakSet()
        # The open models that share these weights, which are freed with the last of them.
        self._twins: weakref.WeakSet[LoadedModel] = weakref.WeakSet([self])
        self._lock = threading.RLock()
        self.closed = False

    @cached_property
    def fingerprint(self) -> str:
        """Hashes the weights and the settings. Saved state holds this, so it must not change."""
        definition, weights = self.definition, self.weights
        # Models opened without these heads in the first release, and have the same hash with them.
        left_out: tuple[str, ...] = ("mlm.", "output.") if definition.fills_masks else ()
        if definition.classifier and definition.classifier.per_token:
            left_out += ("cls.",)
        lines = [
            f"{key} {np.asarray(value).tolist()!a}"
            for key, value in self.metadata.items()
            if key.startswith(definition.settings.prefix) and not isinstance(value, tuple)
        ] + [
            f"{name} {entry.kind.id} {entry.shape} {weights.checksums[name]}"
            for name, entry in weights.entries.items()
            if not name.startswith(left_out)
        ]
        lines += ["long_rope"] * definition.declared.long_rope
        return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()

    def twin(self) -> "LoadedModel | None":
        """Returns a model with the same weights and its own dependants; None if it is closed."""
        with self._lock:
            if self.closed:
                return None
            twin = copy.copy(self)
            vars(twin)["_dependants"] = weakref.WeakSet()
            self._twins.add(twin)
        return twin

    def register(self, dependant: Closeable) -> None:
        """Has something closed with the model, without keeping it alive."""
        with self._lock:
            check_open(self, "Model")
            self._dependants.add(dependant)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._twins.discard(self)
            dependants, is_last = list(self._dependants), not self._twins
            if is_last:
                self.backend.close()
        for dependant in dependants:
            dependant.close()
        if is_last:
            self.definition.close()
