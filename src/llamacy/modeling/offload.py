"""Which of a model's layers are on the device."""

from collections import Counter
from collections.abc import Iterable

from llamacy import _native
from llamacy.errors import UnsupportedError
from llamacy.tensor.backend import Backend, is_device, place
from llamacy.tensor.placement import device_takes
from llamacy.tensor.program import Constant


class Offload:
    """The last `n_gpu_layers` layers and the head are on the device, as in llama.cpp."""

    def __init__(self, backend: Backend, n_gpu_layers: int | None, n_layer: int) -> None:
        self.host = Backend("cpu") if is_device(backend) else backend
        self.device = backend if is_device(backend) and n_gpu_layers != 0 else None
        wanted = n_layer if n_gpu_layers is None or n_gpu_layers < 0 else min(n_gpu_layers, n_layer)
        self.n_device_layers = wanted if self.device else 0
        self.n_host_layers = n_layer - self.n_device_layers

    @property
    def backends(self) -> list[Backend]:
        return [self.device, self.host] if self.device else [self.host]

    def has_layer(self, index: int) -> bool:
        """Says whether the device has the layer with this index."""
        return self.device is not None and index >= self.n_host_layers

    def check_head_size(self, head_size: int) -> None:
        if self.device and head_size > _native.MAX_DEVICE_HEAD_SIZE:
            raise UnsupportedError(
                f"a device takes heads of up to {_native.MAX_DEVICE_HEAD_SIZE} dimensions, "
                f"and this model's have {head_size}"
            )

    def allocate(self, constants: Iterable[tuple[Constant, bool]]) -> Counter[str]:
        """Gives each constant an empty tensor, and returns their bytes by backend.

        Each comes with whether it belongs on the device. One of a type that devices lack does not.
        """
        chosen: dict[Backend, list[Constant]] = {backend: [] for backend in self.backends}
        for constant, wanted in constants:
            on_device = wanted and device_takes(constant.shape)
            chosen[self.backends[0] if on_device else self.host].append(constant)
        sizes: Counter[str] = Counter()
        for backend, own in chosen.items():
            tensors, sizes[backend.name] = place(backend, [constant.shape for constant in own])
            for constant, tensor in zip(own, tensors, strict=True):
                constant.tensor = tensor
        return sizes

    def close(self) -> None:
        for backend in self.backends:
            backend.close()
