"""Turning the items of a dataset into token ids and their targets."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids
from llamacy.chat.messages import Messages, is_message, prepare_chat
from llamacy.chat.options import ChatOptions
from llamacy.engine.prefix_tree import common_prefix_length
from llamacy.errors import ContextFullError
from llamacy.model import Model
from llamacy.tasks.inputs import chat_ids, is_chat, is_single, prepare_all, text_ids, token_ids
from llamacy.tokenizer import vocabulary_of
from llamacy.training.rows import ChatRow, TextRow, read_row

IGNORED = -100

# Encodes a chat, given whether to add the generation prompt.
_Encode: TypeAlias = Callable[[Messages, bool], Ids]


class Example(NamedTuple):
    """One item to train on. It had `n_given` tokens, of which the last may have been dropped."""

    tokens: Ids
    targets: Ids  # the labels shifted by one: the token that should follow each token, or IGNORED
    n_given: int
    weights: Floats | None = None  # on the loss of each label

    @property
    def n_targets(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


class ItemReader(NamedTuple):
    """What turning an item into an example depends on."""

    model: Model
    n_ctx: int
    parse_special: bool = False


def _content_span(encode: _Encode, messages: Messages, index: int, tokens: Ids) -> tuple[int, int]:
    """Returns the range of `tokens` that holds the content of message `index`.

    It encodes the chat again with other content in that message, and sees which tokens differ.
    """
    message = messages[index]
    probe = {**message, "content": "?" if message.get("content") == "‽" else "‽"}
    # Some templates write a tool call in place of the content, so the second try drops it.
    for changed in (probe, {key: value for key, value in probe.items() if key != "tool_calls"}):
        other = encode([*messages[:index], changed, *messages[index + 1 :]], False)
        if not np.array_equal(other, tokens):
            break
    start = common_prefix_length(tokens, other)
    common_suffix_length = common_prefix_length(tokens[start:][::-1], other[start:][::-1])
    return start, len(tokens) - common_suffix_length


def _labelled_chat(model: Model, row: ChatRow, parse_special: bool) -> tuple[Ids, Ids]:
    """Labels each assistant turn, from the end of its generation prompt through its end token."""
    tokenizer, messages = model.tokenizer, prepare_chat(row.messages).plain

    def encode(messages: Messages, add_generation_prompt: bool) -> Ids:
        options = ChatOptions(add_generation_prompt, parse_special=parse_special, tools=row.tools)
        return chat_ids(model, messages, options)

    tokens = encode(messages, False)
    labels, is_eos = np.full_like(tokens, IGNORED), np.isin(tokens, list(tokenizer.eos_ids))
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index < row.first_learnt:
            continue
        start, end = _content_span(encode, messages, index, tokens)
        # Some templates open a past turn differently from a new one, so the prompt may not match.
        prompt = encode(messages[:index], True) if index else tokens[:start]
        if (
            len(prompt) == common_prefix_length(prompt, tokens)
            and not is_eos[len(prompt) : start].any()
        ):
            start = len(prompt)
        last = index + 1 == len(messages)
        limit = len(tokens) if last else _content_span(encode, messages, index + 1, tokens)[0]
        if is_eos[start:limit].any():
            end = start + int(np.argmax(is_eos[start:limit])) + 1
        labels[start:end] = tokens[start:end]
    return tokens, labels


def _labelled_text(model: Model, row: TextRow, parse_special: bool) -> tuple[Ids, Ids]:
    """The prompt has the ids that `generate` would give it, and the completion follows those."""
    vocabulary = vocabulary_of(model.tokenizer)
    end = min(vocabulary.eos_ids, default=None) if vocabulary.eos is None else vocabulary.eos
    if end is None:
        raise ValueError("the model has no end token to learn; give the text without a dict")
    tokens = token_ids(model, row.prompt or row.completion, parse_special=parse_special)
    tokens = tokens[:-1] if vocabulary.add_eos else tokens
    n_given = len(tokens) if row.prompt else 0
    if row.prompt:
        tokens = np.append(tokens, text_ids(model, row.completion, parse_special, continuing=True))
    tokens = np.append(tokens, [end] * (tokens[-1:].tolist() != [end])).astype(np.int32)
    return tokens, np.where(np.arange(len(tokens)) < n_given, np.int32(IGNORED), tokens)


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


def _labelled(model: Model, item: Any, parse_special: bool) -> tuple[Ids, Ids]:
    if isinstance(item, Mapping):
        row = read_row(item, "tokenizer.chat_template" in model.metadata)
        if isinstance(row, TextRow):
            return _labelled_text(model, row, parse_special)
        return _labelled_chat(model, row, parse_special)
    if is_chat(item):
        return _labelled_chat(model, ChatRow(list(item)), parse_special)
    if _is_pair(item):
        tokens = token_ids(model, item[0], parse_special=parse_special)
        return tokens, _checked_labels(item[1], len(tokens), model.n_vocab)
    tokens = token_ids(model, item, parse_special=parse_special)
    return tokens, tokens


def _is_one_item(value: Any) -> bool:
    """A list of dicts is one chat if they are messages, and otherwise many rows."""
    return is_single(value) and not (is_chat(value) and not is_message(value[0]))


def _example(reader: ItemReader, item: Any) -> Example:
    (tokens, labels), n_ctx = _labelled(reader.model, item, reader.parse_special), reader.n_ctx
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
    return Example(tokens[:end], labels[1 : end + 1], len(tokens))


def dataset_examples(reader: ItemReader, dataset: Iterable[Any]) -> list[Example]:
    """Checks every item of a dataset, and returns its examples. An error names a bad index."""
    if _is_one_item(dataset) or _is_single_pair(dataset):
        raise TypeError(
            "a dataset is a list of texts, chats, rows, lists of ids or (ids, labels) pairs; "
            "put a single one in a list"
        )
    items = iter(dataset) if isinstance(dataset, Sequence) else dataset
    examples = prepare_all(items, lambda item: _example(reader, item), "item")
    if not examples:
        raise ValueError("the dataset is empty")
    return examples


def is_one_item(tokens: Any, labels: Any) -> bool:
    """Says whether the `tokens` and `labels` of `Trainer.step` are one item, and not a batch."""
    return _is_one_item(tokens) or (labels is None and _is_single_pair(tokens))


def batch_examples(reader: ItemReader, tokens: Any, labels: Any) -> list[Example]:
    """Returns the examples for the `tokens` and `labels` of `Trainer.step`: one input or many."""
    if is_one_item(tokens, labels):
        return [_example(reader, tokens if labels is None else (tokens, _label_list(labels)))]
    if labels is not None:
        tokens, labels = list(tokens), _label_list(labels)
        if len(tokens) != len(labels):
            raise ValueError(f"there are {len(tokens)} inputs, and labels for {len(labels)}")
        tokens = [(one, _label_list(own)) for one, own in zip(tokens, labels, strict=True)]
    return dataset_examples(reader, tokens)


def _label_list(labels: Any) -> list[Any]:
    if isinstance(labels, str | Mapping) or not isinstance(labels, Iterable):
        raise TypeError(f"labels must be token ids, not {type(labels).__name__}")
    return list(labels)


def _weighted(example: Example, given: Any, name: str) -> Example:
    given = np.asarray(given)
    given = given.astype(np.float32) if given.dtype == np.bool_ else given
    weights = arguments.floats(name, given, (None,) if given.ndim else ())
    if weights.shape == (example.n_given,):
        weights = weights[1 + np.flatnonzero(example.targets != IGNORED)]
    if weights.size not in (1, example.n_targets):
        raise ValueError(
            f"{name} must be one number, or one for each of its {example.n_targets} labels or "
            f"{example.n_given} tokens; not {weights.size}"
        )
    return example._replace(weights=np.broadcast_to(weights, example.n_targets))


def with_weights(examples: list[Example], weights: Any, is_one: bool) -> list[Example]:
    """Gives the examples the `weights` of `Trainer.step`."""
    if weights is None:
        return examples
    if is_one:
        return [_weighted(examples[0], weights, "weights")]
    is_list = isinstance(weights, Sequence | Iterator) or np.ndim(weights) > 0
    if not is_list or len(weights := list(weights)) != len(examples):
        raise ValueError(
            f"weights must be a list with an entry for each of the {len(examples)} items"
        )
    pairs = enumerate(zip(examples, weights, strict=True))
    return [_weighted(example, own, f"the weight of item {i}") for i, (example, own) in pairs]


def label_weights(examples: Iterable[Example]) -> NDArray[np.float64]:
    """Returns the weight of each label of the examples, in order."""
    each = (np.ones(e.n_targets) if e.weights is None else e.weights for e in examples)
    return np.concatenate(list(each), dtype=np.float64)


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
    for tokens, targets, *_ in examples:
        hashed.update(len(tokens).to_bytes(4, "little") + tokens.tobytes() + targets.tobytes())
    return hashed.hexdigest()
