"""How each family of vocabulary turns a text into ids. A pipeline never sees a special token.

`tokenizers` normalises texts, cuts them into words, and has the WordPiece and Unigram models.
"""

import base64
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from llamacy._support.warn import warn
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.tokenizer.bpe import build_encoder
from llamacy.tokenizer.offsets import Span, spans_of_pieces
from llamacy.tokenizer.pre_tokenizers import NFC, PRE_TOKENIZERS, Step
from llamacy.tokenizer.vocabulary import SPACE, TokenType, Vocabulary


def _in_place(text: str) -> list[Span]:
    return [(index, index + 1) for index in range(len(text))]


class Pipeline(NamedTuple):
    """A text is normalised and then encoded. Some added tokens are found between the two.

    `spans` gives the range of each token that `encode` does, and `origins` the range in a text of
    each character that `normalize` makes of it.
    """

    encode: Callable[[str], list[int]]
    spans: Callable[[str], list[Span]]
    normalize: Callable[[str], str] = str
    origins: Callable[[str], list[Span]] = _in_place


_INCONSISTENT = "the vocabulary is inconsistent"


@contextmanager
def as_model_file_error(message: str) -> Iterator[None]:
    """Raises ModelFileError, with `message`, when `tokenizers` fails on bad data in the block.

    That library raises a bare Exception, or a Rust panic, which derives only from BaseException.
    """
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ModelFileError(f"{message}: {error}") from None


def _library_tokenizer(normalizers: Iterable[Step], steps: list[Step]) -> Any:
    """Returns a `tokenizers.Tokenizer` that has these steps and an empty model."""
    from tokenizers import Tokenizer

    description = {
        "normalizer": {"type": "Sequence", "normalizers": list(normalizers)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    with as_model_file_error(_INCONSISTENT):
        return Tokenizer.from_str(json.dumps(description))


def _with_normalizer(pipeline: Pipeline, steps: Sequence[Step]) -> Pipeline:
    if not steps:
        return pipeline
    from tokenizers import PreTokenizedString

    by_character = {"type": "Split", "pattern": {"Regex": r"[\s\S]"}, "behavior": "Isolated"}
    library = _library_tokenizer(steps, [by_character | {"invert": False}])
    normalizer = library.normalizer

    def normalize(text: str) -> str:
        with as_model_file_error(_INCONSISTENT):
            return str(normalizer.normalize_str(text))

    def origins(text: str) -> list[Span]:
        characters = PreTokenizedString(text)
        with as_model_file_error(_INCONSISTENT):
            characters.normalize(normalizer.normalize)
            library.pre_tokenizer.pre_tokenize(characters)
        return [span for _, span, _ in characters.get_splits("original", "char")]

    return pipeline._replace(normalize=normalize, origins=origins)


def _library_pipeline(normalizers: Sequence[Step], steps: list[Step], model: Step) -> Pipeline:
    from tokenizers import models

    tokenizer = _library_tokenizer([], steps)
    with as_model_file_error(_INCONSISTENT):
        # Constructing the model directly takes half the time of passing it as JSON.
        tokenizer.model = getattr(models, model.pop("type"))(**model)

    def encode(text: str) -> list[int]:
        with as_model_file_error(_INCONSISTENT):
            return list(tokenizer.encode(text).ids)

    def spans(text: str) -> list[Span]:
        return list(tokenizer.encode(text).offsets)

    return _with_normalizer(Pipeline(encode, spans), normalizers)


def _byte_level(vocabulary: Vocabulary) -> Pipeline:
    from tokenizers import PreTokenizedString

    name = vocabulary.settings.text("pre", "default")
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"the pre-tokenizer {name!r} is not supported; llamacy has {', '.join(PRE_TOKENIZERS)}"
        )
    if name == "default":
        warn("the file's tokenizer.ggml.pre names no pre-tokenizer, so its ids may be a little off")
    known = PRE_TOKENIZERS[name]
    composes = vocabulary.settings.flag("normalizer.nfc", False)
    steps = _library_tokenizer([], known.steps)
    whole_words = vocabulary.llamacy_settings.flag("whole_words", known.whole_words)
    encoder = build_encoder(vocabulary, whole_words=whole_words)
    # Most of any text is a few thousand short words, so their ids are worth caching.
    cached = functools.lru_cache(1 << 14)(encoder.encode)

    def encode_word(word: str) -> list[int]:
        return cached(word) if len(word) < 64 else encoder.encode(word)

    def encode(text: str) -> list[int]:
        words = PreTokenizedString(text)
        steps.pre_tokenizer.pre_tokenize(words)
        ids: list[int] = []
        # The offsets go unused, so this asks for the kind that is cheapest to compute.
        for word, _, _ in words.get_splits("normalized", "byte"):
            ids += encode_word(word)
        return ids

    def spans(text: str) -> list[Span]:
        words = PreTokenizedString(text)
        steps.pre_tokenizer.pre_tokenize(words)
        found: list[Span] = []
        for word, (start, end), _ in words.get_splits("original", "char"):
            # A word is spelled with a letter for each byte, and so are its tokens.
            character_at = [i for i in range(start, end) for _ in text[i].encode()]
            lengths = (len(vocabulary.tokens[token]) for token in encode_word(word))
            for first, last in pairwise(accumulate(lengths, initial=0)):
                found.append((character_at[first], character_at[last - 1] + 1))
        return found

    return _with_normalizer(Pipeline(encode, spans), [NFC] if composes else known.normalizers)


def _sentencepiece(vocabulary: Vocabulary) -> Pipeline:
    encoder = build_encoder(vocabulary)
    return Pipeline(
        encoder.encode,
        lambda text: spans_of_pieces(vocabulary, text, encoder.encode(text)),
        lambda text: text.replace(" ", SPACE),
    )


def _wordpiece(vocabulary: Vocabulary) -> Pipeline:
    if vocabulary.unknown is None:
        raise ModelFileError("a WordPiece vocabulary needs an unknown token")
    unknown = vocabulary.tokens[vocabulary.unknown]
    pieces = vocabulary.of_kind(TokenType.NORMAL, TokenType.USER_DEFINED)
    # GGUF marks the pieces that start a word, where WordPiece marks those that continue one.
    respelled = {p[1:] if p.startswith(SPACE) else "##" + p: index for p, index in pieces.items()}
    # A word of the trained vocabulary that was also added is stored without its mark.
    n_trained = max(vocabulary.of_kind(TokenType.NORMAL).values(), default=0)
    respelled = {w: i for w, i in vocabulary.user_defined.items() if i < n_trained} | respelled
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
    return _library_pipeline([normalizer], [{"type": "BertPreTokenizer"}], model)


def _metaspace(scheme: str) -> Step:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}


