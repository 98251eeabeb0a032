"""A device, its memory, and waiting for its work."""

import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.resource import Resource, check_open, handle_of
from llamacy.tensor.program import Shape

_WAIT_SECONDS = 0.0005
# Vulkan promises no larger allocation.
_DEVICE_BUFFER_BYTES = 1 << 30


def devices() -> list[str]:
    """The names that `Backend` and `Model(device=...)` take."""
    return ["cpu", *_native.device_names()]


class Backend(Resource[_native.Backend]):
    """The CPU or a GPU: it holds tensors and runs ops. `description` is its driver's name."""

    def __init__(self, name: str = "cpu") -> None:
        if not isinstance(name, str):
            raise TypeError(f"a device is named by a string from devices(), not {name!r:.40}")
        self.name = f"{name}:0" if name in ("cuda", "vulkan") else name
        self._handle = _native.Backend(self.name)
        self.description = self._handle.description or "CPU"

    def synchronize(self) -> None:
        """Wait for its copies, and for the runs that other threads have begun on it."""
        with Event(self) as event:
            event.record()
            event.synchronize()

    def _describe(self) -> str:
        return f"{self.name}, {self.description}" if is_device(self) else self.name


def is_device(backend: Backend) -> bool:
    return backend.name != "cpu"


def place(backend: Backend, shapes: Iterable[Shape]) -> tuple[list[_native.Tensor], int]:
    """Makes empty tensors side by side in few buffers. Returns them, and their bytes."""
    contents: list[list[tuple[Shape, int]]] = [[]]  # each buffer's shapes and offsets
    ends = [0]
    for shape in shapes:
        size = _native.tensor_size(shape)
        if is_device(backend) and ends[-1] and ends[-1] + size > _DEVICE_BUFFER_BYTES:
            contents.append([])
            ends.append(0)
        contents[-1].append((shape, ends[-1]))
        ends[-1] += size
    # One expression, so that the traceback of a failure keeps none of them.
    return [
        _native.Tensor(buffer, offset, shape)
        for content, buffer in zip(
            contents, map(partial(_native.Buffer, handle_of(backend)), ends), strict=True
        )
        for shape, offset in content
    ], sum(ends)


def checked_backend(backend: Backend) -> Backend:
    if not isinstance(backend, Backend):
        raise TypeError(f"expected a Backend, not {type(backend).__name__}")
    return backend


class Buffer(Resource[_native.Buffer]):
    """An array in a backend's memory, zero at first.

    On the CPU, `numpy()` and DLPack give views of it. A view outlives `close()`. On a device,
    they give a copy in the host's memory.
    """

    def __init__(
        self, backend: Backend, shape: int | Sequence[int], dtype: DTypeLike = "float32"
    ) -> None:
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        self.backend = checked_backend(backend)
        self.shape = tuple(arguments.integer("a size", size, 0, 2**62) for size in sizes)
        self.dtype = np.dtype(dtype)
        if self.dtype.kind not in "biuf":
            raise TypeError(f"a buffer holds numbers, not {self.dtype}")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self._handle = _native.Buffer(handle_of(backend), min(self.nbytes, 2**63))

    @classmethod
    def from_numpy(cls, array: ArrayLike, backend: Backend | None = None) -> "Buffer":
        """A copy of an array, or of anything that speaks DLPack; on the CPU by default."""
        foreign = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)
        values = np.from_dlpack(array) if foreign else np.asarray(array)  # type: ignore[arg-type]
        buffer = cls(backend or Backend("cpu"), values.shape, values.dtype.newbyteorder("="))
        buffer.write(values)
        return buffer

    def write(self, values: ArrayLike) -> None:
        """On a device, the copy may still be under way; all later work comes after it."""
        if np.shape(values) != self.shape:
            raise ValueError(f"the buffer has shape {self.shape}, not {np.shape(values)}")
        array = np.asarray(values).astype(self.dtype, "C", "same_kind", copy=False)
        self._handle.write(array)

    def numpy(self) -> NDArray[Any]:
        if is_device(self.backend):
            self._handle.read(array := np.empty(self.shape, self.dtype))
            return array
        memory: Any = _native.BufferBytes(self._handle)
        return np.ndarray(self.shape, self.dtype, memory)

    def _shared(self, copy: bool | None, refusal: type[Exception]) -> NDArray[Any]:
        if copy is False and is_device(self.backend):
            raise refusal(f"a buffer on {self.backend.name} can only be copied to the host")
        return self.numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self._shared(copy, ValueError).astype(dtype or self.dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self._shared(options.get("copy"), BufferError).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        check_open(self)
        return np.empty(0).__dlpack_device__()

    def _describe(self) -> str:
        return f"{self.dtype}{list(self.shape)} on {self.backend.name}"


class Event(Resource[_native.Event]):
    """Marks the work that a backend has been given.

    That is a device's copies, and other threads' runs: a run ends before its call returns.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = checked_backend(backend)
        self._handle = _native.Event(handle_of(backend))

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
        check_open(checked_backend(backend or self.backend))
        self.synchronize()

    def _describe(self) -> str:
        return f"on {self.backend.name}"
