"""How each byte-level vocabulary cuts a text into words, as steps of `tokenizers`."""

from typing import Any, NamedTuple

Step = dict[str, Any]

NFC: Step = {"type": "NFC"}


def split(pattern: str) -> Step:
    """Returns the step that makes each match of a regular expression a word of its own."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _bytes(*, words: bool) -> Step:
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": words,
    }


def _digits(*, singly: bool) -> Step:
    return {"type": "Digits", "individual_digits": singly}


def _words(digits: str, marks: str = "") -> Step:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return split(
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|{digits}"
        rf"| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


class ByteLevel(NamedTuple):
    """The pre-tokenizer steps and the normalizers of one byte-level vocabulary."""

    steps: list[Step]
    whole_words: bool = False  # a word that is a token is taken without merging
    normalizers: tuple[Step, ...] = ()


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

# The keys are llama.cpp's names, which a file gives in `tokenizer.ggml.pre`.
PRE_TOKENIZERS = {
    "gpt-2": ByteLevel([_bytes(words=True)]),
    "olmo": ByteLevel([_bytes(words=True)], normalizers=(NFC,)),
    "smollm": ByteLevel([_digits(singly=True), _bytes(words=True)]),
    "llama-bpe": ByteLevel([_words(r"\p{N}{1,3}"), _bytes(words=False)], whole_words=True),
    "dbrx": ByteLevel([_words(r"\p{N}{1,3}"), _bytes(words=False)]),
    "gpt-4o": ByteLevel([split(_GPT_4O), _bytes(words=False)]),
    "tekken": ByteLevel([split(_TEKKEN), _bytes(words=False)], whole_words=True),
    "qwen2": ByteLevel([_words(r"\p{N}"), _bytes(words=False)], normalizers=(NFC,)),
    "qwen35": ByteLevel([_words(r"\p{N}", marks=r"\p{M}"), _bytes(words=False)]),
    "falcon": ByteLevel(
        [
            {"type": "Punctuation", "behavior": "Contiguous"},
            _bytes(words=True),
            _digits(singly=False),
            split("[0-9][0-9][0-9]"),
        ]
    ),
    # llama.cpp takes this for a file that names none.
    "default": ByteLevel(
        [
            split(r"[\p{P}$+<=>^~|]+"),
            _bytes(words=True),
            _digits(singly=False),
            split("[0-9][0-9][0-9]"),
        ]
    ),
    "deepseek-coder": ByteLevel(
        [
            *map(split, ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"]),
            _digits(singly=True),
            _bytes(words=False),
        ]
    ),
}
PRE_TOKENIZERS |= {
    alias: PRE_TOKENIZERS[name]
    for name, aliases in {
        "gpt-2": ("phi-2", "roberta-bpe", "gigachat", "mellum", "granite-docling"),
        "olmo": ("mpt", "modern-bert"),
        "smollm": ("starcoder", "refact"),
        "llama-bpe": ("llama3", "llama-v3", "smaug-bpe", "lfm2", "glm4", "falcon3", "falcon-h1"),
        "gpt-4o": ("llama4",),
        "tekken": ("pixtral",),
        "qwen2": ("deepseek-r1-qwen",),
    }.items()
    for alias in aliases
}
