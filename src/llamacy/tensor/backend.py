"""Backends, buffers in their memory, and events for waiting on their work."""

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

_POLL_SECONDS = 0.0005
# This is the largest allocation that Vulkan guarantees.
_DEVICE_BUFFER_BYTES = 1 << 30


def devices() -> list[str]:
    """Returns the names of the devices, which `Backend` and `Model(device=...)` take."""
    return ["cpu", *_native.device_names()]


class Backend(Resource[_native.Backend]):
    """The CPU or a GPU, which holds tensors and runs ops.

    `name` is one of `devices()`; "cuda" and "vulkan" stand for the first GPU of that kind. The
    attribute `description` is the driver's name for the device.
    """

    def __init__(self, name: str = "cpu") -> None:
        if not isinstance(name, str):
            raise TypeError(f"a device is named by a string from devices(), not {name!r:.40}")
        self.name = f"{name}:0" if name in ("cuda", "vulkan") else name
        self._handle = _native.Backend(self.name)
        self.description = self._handle.description or "CPU"

    def synchronize(self) -> None:
        """Waits for the backend's copies, and for the runs that other threads have begun on it."""
        with Event(self) as event:
            event.record()
            event.synchronize()

    def _describe(self) -> str:
        return f"{self.name}, {self.description}" if is_device(self) else self.name


def is_device(backend: Backend) -> bool:
    return backend.name != "cpu"


def place(backend: Backend, shapes: Iterable[Shape]) -> tuple[list[_native.Tensor], int]:
    """Allocates an empty tensor of each shape, packed side by side into few buffers.

    Returns the tensors, and their total size in bytes.
    """
    contents: list[list[tuple[Shape, int]]] = [[]]  # each buffer's shapes and offsets
    ends = [0]
    for shape in shapes:
        size = _native.tensor_size(shape)
        if is_device(backend) and ends[-1] and ends[-1] + size > _DEVICE_BUFFER_BYTES:
            contents.append([])
            ends.append(0)
        contents[-1].append((shape, ends[-1]))
        ends[-1] += size
    # No local variable holds a buffer, so the traceback of a failure keeps none of them alive.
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
    """An array in a backend's memory, which starts as zeros.

    On the CPU, `numpy()` and DLPack give views of it, which outlive `close()`. On a device, they
    give a copy in the host's memory.

    Args:
        backend: The backend whose memory holds the array.
        shape: The size of each axis, or one size for a vector.
        dtype: A NumPy type of floats, integers or booleans.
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
        """Returns a buffer with a copy of `array`, on `backend` or by default on the CPU.

        The array may also be any object in the host's memory that supports DLPack.
        """
        via_dlpack = hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)
        values = np.from_dlpack(array) if via_dlpack else np.asarray(array)  # type: ignore[arg-type]
        buffer = cls(backend or Backend("cpu"), values.shape, values.dtype.newbyteorder("="))
        buffer.write(values)
        return buffer

    def write(self, values: ArrayLike) -> None:
        """Copies `values`, which must have the buffer's shape, into the buffer.

        On a device the copy may still be under way on return, but all later work comes after it.
        """
        if np.shape(values) != self.shape:
            raise ValueError(f"the buffer has shape {self.shape}, not {np.shape(values)}")
        array = np.asarray(values).astype(self.dtype, "C", "same_kind", copy=False)
        self._handle.write(array)

    def numpy(self) -> NDArray[Any]:
        """Returns the contents as a NumPy array: a view on the CPU, and a copy from a device."""
        if is_device(self.backend):
            self._handle.read(array := np.empty(self.shape, self.dtype))
            return array
        memory: Any = _native.BufferBytes(self._handle)
        return np.ndarray(self.shape, self.dtype, memory)

    def _export(self, copy: bool | None, error_type: type[Exception]) -> NDArray[Any]:
        if copy is False and is_device(self.backend):
            raise error_type(f"a buffer on {self.backend.name} can only be copied to the host")
        return self.numpy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self._export(copy, ValueError).astype(dtype or self.dtype, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self._export(options.get("copy"), BufferError).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        check_open(self)
        return np.empty(0).__dlpack_device__()

    def _describe(self) -> str:
        return f"{self.dtype}{list(self.shape)} on {self.backend.name}"


class Event(Resource[_native.Event]):
    """A marker in the work of a `backend`, which can be polled or waited for.

    The work is a device's copies, and the runs of other threads. A thread's own run is always
    finished when its call returns.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = checked_backend(backend)
        self._handle = _native.Event(handle_of(backend))

    def record(self) -> None:
        """Marks the work that the backend has been given so far."""
        self._handle.record()

    @property
    def done(self) -> bool:
        """Whether the marked work has finished."""
        return self._handle.done()

    def synchronize(self) -> None:
        """Blocks until the marked work has finished."""
        while not self.done:
            time.sleep(_POLL_SECONDS)

    def wait(self, backend: Backend | None = None) -> None:
        """Makes the work that this thread gives `backend` from now on follow the marked work.

        It does so by blocking, as `synchronize` does. The default is the event's own backend.
        """
        check_open(checked_backend(backend or self.backend))
        self.synchronize()

    def _describe(self) -> str:
        return f"on {self.backend.name}"
