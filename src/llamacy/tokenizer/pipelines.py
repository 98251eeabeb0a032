"""The `tokenizers` pipeline that a vocabulary stands for. It never sees a special token."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.tokenizer import bpe
from llamacy.tokenizer.vocabulary import SPACE, TokenType, Vocabulary

_Step = dict[str, Any]


def _split(pattern: str) -> _Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _bytes(*, words: bool) -> _Step:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": words,
    }


def _digits(*, singly: bool) -> _Step:
    return {"type": "Digits", "individual_digits": singly}


def _words(digits: str) -> _Step:
    return _split(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + digits + r"| ?[^\s\p{L}\p{N}]+"
        r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


class _ByteLevel(NamedTuple):
    steps: list[_Step]
    whole_words: bool = False  # a word that is a token is taken without merging
    normalizers: tuple[_Step, ...] = ()


_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT_4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}|"
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# By `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "gpt-2": _ByteLevel([_bytes(words=True)]),
    "smollm": _ByteLevel([_digits(singly=True), _bytes(words=True)]),
    "llama-bpe": _ByteLevel([_words(r"\p{N}{1,3}"), _bytes(words=False)], whole_words=True),
    "dbrx": _ByteLevel([_words(r"\p{N}{1,3}"), _bytes(words=False)]),
    "gpt-4o": _ByteLevel([_split(_GPT_4O), _bytes(words=False)]),
    "tekken": _ByteLevel([_split(_TEKKEN), _bytes(words=False)], whole_words=True),
    "qwen2": _ByteLevel([_words(r"\p{N}"), _bytes(words=False)], normalizers=({"type": "NFC"},)),
    "falcon": _ByteLevel(
        [
            {"type": "Punctuation", "behavior": "Contiguous"},
            _bytes(words=True),
            _digits(singly=False),
            _split("[0-9][0-9][0-9]"),
        ]
    ),
    "deepseek-coder": _ByteLevel(
        [
            *map(_split, ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"]),
            _digits(singly=True),
            _bytes(words=False),
        ]
    ),
}
PRE_TOKENIZERS |= {
    alias: PRE_TOKENIZERS[name]
    for name, aliases in {
        "gpt-2": ("phi-2", "roberta-bpe"),
        "smollm": ("starcoder", "refact"),
        "llama-bpe": ("llama3", "llama-v3", "smaug-bpe"),
        "tekken": ("pixtral",),
        "qwen2": ("deepseek-r1-qwen",),
    }.items()
    for alias in aliases
}


@contextmanager
def blaming_the_file(message: str) -> Iterator[None]:
    """`tokenizers` raises a bare Exception for bad data, or a panic that is not even that."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ModelFileError(f"{message}: {error}") from None


def _steps(stage: _Step | None) -> list[_Step]:
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        inner = stage.get("pretokenizers") or stage.get("normalizers") or []
        return [step for each in inner for step in _steps(each)]
    # To keep only a pattern's matches is to isolate them, where it matches all of any text.
    inverted = (stage.get("behavior"), stage.get("invert")) == ("Removed", True)
    if inverted and stage["pattern"].get("Regex", "").endswith(r"|\s+"):
        return [_split(stage["pattern"]["Regex"])]
    # Offsets do not affect ids.
    return [{**stage, "trim_offsets": True} if "trim_offsets" in stage else stage]


def byte_level_name(description: dict[str, Any]) -> str:
    """The table's name for a tokenizer.json's pipeline."""
    found = _ByteLevel(
        _steps(description["pre_tokenizer"]),
        description["model"]["ignore_merges"],
        tuple(_steps(description["normalizer"])),
    )
    for name, known in PRE_TOKENIZERS.items():
        if known == found:
            return name
    raise UnsupportedError(
        f"the pre-tokenizer {json.dumps(found.steps)} is none of {', '.join(PRE_TOKENIZERS)}"
    )


def space_prefix_scheme(description: dict[str, Any]) -> str:
    """Where a SentencePiece tokenizer.json puts a space before text; see Tokenizer._prefixed."""
    steps = _steps(description["normalizer"]) + _steps(description["pre_tokenizer"])
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    if steps == [{"type": "Prepend", "prepend": SPACE}, replace]:
        return "sentencepiece"
    # Gemma's goes on to split at spaces, of which none is left.
    at_spaces = {
        "type": "Split",
        "pattern": {"String": " "},
        "behavior": "MergedWithPrevious",
        "invert": False,
    }
    if steps in ([replace], [replace, at_spaces]):
        return "never"
    for scheme in ("first", "always", "never"):
        metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme}
        if steps == [{**metaspace, "split": False}]:
            return scheme
    raise UnsupportedError(f"the SentencePiece pipeline {json.dumps(steps)} is not supported")


def unigram_settings(description: dict[str, Any]) -> tuple[bytes, bool]:
    """A tokenizer.json's map of characters, and whether it puts a space before each word."""
    charsmap, prefixed = b"", None
    for step in _steps(description["normalizer"]) + _steps(description["pre_tokenizer"]):
        trims = step["type"] in ("Strip", "WhitespaceSplit") or step.get("pattern") == {
            "Regex": " {2,}"
        }
        if step["type"] == "Precompiled":
            charsmap = base64.b64decode(step["precompiled_charsmap"])
        elif step["type"] == "Metaspace" and step["replacement"] == SPACE:
            prefixed = step["prepend_scheme"] != "never"
        elif not trims:
            raise UnsupportedError(
                f"the step {json.dumps(step):.200} of a Unigram tokenizer is not supported"
            )
    if prefixed is None or description["model"].get("byte_fallback"):
        raise UnsupportedError("this Unigram tokenizer is not of T5's or XLM-RoBERTa's kind")
    return charsmap, prefixed


