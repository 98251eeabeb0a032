"""What a sentence-transformers folder adds to a model: pooling, Dense layers, prompts and sizes."""

from typing import Any, NamedTuple

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats import hf_folder
from llamacy.formats.accounting import Ledger
from llamacy.formats.hf_tokenizer_files import read_tokenizer_config
from llamacy.formats.hf_weights import stored_tensors
from llamacy.modeling.conversion import LazyTensor, LazyTensors
from llamacy.modeling.definition import DENSE_ACTIVATIONS

LENGTH_KEY = "tokenizer.llamacy.truncation_length"
# The keys under this are `dimensions`, `prompts.NAME`, `default_prompt`, `pools_prompt`, and for a
# reranker that has a chat template, `adds_generation_prompt`.
EMBEDDING = "llamacy.embedding"
USES_TEMPLATE = f"{EMBEDDING}.adds_generation_prompt"

# GGUF's `pooling_type`, by the folder's new and old spellings.
_POOLINGS = {"mean": 1, "mean_tokens": 1, "cls": 2, "cls_token": 2, "lasttoken": 3}
_ACTIVATIONS = {"Identity": "identity", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}


def _module_config(ledger: Ledger, module: Settings, inert: str, required: bool) -> Settings:
    name = hf_folder.module_folder(ledger.folder, module).name
    config = ledger.read(f"{name}/config.json", inert, required=required)
    for key in ("module_input_name", "module_output_name"):
        config.require(key, "sentence_embedding")
    return config


def _pooling(ledger: Ledger, module: Settings, architecture: str) -> dict[str, Any]:
    config = _module_config(ledger, module, "(word_)?embedding_dimension", True)
    old = [key for key in config.values if key.startswith("pooling_mode_") and config.raw(key)]
    modes = config.raw("pooling_mode") or [key.removeprefix("pooling_mode_") for key in old]
    modes = modes if isinstance(modes, list) else [modes]
    if len(modes) != 1 or str(modes[0]) not in _POOLINGS:
        raise UnsupportedError(
            f"the pooling {modes} is not supported; llamacy has mean, cls and lasttoken"
        )
    metadata: dict[str, Any] = {f"{architecture}.pooling_type": _POOLINGS[modes[0]]}
    if not config.flag("include_prompt", True):
        metadata[f"{EMBEDDING}.pools_prompt"] = False
    return metadata


def _dense(ledger: Ledger, module: Settings, index: int, tensors: LazyTensors) -> str:
    """Adds a Dense module's tensors, and returns the name of its activation."""
    config = _module_config(ledger, module, "(in|out)_features|bias", True)
    config.require("use_residual", False)
    activation = config.text("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation_function {activation} of a Dense is not supported")
    files = hf_folder.present_weight_files(hf_folder.module_folder(ledger.folder, module))
    for name, stored in stored_tensors(files).items():
        name = f"dense.{index}.{name.removeprefix('linear.')}"
        tensors[name] = LazyTensor(stored.type, stored.shape, stored.read)
    return _ACTIVATIONS[activation]


def _prompts_and_size(ledger: Ledger) -> dict[str, Any]:
    # `rerank` gives raw scores, whatever activation a cross-encoder names.
    inert = "__version__|similarity_fn_name|activation_fn"
    config = ledger.read("config_sentence_transformers.json", inert)
    config.require("model_type", "SentenceTransformer", "CrossEncoder")
    prompts = config.section("prompts")
    found: dict[str, Any] = {f"prompts.{name}": prompts.text(name, "") for name in prompts.values}
    if "default_prompt_name" in config:
        if (name := config.text("default_prompt_name")) not in prompts.values:
            raise UnsupportedError(f"the default_prompt_name {name!r} is not one of the prompts")
        found["default_prompt"] = prompts.text(name, "")
    if "truncate_dim" in config:
        found["dimensions"] = config.integer("truncate_dim")
    return {f"{EMBEDDING}.{key}": value for key, value in found.items()}


def _length(ledger: Ledger, is_reranker: bool) -> dict[str, Any]:
    options = ledger.read("sentence_bert_config.json", r"unpad_inputs|modality_config(\..*)?")
    found: dict[str, Any] = {}
    if "message" in options.section("modality_config").values:
        if not is_reranker:
            raise UnsupportedError(
                "the modality_config of sentence_bert_config.json puts each text through the chat "
                "template, which llamacy's embed() does not"
            )
        for_template = options.section("processing_kwargs").section("chat_template")
        found[USES_TEMPLATE] = for_template.flag("add_generation_prompt", False)
    tasks = ("feature-extraction", "sequence-classification", "text-generation")
    options.require("transformer_task", *tasks)
    options.require("module_output_name", "token_embeddings", "scores", "causal_logits")
    options.ignore_values({"processing_kwargs": {}})
    tokenizer = read_tokenizer_config(ledger)
    options.require("do_lower_case", False, bool(tokenizer.values.get("do_lower_case")))
    length = options.raw("max_seq_length") or tokenizer.raw("model_max_length")
    return found | ({LENGTH_KEY: length} if type(length) is int and 0 < length < 2**31 else {})


def _scored_tokens(ledger: Ledger, module: Settings) -> list[int]:
    """Returns the token whose logit is a reranker's score, and any whose logit is taken off."""
    name = hf_folder.module_folder(ledger.folder, module).name
    config = ledger.read(f"{name}/config.json", required=True)
    config.require("module_input_name", "causal_logits")
    keys = ["true_token_id"] + ["false_token_id"] * ("false_token_id" in config)
    return [config.integer(key, least=0) for key in keys]


class SentenceParts(NamedTuple):
    metadata: dict[str, Any]
    tensors: LazyTensors
    scored_tokens: list[int]


def sentence_parts(ledger: Ledger, architecture: str) -> SentenceParts:
    """Returns what a folder's modules add to its GGUF file, if it has modules.json."""
    if not (ledger.folder / hf_folder.MODULES).exists():
        return SentenceParts({}, {}, [])
    metadata: dict[str, Any] = {}
    tensors: LazyTensors = {}
    activations: list[str] = []
    kinds: list[str] = []
    scored_tokens: list[int] = []
    for index, module in enumerate(hf_folder.modules(ledger.folder)):
        ledger.track(f"module {index} of {hf_folder.MODULES}", module, "idx|name|path")
        kind = hf_folder.module_kind(module)
        if kind == "Pooling":
            metadata |= _pooling(ledger, module, architecture)
        elif kind == "Dense" and "Pooling" in kinds and "Normalize" not in kinds:
            activations.append(_dense(ledger, module, len(activations), tensors))
        elif kind == "LogitScore" and kinds == ["Transformer"]:
            scored_tokens = _scored_tokens(ledger, module)
        elif kind == "Normalize" and module.text("path", ""):
            _module_config(ledger, module, "", False)
        elif kind not in ("Transformer", "Normalize"):
            raise UnsupportedError(
                f"the sentence-transformers module {kind} is not supported here; "
                "llamacy has Transformer, Pooling, Dense and Normalize, in that order, "
                "or Transformer and LogitScore"
            )
        kinds.append(kind)
    if any(len(tensor.shape) not in (1, 2) or 0 in tensor.shape for tensor in tensors.values()):
        raise ModelFileError("a Dense module must have a matrix, and perhaps a vector")
    if activations:
        metadata[DENSE_ACTIVATIONS] = activations
    metadata |= _prompts_and_size(ledger) | _length(ledger, "Pooling" not in kinds)
    return SentenceParts(metadata, tensors, scored_tokens)
