"""The `tokenizers` pipeline that a vocabulary stands for. It never sees a special token."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.tokenizer import bpe
from llamacy.tokenizer.pre_tokenizers import PRE_TOKENIZERS, Step
from llamacy.tokenizer.vocabulary import SPACE, TokenType, Vocabulary


@contextmanager
def blaming_the_file(message: str) -> Iterator[None]:
    """`tokenizers` raises a bare Exception for bad data, or a panic that is not even that."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ModelFileError(f"{message}: {error}") from None


def _description(normalizers: Iterable[Step], steps: list[Step], model: Step) -> Step:
    return {
        "normalizer": {"type": "Sequence", "normalizers": list(normalizers)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": model,
    }


def _byte_level(vocabulary: Vocabulary) -> Step:
    name = vocabulary.settings.text("pre", "default")
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"the pre-tokenizer {name!r} is not supported; llamacy has {', '.join(PRE_TOKENIZERS)}"
        )
    known = PRE_TOKENIZERS[name]
    return _description(
        known.normalizers, known.steps, {"type": "BPE", "ignore_merges": known.whole_words}
    )


def _sentencepiece(vocabulary: Vocabulary) -> Step:
    unknown = next(iter(vocabulary.of_kind(TokenType.UNKNOWN)), None)
    model = {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "unk_token": unknown}
    return _description(
        [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}], [], model
    )


def _wordpiece(vocabulary: Vocabulary) -> Step:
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


def _metaspace(scheme: str) -> Step:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}


def check_charsmap(data: bytes) -> bytes:
    """`tokenizers` allocates what the first word says, and ends the process if it cannot."""
    if int.from_bytes(data[:4], "little") > len(data):
        raise ModelFileError("the tokenizer's map of characters is damaged")
    return data


def _unigram(vocabulary: Vocabulary) -> Step:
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


def build_pipeline(vocabulary: Vocabulary, *, literal: bool = False) -> Any:
    """Builds the pipeline. A `literal` one, for Unigram, neither tidies a text nor adds a space."""
    from tokenizers import Tokenizer, models

    with blaming_the_file("the vocabulary is inconsistent"):
        description = _DESCRIBERS[vocabulary.family](vocabulary)
        if literal:
            description = _description([], [_metaspace("never")], description["model"])
        # The model goes in as it is, which takes half the time that it takes as JSON.
        options = description["model"]
        pipeline = Tokenizer.from_str(json.dumps({**description, "model": _NO_MODEL}))
        if options["type"] == "BPE":
            options |= bpe.tables(vocabulary, options.get("ignore_merges", False))
        pipeline.model = getattr(models, options.pop("type"))(**options)
        return pipeline


def ids_of(pipeline: Any, text: str) -> list[int]:
    with blaming_the_file("the vocabulary is inconsistent"):
        return list(pipeline.encode(text).ids)
