"""Putting a folder's tokenizer together from its files, as transformers does."""

import base64
import json
import re
from typing import Any

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.formats.accounting import Ledger
from llamacy.formats.hf_folder import read_json, read_small_file
from llamacy.tokenizer import pipelines
from llamacy.tokenizer.pre_tokenizers import PRE_TOKENIZERS

_INERT_IN_CONFIG = "|".join(
    (
        # Where it came from.
        r"\w+_class|auto_map|backend|name_or_path|is_local|local_files_only|\w+_file|from_slow",
        r"vocab_size|init_inputs",
        # Padding, cutting, offsets and the tidying of decoded text.
        r"pad\w*|truncation_strategy|stride|(model_)?max_len(gth)?|model_input_names|trim_offsets",
        r"clean_up_tokenization_spaces\w*|spaces_between_special_tokens|errors",
        # tokenizer.json has what these did to it.
        r"add_(bos|eos)_token|add_prefix_space|legacy|extra_ids|sp_model_kwargs|do_basic_tokenize",
        r"use_default_system_prompt|do_lower_case|strip_accents|tokenize_chinese_chars",
        # Our callers choose whether special tokens are parsed, and we know the forms of replies.
        r"split_special_tokens|response_(schema|template)",
    )
)
_LISTS_OF_SPECIAL = ("additional", "extra", "model_specific")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer_config(ledger: Ledger) -> Settings:
    return ledger.read("tokenizer_config.json", _INERT_IN_CONFIG)


def _from_json(ledger: Ledger) -> Any:
    from tokenizers import Tokenizer

    # `tokenizers` reads these, and `hf_tokenizer` checks what it made of them.
    parts = (
        "version|truncation|padding|added_tokens|normalizer|pre_tokenizer|post_processor|decoder"
    )
    of_model = (
        r"model\.(type|vocab|merges|unk_token|unk_id|fuse_unk|byte_fallback|ignore_merges"
        r"|continuing_subword_prefix|end_of_word_suffix|max_input_chars_per_word)"
    )
    given = ledger.read("tokenizer.json", f"{parts}|{of_model}")
    given.section("model").ignore_values({"dropout": 0})
    text = json.dumps({key: each for key, each in given.values.items() if key in f"{parts}|model"})
    for start in re.findall(r'"precompiled_charsmap": "([A-Za-z0-9+/]{8}[^"]*)"', text):
        pipelines.check_charsmap(base64.b64decode(start[:8]).ljust(len(start)))
    return Tokenizer.from_str(text)


def _lines(ledger: Ledger, name: str) -> list[str]:
    text = read_small_file(ledger.folder / name).decode("utf-8-sig", "replace")
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")


def _from_wordpieces(ledger: Ledger, named: dict[str, str]) -> Any:
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    for role in ("unk", "cls", "sep", "pad", "mask"):
        named.setdefault(f"{role}_token", f"[{role.upper()}]")
    vocabulary = {token: index for index, token in enumerate(_lines(ledger, "vocab.txt"))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=named["unk_token"]))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    ends = [(named[role], vocabulary.get(named[role])) for role in ("sep_token", "cls_token")]
    if missing := [token for token, index in ends if index is None]:
        raise ModelFileError(f"vocab.txt has no {missing[0]}")
    tokenizer.post_processor = processors.BertProcessing(*ends)  # type: ignore[arg-type]
    return tokenizer


