"""A checkpoint's head: a classifier of texts or of tokens, or what predicts masked tokens."""

import re

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.formats.accounting import Ledger
from llamacy.modeling.architecture import Architecture, Decoder
from llamacy.modeling.classifier import CLASSIFIER, LABELS, PROBLEMS
from llamacy.modeling.conversion import LazyTensors, Metadata

# The starts of the names of an encoder's tensors for masked tokens.
MASK_HEAD = ("mlm.", "output.")


def drop(tensors: LazyTensors, *starts: str) -> None:
    for name in [name for name in tensors if name.startswith(starts)]:
        del tensors[name]


def _labels(config: Settings, count: int) -> list[str]:
    names = config.section("id2label").read_all()
    if not names:
        return [f"LABEL_{index}" for index in range(count)]
    if names.keys() != set(map(str, range(count))):
        raise ModelFileError(f"id2label must name the classifier's outputs, 0 to {count - 1}")
    return [str(names[str(index)]).encode(errors="replace").decode() for index in range(count)]


def convert_classifier(
    ledger: Ledger, family: type[Architecture], tensors: LazyTensors, config: Settings
) -> Metadata:
    """Returns the metadata of any classifier, and leaves out a pooler that serves none."""
    kind = re.search(
        r"\w+For(TokenClassification|MultipleChoice)", str(config.raw("architectures"))
    )
    per_token, is_decoder = (
        bool(kind and kind[1] == "TokenClassification"),
        issubclass(family, Decoder),
    )
    if "cls.output.weight" in tensors:
        if kind and not per_token:
            ledger.note(f"the head of {kind[0]}")
        elif not (per_token or is_decoder or "cls.weight" in tensors):
            ledger.note("the head of a classifier that has no pooler")
        else:
            if per_token and "cls.norm.weight" not in tensors:
                drop(tensors, "cls.weight", "cls.bias")
            labels = _labels(config, tensors["cls.output.weight"].shape[0])
            return {f"{family.name}.{LABELS}": labels} | _options(config, per_token, is_decoder)
    drop(tensors, "cls.")
    return {}


def _options(config: Settings, per_token: bool, is_decoder: bool) -> Metadata:
    config.require("problem_type", *PROBLEMS)
    found: Metadata = {"per_token": True} if per_token else {}
    if "problem_type" in config:
        found["problem"] = config.text("problem_type")
    if is_decoder and "pad_token_id" in config:
        found["padding_id"] = config.integer("pad_token_id", least=-1)
    return {f"{CLASSIFIER}.{key}": value for key, value in found.items()}


def classifier_of_tokens(tensors: LazyTensors, tokens: list[int], architecture: str) -> Metadata:
    """Makes a classifier of the logits for yes and perhaps for no, as llama.cpp does."""
    head = tensors.get("output.weight") or tensors.get("token_embd.weight")
    if head is None or max(tokens) >= head.shape[0]:
        raise ModelFileError("the LogitScore module names a token that the model does not have")
    shape = (len(tokens), *head.shape[1:])
    tensors["cls.output.weight"] = head.changed(lambda values: values[tokens], shape)
    return {f"{architecture}.{LABELS}": ["yes", "no"][: len(tokens)]}
