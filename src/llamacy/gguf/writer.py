"""Writing a GGUF file, one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llamacy._support.files import replacing
from llamacy._support.progress import Report
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.gguf import types
from llamacy.gguf.array import QuantizedArray


@dataclass(frozen=True)
class PendingTensor:
    """A tensor to be written, whose data is made by `make()` only when its turn comes."""

    name: str
    type: str
    shape: tuple[int, ...]
    make: Callable[[], QuantizedArray]

    @property
    def nbytes(self) -> int:
        return types.supported(self.type).row_bytes(math.prod(self.shape))


def _value_type(value: Any) -> Any:
    from gguf import GGUFValueType

    if isinstance(value, np.generic):
        return GGUFValueType[value.dtype.name.upper().removesuffix("_")]
    if type(value) is int:
        # llama.cpp refuses counts and ids that are not unsigned.
        fits = 0 <= value < 2**32
        return GGUFValueType["UINT32" if fits else "INT64" if value < 0 else "UINT64"]
    return GGUFValueType.get_type(value)


def _add_metadata(writer: Any, key: str, value: Any) -> None:
    from gguf import GGUFValueType

    if not isinstance(value, np.ndarray | tuple | list):
        plain = value.item() if isinstance(value, np.generic) else value
        writer.add_key_value(key, plain, _value_type(value))
    elif len(value):
        if isinstance(value[0], np.ndarray | tuple):
            raise UnsupportedError(f"{key} is an array of arrays, which llamacy does not write")
        items = value.tolist() if isinstance(value, np.ndarray) else list(value)
        writer.add_key_value(key, items, GGUFValueType.ARRAY, _value_type(value[0]))


def _write_header(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor]
) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    try:
        for key, value in metadata.items():
            if key not in ("general.architecture", "general.alignment"):
                _add_metadata(writer, key, value)
        for tensor in tensors:
            # The type is a plain number, because the package's enum lacks the newest types.
            kind: Any = types.supported(tensor.type).id
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    except (OverflowError, UnicodeError) as error:
        raise ModelFileError(f"a setting cannot be stored in GGUF: {error}") from None
    finally:
        writer.close()


def write_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor], report: Report
) -> None:
    """Writes a GGUF file, whole or not at all, and reports progress in bytes of tensor data."""
    from gguf import GGUF_DEFAULT_ALIGNMENT

    done, total = 0, sum(tensor.nbytes for tensor in tensors)
    with replacing(path) as partial:
        _write_header(partial, metadata, tensors)
        # The gguf package would use ndarray.tofile, which ignores a failure of its last write.
        with partial.open("ab") as file:
            for tensor in tensors:
                file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))
                if file.write(np.ascontiguousarray(tensor.make().data).data) != tensor.nbytes:
                    raise ValueError(f"the data of {tensor.name} does not have its stated size")
                done += tensor.nbytes
                report(done, total)
            file.write(bytes(-file.tell() % GGUF_DEFAULT_ALIGNMENT))
