"""A Hugging Face model folder: JSON settings and safetensors weights."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from llamacy.errors import ModelFileError, UnsupportedError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    CONFIG,
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "modules.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


MAX_SMALL_FILE = 1 << 28


def read_small_file(path: Path) -> bytes:
    """Reads a regular file of at most MAX_SMALL_FILE bytes, and refuses anything else.

    An untrusted folder may hold a link to a device, and reading that would never end.
    """
    if not path.is_file() or path.stat().st_size > MAX_SMALL_FILE:
        raise ModelFileError(f"{path} is not a regular file of at most {MAX_SMALL_FILE} bytes")
    return path.read_bytes()


def read_any_json(path: Path) -> Any:
    data = read_small_file(path)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    """Reads a JSON object. A missing file gives an empty one, unless it is `required`."""
    if not path.exists():
        if required:
            raise ModelFileError(f"{path.parent} has no {path.name}")
        return {}
    if not isinstance(content := read_any_json(path), dict):
        raise ModelFileError(f"{path} must hold a JSON object")
    return content


def file_in(folder: Path, name: object) -> Path:
    """Returns `folder / name`, and refuses a name that is not a plain file name.

    The name comes from one of the folder's own files, which must not be able to point outside it.
    """
    plain = isinstance(name, str) and name.isprintable() and len(name.encode()) < 256
    if not plain or name == ".." or "/" in str(name):
        raise ModelFileError(f"{folder} names {name!r:.60}, which is not a file in its own folder")
    return folder / str(name)


def weight_files(folder: Path) -> list[Path]:
    """Returns the paths of the safetensors files that a folder should have, present or not."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [folder / WEIGHTS]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelFileError(f"{folder / INDEX} must map tensors to files in its own folder")
    return sorted({file_in(folder, name) for name in shards.values()})


def input_files(folder: Path) -> list[Path]:
    """Returns every file that a conversion reads. The config and the weights must be present."""
    if not (folder / CONFIG).exists():
        hint = "; give the path of one GGUF file" if any(folder.glob("*.gguf")) else ""
        raise ModelFileError(f"{folder} has no {CONFIG}{hint}")
    for path in weight_files(folder):
        if not path.is_file():
            raise ModelFileError(f"{folder} has no {path.name}; llamacy reads safetensors weights")
    small_files = [folder / name for name in SMALL_FILES if (folder / name).exists()]
    return small_files + weight_files(folder)


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        with path.open("rb") as raw:
            pointer = raw.read(23) == b"version https://git-lfs"
        cause = (
            "a Git LFS pointer; run `git lfs pull`" if pointer else f"truncated or damaged: {error}"
        )
        raise ModelFileError(f"{path} is {cause}") from None


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, which is read only on demand."""

    path: Path
    name: str
    type: str
    shape: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        # The file is opened for each read, so that mapped pages do not pile up over a whole model.
        with _open_safetensors(self.path) as file:
            values: NDArray[Any] = file.get_tensor(self.name)
        return values


def stored_tensors(
    paths: list[Path], ignored: str = "", has_bytes: bool = False
) -> dict[str, StoredTensor]:
    """Lists the tensors of safetensors files by name, except those that match `ignored`.

    They must be floats or, in a checkpoint that `has_bytes`, u8.
    """
    tensors = {}
    for path in paths:
        with _open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                if re.fullmatch(ignored, name):
                    continue
                header = file.get_slice(name)
                kind = header.get_dtype().lower()
                if kind not in ("f32", "f16", "bf16") and not (has_bytes and kind == "u8"):
                    raise UnsupportedError(f"{name} is {kind}; llamacy converts f32, f16 and bf16")
                tensors[name] = StoredTensor(path, name, kind, tuple(header.get_shape()))
    return tensors
