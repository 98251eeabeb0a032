"""Writing a GGUF file, one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llamacy._progress import Report
from llamacy.formats.files import replacing
from llamacy.tensor import QuantizedArray, types


@dataclass(frozen=True)
class PendingTensor:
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
        # llama.cpp insists that its counts and ids are unsigned.
        fits = 0 <= value < 2**32
        return GGUFValueType["UINT32" if fits else "INT64" if value < 0 else "UINT64"]
    return GGUFValueType.get_type(value)


def _add_metadata(writer: Any, key: str, value: Any) -> None:
    from gguf import GGUFValueType

    if not isinstance(value, np.ndarray | tuple | list):
        plain = value.item() if isinstance(value, np.generic) else value
        writer.add_key_value(key, plain, _value_type(value))
    elif len(value):
        items = value.tolist() if isinstance(value, np.ndarray) else list(value)
        writer.add_key_value(key, items, GGUFValueType.ARRAY, _value_type(value[0]))


def write_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[PendingTensor], report: Report
) -> None:
    import gguf

    done, total = 0, sum(tensor.nbytes for tensor in tensors)
    with replacing(path) as partial:
        writer = gguf.GGUFWriter(partial, metadata["general.architecture"])
        try:
            for key, value in metadata.items():
                if key not in ("general.architecture", "general.alignment"):
                    _add_metadata(writer, key, value)
            for tensor in tensors:
                kind = gguf.GGMLQuantizationType(types.supported(tensor.type).id)
                writer.add_tensor_info(
                    tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, kind
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in tensors:
                writer.write_tensor_data(tensor.make().data)
                done += tensor.nbytes
                report(done, total)
        finally:
            writer.close()
