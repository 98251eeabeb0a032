"""Matching the normalizer and pre-tokenizer of a tokenizer.json to GGUF's settings for them."""

import base64
import json
from typing import Any

from llamacy.errors import UnsupportedError
from llamacy.tokenizer.pre_tokenizers import NFC, PRE_TOKENIZERS, ByteLevel, Step, split
from llamacy.tokenizer.vocabulary import SPACE


def _steps(stage: Step | None) -> list[Step]:
    """Flattens a normalizer or a pre-tokenizer into steps, in a form that can be compared."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        inner = stage.get("pretokenizers") or stage.get("normalizers") or []
        return [step for each in inner for step in _steps(each)]
    # When a pattern's matches cover any text, keeping only the matches equals isolating them.
    inverted = (stage.get("behavior"), stage.get("invert")) == ("Removed", True)
    if inverted and stage["pattern"].get("Regex", "").endswith(r"|\s+"):
        return [split(stage["pattern"]["Regex"])]
    # Offsets do not affect ids.
    return [{**stage, "trim_offsets": True} if "trim_offsets" in stage else stage]


def byte_level_settings(description: dict[str, Any]) -> dict[str, Any]:
    """Returns the metadata that names a byte-level tokenizer.json's steps."""
    found = ByteLevel(
        _steps(description["pre_tokenizer"]),
        description["model"]["ignore_merges"],
        tuple(_steps(description["normalizer"])),
    )
    alike = {
        name: known
        for name, known in PRE_TOKENIZERS.items()
        if known.steps == found.steps and found.normalizers in (known.normalizers, (NFC,))
    }
    if not alike:
        raise UnsupportedError(
            f"the normalizer {json.dumps(found.normalizers)} with the pre-tokenizer "
            f"{json.dumps(found.steps)} is none of {', '.join(PRE_TOKENIZERS)}"
        )
    name = next((name for name, known in alike.items() if known == found), next(iter(alike)))
    settings: dict[str, Any] = {"ggml.pre": name}
    if found.normalizers != alike[name].normalizers:
        settings["ggml.normalizer.nfc"] = True
    if found.whole_words != alike[name].whole_words:
        settings["llamacy.whole_words"] = found.whole_words
    return settings


def space_prefix_scheme(description: dict[str, Any]) -> str:
    """Returns when a SentencePiece tokenizer.json puts a space before a text.

    It is "sentencepiece", "first", "always" or "never", which `Codec._prefixed` explains.
    """
    steps = _steps(description["normalizer"]) + _steps(description["pre_tokenizer"])
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    if steps == [{"type": "Prepend", "prepend": SPACE}, replace]:
        return "sentencepiece"
    # Gemma's tokenizer then splits at spaces, which does nothing once they are all replaced.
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
    """Returns a Unigram tokenizer.json's charsmap, and whether it puts a space before each word."""
    charsmap, prefixed = b"", None
    for step in _steps(description["normalizer"]) + _steps(description["pre_tokenizer"]):
        collapses_spaces = step.get("pattern") == {"Regex": " {2,}"}
        trims = collapses_spaces or step["type"] in ("Strip", "WhitespaceSplit")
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
