"""A Hugging Face folder's tokenizer, as GGUF metadata."""

import json
import re
from typing import Any

import numpy as np

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats import hf_pipelines
from llamacy.formats.accounting import Ledger
from llamacy.formats.generation_config import read_generation_config
from llamacy.formats.hf_folder import TEMPLATES, read_small_file
from llamacy.formats.hf_tokenizer_files import load_tokenizer, read_tokenizer_config
from llamacy.tokenizer.vocabulary import FAMILIES, SPACE, AddedFlags, TokenType

# GGUF's name for each special token, by Hugging Face's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Encoders begin and end a text with these.
_ENCODER_ROLES = {"cls": "bos", "sep": "eos"}


def _wordpiece(description: dict[str, Any]) -> dict[str, Any]:
    model, normalizer = description["model"], description["normalizer"] or {}
    found = (
        description["pre_tokenizer"],
        *(normalizer.get(key) for key in ("type", "clean_text", "handle_chinese_chars")),
        *(model[key] for key in ("continuing_subword_prefix", "max_input_chars_per_word")),
    )
    if found != ({"type": "BertPreTokenizer"}, "BertNormalizer", True, True, "##", 100):
        raise UnsupportedError(f"the WordPiece settings {found} are not BERT's")
    lowercase, strip_accents = normalizer["lowercase"], normalizer["strip_accents"]
    return {
        "ggml.model": "bert",
        "ggml.pre": "default",
        "ggml.normalizer.lowercase": lowercase,
        "ggml.normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
    }


def _unigram(description: dict[str, Any], n_vocab: int) -> dict[str, Any]:
    charsmap, prefixed = hf_pipelines.unigram_settings(description)
    scores = [score for _, score in description["model"]["vocab"]]
    return {
        "ggml.model": "t5",
        "ggml.pre": "default",
        "ggml.scores": np.array(scores + [0] * (n_vocab - len(scores)), np.float32),
        "ggml.precompiled_charsmap": np.frombuffer(charsmap, np.uint8),
        "ggml.add_space_prefix": prefixed,
        "ggml.remove_extra_whitespaces": True,
    }


def _family_metadata(description: dict[str, Any], n_vocab: int) -> dict[str, Any]:
    model = description["model"]
    if model["type"] == "WordPiece":
        return _wordpiece(description)
    if model["type"] == "Unigram":
        return _unigram(description, n_vocab)
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise UnsupportedError(
            f"this {model['type']} tokenizer is none of {', '.join(FAMILIES.values())}"
        )
    merges = [" ".join(pair) for pair in model["merges"]]
    if not model["byte_fallback"]:
        steps = hf_pipelines.byte_level_settings(description)
        return {"ggml.model": "gpt2", **steps, "ggml.merges": merges}
    scheme = hf_pipelines.space_prefix_scheme(description)
    return {
        "ggml.model": "llama",
        "ggml.pre": "default",
        "ggml.merges": merges,
        "ggml.add_space_prefix": scheme != "never",
        "llamacy.space_prefix": scheme,
    }


def _token_metadata(ledger: Ledger, description: dict[str, Any], n_vocab: int) -> dict[str, Any]:
    model, added = description["model"], description["added_tokens"]
    tokens = [f"[PAD{i}]" for i in range(n_vocab)]
    kinds = np.full(n_vocab, TokenType.UNUSED, np.int32)
    pieces, unknown = model["vocab"], model.get("unk_token")
    if model["type"] == "Unigram":
        unknown = None if model["unk_id"] is None else pieces[model["unk_id"]][0]
    numbered = (
        pieces.items() if isinstance(pieces, dict) else ((p, i) for i, (p, _) in enumerate(pieces))
    )

    def put(index: int, token: str, kind: TokenType) -> None:
        if index >= n_vocab:
            raise ModelFileError(f"token {token!r} has id {index}, but vocab_size is {n_vocab}")
        tokens[index], kinds[index] = token, TokenType.UNKNOWN if token == unknown else kind

    for token, index in numbered:
        if model["type"] == "WordPiece" and token != unknown:
            token = token[2:] if token.startswith("##") else SPACE + token
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token)
        put(index, token, TokenType.BYTE if is_byte else TokenType.NORMAL)
    for each in added:
        if each["id"] < n_vocab:
            kind = TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
            put(each["id"], each["content"], kind)
        # Gemma 3 lists an image token that its text models have no row for.
        elif each["content"] != "<image_soft_token>":
            ledger.note(f"the token {each['content']!r} (it has no embedding, so it stays text)")
    flags = {
        f"llamacy.{flag}_token_ids": np.array([each["id"] for each in added if each[flag]], "i4")
        for flag in AddedFlags._fields
    }
    return {"ggml.tokens": tokens, "ggml.token_type": kinds, "llamacy.lists_strips": True, **flags}


def _scores(description: dict[str, Any], n_vocab: int) -> Any:
    """Returns a score for each SentencePiece token, `[n_vocab]`: minus its first merge's rank.

    llama.cpp merges such tokens by their scores, and does not read the list of merges.
    """
    scores = np.full(n_vocab, -1e9, np.float32)
    vocabulary = description["model"]["vocab"]
    for rank, pair in reversed(list(enumerate(description["model"]["merges"]))):
        if (made := "".join(pair)) not in vocabulary:
            raise ModelFileError(f"a merge makes {made!r:.40}, which is not a token")
        scores[vocabulary[made]] = -rank
    return scores


