"""Turning the items of a dataset into token ids and their targets."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from llamacy._support import arguments
from llamacy._support.arguments import Ids
from llamacy.chat.messages import Messages
from llamacy.engine.prefix_tree import common_prefix_length
from llamacy.errors import ContextFullError
from llamacy.model import Model
from llamacy.tasks.inputs import is_single, prepare_all, token_ids
from llamacy.tokenizer import Tokenizer

IGNORED = -100


class Example(NamedTuple):
    """One item to train on, as two arrays of shape `[n_tokens]`.

    `targets` is the labels shifted by one: the token that should follow each token, or IGNORED.
    """

    tokens: Ids
    targets: Ids

    @property
    def n_targets(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


def _content_span(
    tokenizer: Tokenizer, messages: Messages, index: int, tokens: Ids
) -> tuple[int, int]:
    """Returns the range of `tokens` that holds the content of message `index`.

    It encodes the chat again with other content in that message, and sees which tokens differ.
    """
    message = messages[index]
    probe = {**message, "content": "?" if message.get("content") == "‽" else "‽"}
    # Some templates write a tool call in place of the content, so the second try drops it.
    for changed in (probe, {key: value for key, value in probe.items() if key != "tool_calls"}):
        other = tokenizer.encode_chat(
            [*messages[:index], changed, *messages[index + 1 :]], add_generation_prompt=False
        )
        if not np.array_equal(other, tokens):
            break
    start = common_prefix_length(tokens, other)
    common_suffix_length = common_prefix_length(tokens[start:][::-1], other[start:][::-1])
    return start, len(tokens) - common_suffix_length


def _chat_labels(tokenizer: Tokenizer, messages: Messages, tokens: Ids) -> Ids:
    """Labels each assistant turn, from the end of its generation prompt through its end token."""
    labels, is_eos = np.full_like(tokens, IGNORED), np.isin(tokens, list(tokenizer.eos_ids))
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        start, end = _content_span(tokenizer, messages, index, tokens)
        # Some templates open a past turn differently from a new one, so the prompt may not match.
        prompt = tokenizer.encode_chat(messages[:index]) if index else tokens[:start]
        if (
            len(prompt) == common_prefix_length(prompt, tokens)
            and not is_eos[len(prompt) : start].any()
        ):
            start = len(prompt)
        last = index + 1 == len(messages)
        limit = len(tokens) if last else _content_span(tokenizer, messages, index + 1, tokens)[0]
        if is_eos[start:limit].any():
            end = start + int(np.argmax(is_eos[start:limit])) + 1
        labels[start:end] = tokens[start:end]
    return labels


def _checked_labels(labels: Any, n_tokens: int, n_vocab: int) -> Ids:
    given = np.asarray(labels)
    if given.shape != (n_tokens,):
        raise ValueError(f"there are {n_tokens} tokens, but the labels have shape {given.shape}")
    ignored = given == IGNORED
    ids = arguments.ids("labels other than -100", np.where(ignored, 0, given), n_vocab - 1)
    return np.where(ignored, IGNORED, ids).astype(np.int32)


def _is_pair(item: Any) -> bool:
    """Returns whether an item of a dataset is `(tokens, labels)`."""
    return (
        isinstance(item, tuple | list)
        and len(item) == 2
        and not isinstance(item[1], str | Mapping)
        and np.ndim(item[1]) > 0
    )


def _is_single_pair(value: Any) -> bool:
    """Returns whether a whole batch or dataset is one `(tokens, labels)` pair.

    Only a tuple can be, since a list of two is two items.
    """
    two = isinstance(value, tuple) and len(value) == 2 and is_single(value[1])
    return two and _is_pair(value) and not isinstance(next(iter(value[1]), None), Mapping)


def _example(model: Model, n_ctx: int, item: Any) -> Example:
    if _is_pair(item):
        tokens = token_ids(model, item[0])
        labels = _checked_labels(item[1], len(tokens), model.n_vocab)
    elif isinstance(item, Sequence) and item and isinstance(item[0], Mapping):
        tokens = model.tokenizer.encode_chat(item, add_generation_prompt=False)
        labels = _chat_labels(model.tokenizer, item, tokens)
    else:
        labels = tokens = token_ids(model, item)
    if len(tokens) > n_ctx:
        raise ContextFullError(
            f"it has {len(tokens)} tokens, and n_ctx is {n_ctx}", len(tokens), n_ctx
        )
    (labelled,) = np.nonzero(labels[1:] != IGNORED)
    if not len(labelled):
        raise ValueError(
            "it has nothing to learn: no label after the first token, or no assistant turn"
        )
    # Tokens after the last label cannot affect the loss, so they are dropped.
    end = labelled[-1] + 1
    return Example(tokens[:end], labels[1 : end + 1])


def dataset_examples(model: Model, n_ctx: int, dataset: Iterable[Any]) -> list[Example]:
    """Checks every item of a dataset, and returns its examples. An error names a bad index."""
    if is_single(dataset) or _is_single_pair(dataset):
        raise TypeError(
            "a dataset is a list of texts, chats, lists of ids or (ids, labels) pairs; "
            "put a single one in a list, and take rows' texts or messages out of their dicts"
        )
    examples = prepare_all(dataset, lambda item: _example(model, n_ctx, item), "item")
    if not examples:
        raise ValueError("the dataset is empty")
    return examples


def batch_examples(model: Model, n_ctx: int, tokens: Any, labels: Any) -> list[Example]:
    """Returns the examples for the `tokens` and `labels` of `Trainer.step`: one input or many."""
    if is_single(tokens) or (labels is None and _is_single_pair(tokens)):
        return [_example(model, n_ctx, tokens if labels is None else (tokens, _label_list(labels)))]
    if labels is not None:
        tokens, labels = list(tokens), _label_list(labels)
        if len(tokens) != len(labels):
            raise ValueError(f"there are {len(tokens)} inputs, and labels for {len(labels)}")
        tokens = [(one, _label_list(own)) for one, own in zip(tokens, labels, strict=True)]
    return dataset_examples(model, n_ctx, tokens)


def _label_list(labels: Any) -> list[Any]:
    if isinstance(labels, str | Mapping) or not isinstance(labels, Iterable):
        raise TypeError(f"labels must be token ids, not {type(labels).__name__}")
    return list(labels)


def pack_examples(examples: Iterable[Example], n_ctx: int) -> Iterator[list[Example]]:
    """Yields the examples in order, in groups that each fit in `n_ctx` tokens."""
    group: list[Example] = []
    room = n_ctx
    for example in examples:
        if len(example.tokens) > room:
            yield group
            group, room = [], n_ctx
        group.append(example)
        room -= len(example.tokens)
    yield group


def epoch_digest(examples: Iterable[Example], *settings: int) -> str:
    """Returns a hash of an epoch's examples and settings, by which a resumed epoch is recognised.

    Checkpoints store it, so what is hashed must not change.
    """
    hashed = hashlib.sha256(repr(settings).encode())
    for tokens, targets in examples:
        hashed.update(len(tokens).to_bytes(4, "little") + tokens.tobytes() + targets.tobytes())
    return hashed.hexdigest()
