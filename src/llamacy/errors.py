"""The exceptions of llamacy. Bad arguments raise Python's own."""


class LlamacyError(Exception):
    """The base of every exception of ours."""


class ModelFileError(LlamacyError, ValueError):
    """A model or adapter file is truncated, inconsistent, or something else altogether."""


class UnsupportedError(LlamacyError):
    """An architecture, tensor type, pre-tokenizer or option that llamacy does not have."""


class ContextFullError(LlamacyError):
    """The cache has `free` tokens of room, and the call takes `needed`."""

    def __init__(self, message: str, needed: int, free: int) -> None:
        super().__init__(message, needed, free)
        self.needed = needed
        self.free = free

    def __str__(self) -> str:
        return str(self.args[0])


class StateError(LlamacyError):
    """Saved state is damaged, or comes from another model or other adapters."""


class AbortedError(LlamacyError):
    """The call was stopped on request."""


class ClosedError(LlamacyError):
    """The object was used after `close()`."""


class BusyError(LlamacyError):
    """The object is inside another call."""


class BackendError(LlamacyError):
    """A device is missing or has failed."""