def _from_merges(ledger: Ledger, named: dict[str, str], model_type: str) -> Any:
    from tokenizers import Tokenizer, processors

    options = read_tokenizer_config(ledger)
    kind = options.text("tokenizer_class", model_type).lower()
    kind = re.sub("tokenizer(fast)?$|_", "", kind)
    names = {"gpt2": "gpt-2", "roberta": "gpt-2", "gptneox": "olmo", "qwen2": "qwen2"}
    if kind not in names:
        raise UnsupportedError(f"a {kind} tokenizer needs its tokenizer.json")
    vocabulary, steps = read_json(ledger.folder / "vocab.json"), PRE_TOKENIZERS[names[kind]]
    merges = [line for line in _lines(ledger, "merges.txt") if not line.startswith("#version")]
    description: dict[str, Any] = {
        "normalizer": {"type": "Sequence", "normalizers": steps.normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps.steps},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list(filter(None, merges))},
    }
    usual = {"bos": "<|endoftext|>", "eos": "<|endoftext|>"}
    if kind == "roberta":
        usual = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
        cls, sep = ([token, vocabulary.get(token)] for token in ("<s>", "</s>"))
        description["post_processor"] = {"type": "BertProcessing", "cls": cls, "sep": sep}
    for role, token in usual.items():
        named.setdefault(f"{role}_token", token)
    tokenizer = Tokenizer.from_str(json.dumps(description))
    added = {end: named[f"{end}_token"] for end in usual if options.flag(f"add_{end}_token", False)}
    if added and kind != "roberta":
        template = ["bos"] * ("bos" in added) + ["$A"] + ["eos"] * ("eos" in added)
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[added.get(part, part) for part in template],
            special_tokens=[(token, vocabulary.get(token)) for token in set(added.values())],
        )
    return tokenizer


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _special_tokens(ledger: Ledger) -> tuple[dict[str, str], list[str]]:
    """Returns the special tokens that have names, such as "eos_token", and the others."""
    named: dict[str, Any] = {}
    others: list[Any] = []
    for file in (ledger.read("special_tokens_map.json"), read_tokenizer_config(ledger)):
        named |= {key: file.raw(key) for key in file.values if re.fullmatch(r"\w+_token", key)}
        for kind in _LISTS_OF_SPECIAL:
            listed = file.raw(f"{kind}_special_tokens")
            named |= listed if isinstance(listed, dict) else {}
            others += listed if isinstance(listed, list) else []
    spelled = {key: _spelling(token) for key, token in named.items()}
    return (
        {key: token for key, token in spelled.items() if isinstance(token, str)},
        [token for token in map(_spelling, others) if isinstance(token, str)],
    )


def _add_listed_tokens(ledger: Ledger, tokenizer: Any, special: list[str]) -> None:
    """Adds the tokens that only the other files list."""
    from tokenizers import AddedToken

    numbered = read_json(ledger.folder / "added_tokens.json")
    listed: dict[str, Any] = {
        str(index): {"content": token, "special": token in special}
        for token, index in numbered.items()
    }
    listed |= read_tokenizer_config(ledger).section("added_tokens_decoder").read_all()
    by_id = [Settings(listed).section(key) for key in sorted(listed, key=lambda k: (len(k), k))]
    by_name = [Settings({"content": token, "special": True}) for token in special]
    have = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    new = []
    for entry in by_id + by_name:
        if (content := entry.text("content")) not in have:
            have.add(content)
            flags = {flag: entry.flag(flag, False) for flag in _FLAGS if flag in entry}
            new.append(AddedToken(content, **{"normalized": not flags.get("special"), **flags}))
    tokenizer.add_tokens(new)


def _apply_options(tokenizer: Any, options: Settings) -> None:
    """Applies the settings of tokenizer_config.json that transformers lays over tokenizer.json."""
    if type(normalizer := tokenizer.normalizer).__name__ == "BertNormalizer":
        for theirs, ours in (
            ("do_lower_case", "lowercase"),
            ("strip_accents", "strip_accents"),
            ("tokenize_chinese_chars", "handle_chinese_chars"),
        ):
            if theirs in options:
                setattr(normalizer, ours, options.flag(theirs, False))
    options.ignore_values({"truncation_side": "right", "never_split": []})


def load_tokenizer(ledger: Ledger, config: Settings) -> tuple[Any, dict[str, str]] | None:
    """Returns a folder's `tokenizers.Tokenizer` and its named special tokens, if it has one."""
    present = {path.name for path in ledger.folder.iterdir()}
    if (
        not present & {"tokenizer.json", "vocab.txt"}
        and not {"vocab.json", "merges.txt"} <= present
    ):
        return None
    named, others = _special_tokens(ledger)
    with pipelines.as_model_file_error(f"{ledger.folder} has what is not a valid tokenizer"):
        if "tokenizer.json" in present:
            tokenizer = _from_json(ledger)
        elif "vocab.txt" in present:
            tokenizer = _from_wordpieces(ledger, named)
        else:
            tokenizer = _from_merges(ledger, named, config.text("model_type"))
        _apply_options(tokenizer, read_tokenizer_config(ledger))
        _add_listed_tokens(ledger, tokenizer, [*named.values(), *others])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, named
