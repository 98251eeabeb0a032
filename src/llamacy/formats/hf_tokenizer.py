"""A Hugging Face folder's tokenizer, as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats.checkpoint import read_json
from llamacy.tokenizer import pipelines
from llamacy.tokenizer.vocabulary import TokenType

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def _normalised_description(path: Path) -> tuple[Any, dict[str, Any]]:
    """The tokenizer, and its description with every default spelled out."""
    from tokenizers import Tokenizer

    text = json.dumps(read_json(path, required=True))
    with pipelines.blaming_the_file(f"{path} is not a valid tokenizer"):
        tokenizer = Tokenizer.from_str(text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, json.loads(tokenizer.to_str())


def _family(description: dict[str, Any]) -> dict[str, Any]:
    model = description["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise UnsupportedError("llamacy converts byte-level and SentencePiece BPE tokenizers only")
    merges = [" ".join(pair) for pair in model["merges"]]
    if not model["byte_fallback"]:
        name = pipelines.byte_level_name(description)
        return {"ggml.model": "gpt2", "ggml.pre": name, "ggml.merges": merges}
    scheme = pipelines.space_prefix_scheme(description)
    return {
        "ggml.model": "llama",
        "ggml.pre": "default",
        "ggml.merges": merges,
        "ggml.add_space_prefix": scheme != "never",
        "llamacy.space_prefix": scheme,
    }


def _tokens(description: dict[str, Any], n_vocab: int) -> tuple[list[str], list[int]]:
    model = description["model"]
    tokens, kinds = [f"[PAD{i}]" for i in range(n_vocab)], [int(TokenType.UNUSED)] * n_vocab

    def put(index: int, token: str, kind: TokenType) -> None:
        if index >= n_vocab:
            raise ModelFileError(f"token {token!r} has id {index}, but vocab_size is {n_vocab}")
        tokens[index], kinds[index] = (
            token,
            TokenType.UNKNOWN if token == model["unk_token"] else kind,
        )

    for token, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token)
        put(index, token, TokenType.BYTE if is_byte else TokenType.NORMAL)
    for added in description["added_tokens"]:
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            raise UnsupportedError(f"the token {added['content']!r} takes in the text around it")
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        put(added["id"], added["content"], kind)
    return tokens, kinds


def _scores(description: dict[str, Any], n_vocab: int) -> Any:
    """llama.cpp merges SentencePiece tokens by score, so each gets its first merge's rank."""
    scores = np.full(n_vocab, -1e9, np.float32)
    vocabulary = description["model"]["vocab"]
    for rank, pair in reversed(list(enumerate(description["model"]["merges"]))):
        scores[vocabulary["".join(pair)]] = -rank
    return scores


def _special_ids(folder: Path, tokenizer: Any, options: dict[str, Any], config: Settings) -> Any:
    named = {**read_json(folder / "special_tokens_map.json"), **options}
    found: dict[str, Any] = {}
    for role, key in _ROLES.items():
        token = named.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        index = tokenizer.token_to_id(token) if isinstance(token, str) else None
        index = config.values.get(f"{role}_token_id") if index is None else index
        if type(index) is int and index >= 0:
            found[f"ggml.{key}_token_id"] = index
    ends = {**config.values, **read_json(folder / "generation_config.json")}.get("eos_token_id")
    ends = [end for end in (ends if isinstance(ends, list) else [ends]) if type(end) is int]
    return {**found, "llamacy.eos_token_ids": np.array(ends, np.int32)}


def _added_ends(tokenizer: Any, ids: dict[str, Any]) -> dict[str, Any]:
    bare, whole = (tokenizer.encode("a", add_special_tokens=flag).ids for flag in (False, True))
    bos, eos = ids.get("ggml.bos_token_id"), ids.get("ggml.eos_token_id")
    for before in ([], [bos]):
        for after in ([], [eos]):
            if whole == before + bare + after:
                return {"ggml.add_bos_token": bool(before), "ggml.add_eos_token": bool(after)}
    raise UnsupportedError("the tokenizer adds tokens other than BOS and EOS around a text")


def _chat_template(folder: Path, options: dict[str, Any]) -> dict[str, str]:
    template = options.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8", "replace")
    if isinstance(template, list):
        named = {
            each.get("name"): each.get("template") for each in template if isinstance(each, dict)
        }
        template = named.get("default")
    return {"chat_template": template} if isinstance(template, str) else {}


def tokenizer_metadata(folder: Path, config: Settings) -> dict[str, Any]:
    """Empty for a folder with no tokenizer, whose model can then only decode token ids."""
    if not (folder / "tokenizer.json").exists():
        return {}
    tokenizer, description = _normalised_description(folder / "tokenizer.json")
    options = read_json(folder / "tokenizer_config.json")
    n_vocab = config.integer("vocab_size", most=1 << 23)
    values = _family(description)
    values["ggml.tokens"], kinds = _tokens(description, n_vocab)
    values["ggml.token_type"] = np.array(kinds, np.int32)
    if values["ggml.model"] == "llama":
        values["ggml.scores"] = _scores(description, n_vocab)
    values |= _special_ids(folder, tokenizer, options, config)
    values |= _added_ends(tokenizer, values) | _chat_template(folder, options)
    return {f"tokenizer.{key}": value for key, value in values.items()}
