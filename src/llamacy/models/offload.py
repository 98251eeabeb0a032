"""Which of a model's tensors are on the device."""

import re
from collections import Counter
from collections.abc import Mapping

from llamacy import _native
from llamacy.errors import UnsupportedError
from llamacy.models.dimensions import Dimensions
from llamacy.tensor import Backend
from llamacy.tensor.placement import device_takes
from llamacy.tensor.program import Shape

MAX_DEVICE_HEAD_SIZE = 256


class Offload:
    """The last `n_layers` layers and the head are on the device, as in llama.cpp."""

    def __init__(
        self, backend: Backend, n_layers: int | None, size: Dimensions, tied: bool
    ) -> None:
        self.host = Backend("cpu") if backend._is_device else backend
        self.device = backend if backend._is_device and n_layers != 0 else None
        wanted = size.n_layer if n_layers is None or n_layers < 0 else min(n_layers, size.n_layer)
        self.n_device_layers = wanted if self.device else 0
        self.n_host_layers = size.n_layer - self.n_device_layers
        self._tied = tied
        if self.device and size.head_size > MAX_DEVICE_HEAD_SIZE:
            raise UnsupportedError(
                f"a device takes heads of up to {MAX_DEVICE_HEAD_SIZE} dimensions, "
                f"and this model's have {size.head_size}"
            )

    @property
    def backends(self) -> list[Backend]:
        return [self.device, self.host] if self.device else [self.host]

    def _wants_device(self, name: str) -> bool:
        if layer := re.match(r"(?:enc\.|dec\.)?blk\.([0-9]{1,9})\.", name):
            return int(layer[1]) >= self.n_host_layers
        comes_last = "output" in name or name.startswith("cls.")
        return (
            comes_last
            or not self.n_host_layers
            or (self._tied and name.startswith("token_embd.weight"))
        )

    def place(self, shapes: Mapping[str, Shape]) -> tuple[dict[str, _native.Tensor], Counter[str]]:
        """Empty tensors for these GGUF names, and their bytes by backend."""
        tensors: dict[str, _native.Tensor] = {}
        sizes: Counter[str] = Counter()
        for backend in self.backends:
            names = [
                name
                for name, shape in shapes.items()
                if name not in tensors
                and (backend is self.host or (self._wants_device(name) and device_takes(shape)))
            ]
            placed, sizes[backend.name] = backend._place(shapes[name] for name in names)
            tensors.update(zip(names, placed, strict=True))
        return tensors, sizes

    def close(self) -> None:
        for backend in self.backends:
            backend.close()
