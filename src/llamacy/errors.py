"""The exceptions of llamacy. Bad arguments raise Python's TypeError or ValueError."""


class LlamacyError(Exception):
    """The base class of every exception that llamacy defines."""


class ModelFileError(LlamacyError, ValueError):
    """A model or adapter file is truncated, inconsistent, or not such a file at all."""


class UnsupportedError(LlamacyError):
    """An architecture, tensor type, pre-tokenizer or option is not supported by llamacy."""


class ContextFullError(LlamacyError):
    """A call or an input has more tokens than the context has room for.

    Args:
        message: The text of the error.
        needed: The number of tokens that the call needs room for. It is also an attribute.
        free: The number of tokens that there is room for. It is also an attribute.
    """

    def __init__(self, message: str, needed: int, free: int) -> None:
        super().__init__(message, needed, free)
        self.needed = needed
        self.free = free

    def __str__(self) -> str:
        return str(self.args[0])


class StateError(LlamacyError):
    """Saved state or a training checkpoint is damaged, or is of another model or setup."""


class AbortedError(LlamacyError):
    """The call was stopped on request."""


class ClosedError(LlamacyError):
    """The object was used after `close()`."""


class BusyError(LlamacyError):
    """The object was used while another call on it was running."""


class BackendError(LlamacyError):
    """A device is missing or has failed."""