def _special_ids(
    ledger: Ledger, tokenizer: Any, named: dict[str, str], config: Settings
) -> dict[str, Any]:
    def is_id(value: Any) -> bool:
        """Some files have -1, signed or unsigned, for none, or a token that has no embedding."""
        return type(value) is int and 0 <= value < config.integer("vocab_size")

    found: dict[str, Any] = {}
    wordpiece = type(tokenizer.model).__name__ == "WordPiece"
    for role, key in (_ROLES | _ENCODER_ROLES if wordpiece else _ROLES).items():
        token = named.get(f"{role}_token", f"[{role.upper()}]" if wordpiece else None)
        index = tokenizer.token_to_id(token) if token else None
        index = config.raw(f"{role}_token_id") if index is None else index
        if is_id(index):
            found[f"ggml.{key}_token_id"] = index
    if wordpiece and "ggml.eos_token_id" in found:
        found["ggml.seperator_token_id"] = found["ggml.eos_token_id"]
    eos_ids = {**config.values, **read_generation_config(ledger).values}.get("eos_token_id")
    eos_ids = [end for end in (eos_ids if isinstance(eos_ids, list) else [eos_ids]) if is_id(end)]
    # A chat template may use any of the names.
    others = {key: token for key, token in named.items() if key[:-6] not in _ROLES}
    found |= {f"llamacy.named.{key}": token for key, token in others.items()}
    return {**found, "llamacy.eos_token_ids": np.array(eos_ids, np.int32)}


def _added_bos_and_eos(tokenizer: Any, ids: dict[str, Any]) -> dict[str, Any]:
    """Returns the metadata that makes BOS and EOS the tokens that are really put around a text."""
    added = tokenizer.encode("a")
    marks = "".join(map(str, added.special_tokens_mask))
    if not (match := re.fullmatch("(1?)0+(1?)", marks)):
        raise UnsupportedError("the tokenizer adds more than a BOS and an EOS token around a text")
    found = {"ggml.add_bos_token": bool(match[1]), "ggml.add_eos_token": bool(match[2])}
    if match[1]:
        found["ggml.bos_token_id"] = added.ids[0]
    if match[2] and (named := ids.get("ggml.eos_token_id")) != added.ids[-1]:
        found["ggml.eos_token_id"] = added.ids[-1]
        if named is not None:
            found["ggml.eot_token_id"] = named
    return found


def _chat_templates(ledger: Ledger) -> dict[str, Any]:
    """Returns the templates as GGUF has them: the default one, and the others by name."""
    folder = ledger.folder
    given = ledger.read("chat_template.json").raw("chat_template")
    given = read_tokenizer_config(ledger).raw("chat_template") or given
    named = {"default": given}
    if isinstance(given, list):
        named = {str(x.get("name")): x.get("template") for x in given if isinstance(x, dict)}
    files = {path.stem: path for path in sorted(folder.glob(f"{TEMPLATES}/*.jinja"))}
    for name, path in (files | {"default": folder / "chat_template.jinja"}).items():
        if path.exists():
            named[name] = read_small_file(path).decode("utf-8-sig", "replace")
    texts = {name: text for name, text in named.items() if isinstance(text, str)}
    found: dict[str, Any] = {"chat_template": texts.pop("default")} if "default" in texts else {}
    found |= {f"chat_template.{name}": text for name, text in texts.items()}
    return found | {"chat_templates": list(texts)}


def _offset_trimming(processor: dict[str, Any]) -> dict[str, Any]:
    """Returns the metadata that says whether a token's offsets leave out its spaces."""
    for step in processor.get("processors", [processor]):
        if step.get("trim_offsets"):
            return {"llamacy.trim_offsets": "but first" if step["add_prefix_space"] else "all"}
    return {}


def tokenizer_metadata(ledger: Ledger, config: Settings) -> dict[str, Any]:
    """Returns a folder's tokenizer as GGUF metadata.

    That is empty if the folder has none. Its model then works only with token ids.
    """
    if not (loaded := load_tokenizer(ledger, config)):
        return {}
    tokenizer, named = loaded
    description = json.loads(tokenizer.to_str())  # with every default filled in
    n_vocab = config.integer("vocab_size", most=1 << 23)
    values = _family_metadata(description, n_vocab) | _token_metadata(ledger, description, n_vocab)
    if "type_vocab_size" in config:
        values["ggml.token_type_count"] = config.integer("type_vocab_size", least=0)
    if values["ggml.model"] == "llama":
        values["ggml.scores"] = _scores(description, n_vocab)
    elif values["ggml.model"] == "gpt2" and read_tokenizer_config(ledger).raw("add_prefix_space"):
        ledger.note("add_prefix_space in tokenizer_config.json")
    # transformers' class for GPT-NeoX replaces the file's post-processor by one that does not trim.
    if "GPTNeoX" not in str(read_tokenizer_config(ledger).values.get("tokenizer_class")):
        values |= _offset_trimming(description["post_processor"] or {})
    values |= _special_ids(ledger, tokenizer, named, config)
    values |= _added_bos_and_eos(tokenizer, values) | _chat_templates(ledger)
    return {f"tokenizer.{key}": value for key, value in values.items()}
