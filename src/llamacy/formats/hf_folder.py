"""The files of a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError

CONFIG, MODULES, ADAPTER = "config.json", "modules.json", "adapter_config.json"
# The weights are in the first of these that a folder has. An index lists shards.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
TEMPLATES = "additional_chat_templates"
SMALL_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    MODULES,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# These serve where there is no tokenizer.json.
VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt")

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
    """Returns the paths of the files that should have a folder's weights, present or not."""
    path = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if path is None or path.suffix != ".json":
        return [path or folder / WEIGHTS[0]]
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelFileError(f"{path} must map tensors to files in its own folder")
    return sorted({file_in(folder, name) for name in shards.values()})


def present_weight_files(folder: Path) -> list[Path]:
    for path in (paths := weight_files(folder)):
        if not path.is_file():
            raise ModelFileError(f"{folder} has no {path.name}")
    return paths


def modules(folder: Path) -> list[Settings]:
    """Returns the entries of a sentence-transformers folder's list of modules, if it has one."""
    listed = read_any_json(folder / MODULES) if (folder / MODULES).exists() else []
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise ModelFileError(f"{folder / MODULES} must hold a list of objects")
    return list(map(Settings, listed))


def module_kind(module: Settings) -> str:
    return module.text("type").rpartition(".")[2]


def module_folder(folder: Path, module: Settings) -> Path:
    return file_in(folder, Path(module.text("path", "")).name)


def input_files(folder: Path) -> list[Path]:
    """Returns every file that a conversion reads. The config and the weights must be present."""
    if not (folder / CONFIG).exists():
        hint = "; give the path of one GGUF file" if any(folder.glob("*.gguf")) else ""
        hint = "; it is an adapter, for LoRA.load" if any(folder.glob("adapter_*")) else hint
        raise ModelFileError(f"{folder} has no {CONFIG}{hint}")
    names = (*SMALL_FILES, *VOCABULARY_FILES, ADAPTER, WEIGHTS[1], WEIGHTS[3])
    paths = [folder / name for name in names]
    for inner in {folder / TEMPLATES, *(module_folder(folder, m) for m in modules(folder))}:
        paths += inner.glob("*") if inner != folder else []
    return sorted(path for path in paths if path.is_file()) + present_weight_files(folder)
