"""What a sentence-transformers folder adds to a model: its pooling and truncation length."""

from pathlib import Path
from typing import Any

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats.hf_folder import file_in, read_any_json, read_json

LENGTH_KEY = "tokenizer.llamacy.truncation_length"

# GGUF's `pooling_type`, by the folder's new and old spellings.
_POOLINGS = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}


def _pooling_type(path: Path) -> int:
    config = read_json(path, required=True)
    old = [key.removeprefix("pooling_mode_") for key, on in config.items() if "mode_" in key and on]
    modes = config.get("pooling_mode", old)
    modes = modes if isinstance(modes, list) else [modes]
    if len(modes) != 1 or str(modes[0]) not in _POOLINGS:
        raise UnsupportedError(
            f"the pooling {modes} is not supported; llamacy has mean, cls and lasttoken"
        )
    return _POOLINGS[modes[0]]


def sentence_metadata(folder: Path, architecture: str) -> dict[str, Any]:
    """Returns a folder's pooling and truncation length as GGUF metadata, if it has modules.json."""
    if not (folder / "modules.json").exists():
        return {}
    modules = read_any_json(folder / "modules.json")
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise ModelFileError(f"{folder / 'modules.json'} must hold a list of objects")
    metadata = {}
    for module in map(Settings, modules):
        kind = module.text("type").rpartition(".")[2]
        if kind == "Pooling":
            path = file_in(folder, Path(module.text("path")).name) / "config.json"
            metadata[f"{architecture}.pooling_type"] = _pooling_type(path)
        elif kind not in ("Transformer", "Normalize"):
            raise UnsupportedError(
                f"the sentence-transformers module {kind} is not supported; "
                "llamacy has Transformer, Pooling and Normalize"
            )
    Settings(read_json(folder / "config_sentence_transformers.json")).require("default_prompt_name")
    options = Settings(read_json(folder / "sentence_bert_config.json"))
    tokenizer = read_json(folder / "tokenizer_config.json")
    options.require("do_lower_case", False, bool(tokenizer.get("do_lower_case")))
    length = options.raw("max_seq_length") or tokenizer.get("model_max_length")
    return metadata | ({LENGTH_KEY: length} if type(length) is int and 0 < length < 2**31 else {})
