"""A device, its memory, and waiting for its work."""

import math
import time
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from llamacy import _arguments, _native
from llamacy._resource import Resource

_WAIT_SECONDS = 0.0005


def devices() -> list[str]:
    """The names that `Backend` and `Model(device=...)` take."""
    return ["cpu"]


class Backend(Resource):
    """A device that holds tensors and runs ops."""

    _handle: _native.Backend

    def __init__(self, name: str = "cpu") -> None:
        self._handle = _native.Backend(name)
        self.name = name

    def synchronize(self) -> None:
        """Wait for the runs that other threads have begun on this backend."""
        with Event(self) as event:
            event.record()
            event.synchronize()

    def _place(
        self, shapes: Iterable[tuple[int, bool, int, int]]
    ) -> tuple[list[_native.Tensor], int]:
        """Empty tensors side by side in one buffer, and its size."""
        shapes = list(shapes)
        *offsets, size = accumulate(map(_native.tensor_size, shapes), initial=0)
        buffer = _native.Buffer(self._handle, size)
        return [_native.Tensor(buffer, *each) for each in zip(offsets, shapes, strict=True)], size

    def _describe(self) -> str:
        return self.name


def checked_backend(backend: Backend) -> Backend:
    if not isinstance(backend, Backend):
        raise TypeError(f"expected a Backend, not {type(backend).__name__}")
    return backend


class Buffer(Resource):
    """An array in a backend's memory, zero at first.

    On the CPU, `numpy()` and DLPack give views of it. A view outlives `close()`.
    """

    _handle: _native.Buffer

    def __init__(
        self, backend: Backend, shape: int | Sequence[int], dtype: DTypeLike = "float32"
    ) -> None:
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        self.backend = checked_backend(backend)
        self.shape = tuple(_arguments.integer("a size", size, 0, 2**62) for size in sizes)
        self.dtype = np.dtype(dtype)
        if self.dtype.kind not in "biuf":
            raise TypeError(f"a buffer holds numbers, not {self.dtype}")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._handle = _native.Buffer(backend._handle, min(self.nbytes, 2**63))

    @classmethod
    def from_numpy(cls, array: ArrayLike, backend: Backend | None = None) -> "Buffer":
        """A copy of an array, or of anything that speaks DLPack; on the CPU by default."""
        foreign = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)
        values = np.from_dlpack(array) if foreign else np.asarray(array)  # type: ignore[arg-type]
        buffer = cls(backend or Backend("cpu"), values.shape, values.dtype.newbyteorder("="))
        buffer.write(values)
        return buffer

    def write(self, values: ArrayLike) -> None:
        if np.shape(values) != self.shape:
            raise ValueError(f"the buffer has shape {self.shape}, not {np.shape(values)}")
        np.copyto(self.numpy(), values)

    def numpy(self) -> NDArray[Any]:
        memory: Any = _native.BufferBytes(self._handle)
        return np.ndarray(self.shape, self.dtype, memory)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.numpy().astype(dtype or self.dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def _describe(self) -> str:
        return f"{self.dtype}{list(self.shape)} on {self.backend.name}"


class Event(Resource):
    """Marks the work that a backend has been given.

    A run on the CPU ends before its call returns, so there an event waits for other threads' runs.
    """

    _handle: _native.Event

    def __init__(self, backend: Backend) -> None:
        self.backend = checked_backend(backend)
        self._handle = _native.Event(backend._handle)

    def record(self) -> None:
        self._handle.record()

    @property
    def done(self) -> bool:
        return self._handle.done()

    def synchronize(self) -> None:
        """Block until the marked work has finished."""
        while not self.done:
            time.sleep(_WAIT_SECONDS)

    def wait(self, backend: Backend | None = None) -> None:
        """Have the work that this thread gives `backend` from now on come after the marked work."""
        checked_backend(backend or self.backend)._check_open()
        self.synchronize()

    def _describe(self) -> str:
        return f"{'done' if self.done else 'pending'} on {self.backend.name}"
