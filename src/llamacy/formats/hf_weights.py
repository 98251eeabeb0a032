"""The tensors of a Hugging Face folder, in safetensors files or PyTorch's pickles."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from llamacy.errors import ModelFileError, UnsupportedError


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, which is read only on demand."""

    name: str
    type: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


def _unreadable(path: Path, reason: str) -> ModelFileError:
    with path.open("rb") as file:
        is_pointer = file.read(23) == b"version https://git-lfs"
    cause = "a Git LFS pointer; run `git lfs pull`" if is_pointer else reason
    return ModelFileError(f"{path} is {cause}")


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise _unreadable(path, f"truncated or damaged: {error}") from None


def _read_safetensor(path: Path, name: str) -> NDArray[Any]:
    # The file is opened for each read, so that mapped pages do not pile up over a whole model.
    with _open_safetensors(path) as file:
        values: NDArray[Any] = file.get_tensor(name)
    return values


def _safetensors(path: Path) -> Iterator[StoredTensor]:
    with _open_safetensors(path) as file:
        for name in file.keys():  # noqa: SIM118  (not a dict)
            header, read = file.get_slice(name), partial(_read_safetensor, path, name)
            yield StoredTensor(name, header.get_dtype().lower(), tuple(header.get_shape()), read)


def import_torch(path: object) -> Any:
    """Returns PyTorch, which the file at `path` needs."""
    try:
        import torch
    except ModuleNotFoundError:
        raise UnsupportedError(
            f"{path} is one of PyTorch's pickles; install torch to read it, or use safetensors"
        ) from None
    return torch


def _pickled(path: Path) -> Iterator[StoredTensor]:
    import ml_dtypes

    torch = import_torch(path)
    try:
        # This loader runs no code from the file.
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except MemoryError:
        raise
    except Exception as error:
        raise _unreadable(path, f"damaged, or holds more than tensors: {error!r:.200}") from None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise ModelFileError(f"{path} is not a dict of tensors")

    def read(tensor: Any) -> Any:
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    for name, tensor in tensors.items():
        kind = str(tensor.dtype).removeprefix("torch.").replace("float", "f")
        yield StoredTensor(str(name), kind, tuple(tensor.shape), partial(read, tensor.detach()))


def stored_tensors(
    paths: list[Path], ignored: str = "", has_bytes: bool = False
) -> dict[str, StoredTensor]:
    """Lists the tensors of some files by name, except those that match `ignored`.

    They must be floats or, in a checkpoint that `has_bytes`, u8.
    """
    tensors = {
        tensor.name: tensor
        for path in paths
        for tensor in list(_pickled(path) if path.suffix == ".bin" else _safetensors(path))
        if not re.fullmatch(ignored, tensor.name)
    }
    for name, tensor in tensors.items():
        if tensor.type not in ("f32", "f16", "bf16") and not (has_bytes and tensor.type == "u8"):
            raise UnsupportedError(f"{name} is {tensor.type}; llamacy converts f32, f16 and bf16")
    return tensors