def check_charsmap(data: bytes) -> bytes:
    """Checks the size that a precompiled charsmap states in its first four bytes, and returns it.

    `tokenizers` allocates that size unchecked, and aborts the process if the allocation fails.
    """
    if int.from_bytes(data[:4], "little") > len(data):
        raise ModelFileError("the tokenizer's map of characters is damaged")
    return data


def _unigram(vocabulary: Vocabulary, *, literal: bool = False) -> Pipeline:
    settings, normalizers = vocabulary.settings, []
    if "precompiled_charsmap" in settings:
        charsmap = check_charsmap(settings.numbers("precompiled_charsmap").tobytes())
        encoded = base64.b64encode(charsmap).decode()
        if charsmap:
            normalizers.append({"type": "Precompiled", "precompiled_charsmap": encoded})
    scores = settings.numbers("scores", len(vocabulary.tokens)).tolist()
    ordinary = (vocabulary.kinds == TokenType.NORMAL).tolist()
    # Tokens that are not ordinary get a leading space. No word holds one, so they never match.
    pieces = [
        (token, score) if usable else (f" {token}", 0.0)
        for token, score, usable in zip(vocabulary.tokens, scores, ordinary, strict=True)
    ]
    unknown = next(iter(vocabulary.of_kind(TokenType.UNKNOWN).values()), vocabulary.unknown)
    if unknown is None:
        raise ModelFileError("a Unigram vocabulary needs an unknown token")
    model = {"type": "Unigram", "vocab": pieces, "unk_id": unknown}
    if literal:
        return _library_pipeline([], [_metaspace("never")], model)
    scheme = "never" if vocabulary.space_prefix == "never" else "always"
    return _library_pipeline(normalizers, [{"type": "WhitespaceSplit"}, _metaspace(scheme)], model)


def build_pipeline(vocabulary: Vocabulary) -> Pipeline:
    """Returns what encodes a text in a vocabulary."""
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "bert": _wordpiece, "t5": _unigram}
    return builders[vocabulary.family](vocabulary)


def build_literal_unigram(vocabulary: Vocabulary) -> Pipeline:
    """Returns a Unigram pipeline that neither normalises a text nor puts a space before it."""
    return _unigram(vocabulary, literal=True)