def _description(normalizers: Iterable[_Step], steps: list[_Step], model: _Step) -> _Step:
    return {
        "normalizer": {"type": "Sequence", "normalizers": list(normalizers)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": model,
    }


def _byte_level(vocabulary: Vocabulary) -> _Step:
    name = vocabulary.settings.text("pre", "default")
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"the pre-tokenizer {name!r} is not supported; llamacy has {', '.join(PRE_TOKENIZERS)}"
        )
    known = PRE_TOKENIZERS[name]
    return _description(
        known.normalizers, known.steps, {"type": "BPE", "ignore_merges": known.whole_words}
    )


def _sentencepiece(vocabulary: Vocabulary) -> _Step:
    unknown = next(iter(vocabulary.of_kind(TokenType.UNKNOWN)), None)
    model = {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "unk_token": unknown}
    return _description(
        [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}], [], model
    )


def _wordpiece(vocabulary: Vocabulary) -> _Step:
    if vocabulary.unknown is None:
        raise ModelFileError("a WordPiece vocabulary needs an unknown token")
    unknown = vocabulary.tokens[vocabulary.unknown]
    pieces = vocabulary.of_kind(TokenType.NORMAL, TokenType.USER_DEFINED)
    # GGUF marks the pieces that start a word, where WordPiece marks those that continue one.
    respelled = {p[1:] if p.startswith(SPACE) else "##" + p: index for p, index in pieces.items()}
    lowercase = vocabulary.settings.flag("normalizer.lowercase", True)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": lowercase,
        "strip_accents": vocabulary.settings.flag("normalizer.strip_accents", lowercase),
    }
    model = {
        "type": "WordPiece",
        "vocab": respelled | {unknown: vocabulary.unknown},
        "unk_token": unknown,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    return _description([normalizer], [{"type": "BertPreTokenizer"}], model)


def _metaspace(scheme: str) -> _Step:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}


def check_charsmap(data: bytes) -> bytes:
    """`tokenizers` allocates what the first word says, and ends the process if it cannot."""
    if int.from_bytes(data[:4], "little") > len(data):
        raise ModelFileError("the tokenizer's map of characters is damaged")
    return data


def _unigram(vocabulary: Vocabulary) -> _Step:
    settings, normalizers = vocabulary.settings, []
    if "precompiled_charsmap" in settings:
        charsmap = check_charsmap(settings.numbers("precompiled_charsmap").tobytes())
        encoded = base64.b64encode(charsmap).decode()
        normalizers += [{"type": "Precompiled", "precompiled_charsmap": encoded}] * bool(charsmap)
    scores = settings.numbers("scores", len(vocabulary.tokens)).tolist()
    ordinary = (vocabulary.kinds == TokenType.NORMAL).tolist()
    # No word holds a space, so the other tokens are never found.
    pieces = [
        (token, score) if usable else (f" {token}", 0.0)
        for token, score, usable in zip(vocabulary.tokens, scores, ordinary, strict=True)
    ]
    unknown = next(iter(vocabulary.of_kind(TokenType.UNKNOWN).values()), vocabulary.unknown)
    if unknown is None:
        raise ModelFileError("a Unigram vocabulary needs an unknown token")
    scheme = "always" if settings.flag("add_space_prefix", True) else "never"
    steps = [{"type": "WhitespaceSplit"}, _metaspace(scheme)]
    return _description(normalizers, steps, {"type": "Unigram", "vocab": pieces, "unk_id": unknown})


_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}
_DESCRIBERS = {"gpt2": _byte_level, "llama": _sentencepiece, "bert": _wordpiece, "t5": _unigram}


def _words_of(pipeline: Any, texts: Iterable[str]) -> set[str]:
    normalized = map(pipeline.normalizer.normalize_str, texts)
    return {
        word for text in normalized for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(text)
    }


def build_pipeline(
    vocabulary: Vocabulary, *, literal: bool = False, only_for: Iterable[str] | None = None
) -> Any:
    """A `literal` one, for a Unigram vocabulary, neither tidies a text nor adds a space to it.
    One that is `only_for` some texts leaves out the BPE tokens that cannot occur in them."""
    from tokenizers import Tokenizer, models

    with blaming_the_file("the vocabulary is inconsistent"):
        description = _DESCRIBERS[vocabulary.family](vocabulary)
        if literal:
            description = _description([], [_metaspace("never")], description["model"])
        # The model goes in as it is, which takes half the time that it takes as JSON.
        options = description["model"]
        pipeline = Tokenizer.from_str(json.dumps({**description, "model": _NO_MODEL}))
        if options["type"] == "BPE":
            words = None if only_for is None else _words_of(pipeline, only_for)
            options |= bpe.tables(vocabulary, words, options.get("ignore_merges", False))
        pipeline.model = getattr(models, options.pop("type"))(**options)
        return pipeline


def ids_of(pipeline: Any, text: str) -> list[int]:
    with blaming_the_file("the vocabulary is inconsistent"):
        return list(pipeline.encode(text).ids)
