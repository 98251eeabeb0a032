"""The input and the output of a decode call."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamacy._support import arguments
from llamacy._support.arguments import Floats, Ids, IdsLike

Mask: TypeAlias = NDArray[np.bool_]
OutputChoice: TypeAlias = str | Sequence[bool] | Mask


def _per_token(name: str, values: Any, n_tokens: int) -> Ids:
    array = arguments.ids(name, values)
    if len(array) != n_tokens:
        raise ValueError(f"{name} has {len(array)} entries for {n_tokens} tokens")
    return array


def _wanted(output: OutputChoice, seq_ids: Ids, one_sequence: bool) -> Mask:
    """Returns the mask, `[n_tokens]`, of the tokens that get an output."""
    if not isinstance(output, str):
        mask = np.array(output)
        if mask.dtype != np.bool_:
            raise TypeError(f"output must be 'last', 'all', 'none' or booleans, not {mask.dtype}")
        if mask.shape != seq_ids.shape:
            raise ValueError(f"the output mask has shape {mask.shape}, for {len(seq_ids)} tokens")
        return mask
    mask = np.zeros(len(seq_ids), np.bool_)
    if arguments.one_of("output", output, ("last", "all", "none")) == "all":
        mask.fill(True)
    elif output == "last":
        from_the_end = 0 if one_sequence else np.unique(seq_ids[::-1], return_index=True)[1]
        mask[-1 - from_the_end] = True
    return mask


class BatchArrays(NamedTuple):
    """The inside of a Batch. Each array has a row for each token."""

    seq_ids: Ids
    wanted: Mask
    tokens: Ids | None
    embeddings: Floats | None = None
    positions: Ids | None = None
    token_types: Ids | None = None
    checkpoints: Mask | None = None  # the tokens after which the sequence may later be cut
    adapter_hashes: NDArray[np.uint64] | None = None  # if the tokens' adapters differ
    drafts: Mask | None = None  # the tokens that are guesses, and may be taken back

    @classmethod
    def joining(cls, parts: Sequence[tuple[int, Ids, int]]) -> "BatchArrays":
        """Makes a batch from parts: a sequence id, its ids, and how many of the last are wanted.

        Generation calls this for each token, so it checks nothing. It joins the parts as bytes,
        which is the quickest way.
        """
        seq_ids = b"".join([i.to_bytes(4, "little") * len(ids) for i, ids, _ in parts])
        wanted = b"".join([bytes(len(ids) - count) + b"\1" * count for _, ids, count in parts])
        tokens = b"".join([ids.tobytes() for _, ids, _ in parts])
        return cls(
            np.frombuffer(seq_ids, np.int32),
            np.frombuffer(wanted, np.bool_),
            np.frombuffer(tokens, np.int32),
        )


class Batch:
    """Tokens for one call, of one sequence or many.

    Args:
        tokens: The token ids, `[n]`.
        embeddings: Vectors to use in place of `tokens`, `[n, n_embd]`.
        seq_id: The sequence that the tokens continue, or one for each token.
        pos: Each token's position, rising within a sequence. By default they continue it.
        token_types: Each token's segment, for a model such as BERT.
        output: The tokens that get logits: "last" (of each sequence), "all", "none" or a mask.
    """

    def __init__(
        self,
        tokens: IdsLike | None = None,
        *,
        embeddings: ArrayLike | None = None,
        seq_id: int | IdsLike = 0,
        pos: IdsLike | None = None,
        token_types: IdsLike | None = None,
        output: OutputChoice = "last",
    ) -> None:
        if (tokens is None) == (embeddings is None):
            raise TypeError("a batch takes either tokens or embeddings")
        ids = vectors = None
        if embeddings is None:
            n_tokens = len(ids := arguments.ids("token ids", tokens))
        else:
            n_tokens = len(vectors := arguments.floats("embeddings", embeddings, (None, None)))
        if n_tokens == 0:
            raise ValueError("the batch has no tokens")
        one_sequence = np.isscalar(seq_id)
        if one_sequence:
            seq_ids = np.empty(n_tokens, np.int32)
            seq_ids.fill(arguments.integer("seq_id", seq_id))
        else:
            seq_ids = _per_token("seq_id", seq_id, n_tokens)
        positions = None if pos is None else _per_token("pos", pos, n_tokens)
        types = None if token_types is None else _per_token("token_types", token_types, n_tokens)
        wanted = _wanted(output, seq_ids, one_sequence)
        self._arrays = BatchArrays(seq_ids, wanted, ids, vectors, positions, types)

    @classmethod
    def from_sequences(
        cls, sequences: Iterable[IdsLike], *, output: OutputChoice = "last"
    ) -> "Batch":
        """Returns one batch of several sequences, which get the ids 0, 1, 2 and so on.

        Args:
            sequences: The token ids of each sequence.
            output: The tokens that get logits, as in `Batch`. A mask covers all their tokens.
        """
        arrays = [arguments.ids(f"sequence {i}", ids) for i, ids in enumerate(sequences)]
        lengths = [len(array) for array in arrays]
        if 0 in lengths:
            raise ValueError(f"sequence {lengths.index(0)} has no tokens")
        if not arrays:
            raise ValueError("there are no sequences")
        seq_ids = np.repeat(np.arange(len(arrays)), lengths)
        return cls(np.concatenate(arrays), seq_id=seq_ids, output=output)

    def __len__(self) -> int:
        return len(self._arrays.seq_ids)

    # A pickle has the arrays under these names, so that it names no internal class.
    _PICKLED = ("_seq_ids", "_wanted", "_tokens", "_embeddings", "_positions", "_types")

    def __getstate__(self) -> dict[str, Any]:
        return dict(zip(self._PICKLED, self._arrays, strict=False))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._arrays = BatchArrays(*(state[name] for name in self._PICKLED))

    def __repr__(self) -> str:
        n_sequences, n_outputs = len(np.unique(self._arrays.seq_ids)), self._arrays.wanted.sum()
        return f"<llamacy Batch: {len(self)} tokens, {n_sequences} sequences, {n_outputs} outputs>"


def arrays_of(batch: Batch) -> BatchArrays:
    return batch._arrays  # noqa: SLF001


class Output:
    """The results of one call to `decode` or `encode`.

    It owns its arrays: later calls and `close()` leave them alone.

    Args:
        wanted: Which tokens of the batch have an output, `[n_tokens]`. It is read back as
            `indices`, and each other argument as the attribute of the same name.
        logits: A row for each wanted token, in batch order, `[n_wanted, n_vocab]`. From an encoder
            it has no columns.
        embeddings: Their final hidden states, `[n_wanted, n_embd]`; or None from a decoder without
            `output_embeddings`.
        pooled: Each sequence's pooled vector, by sequence id, if the context pools.
        activations: Each captured activation by name, with a row for each token.
    """

    def __init__(
        self,
        wanted: Mask,
        logits: Floats,
        embeddings: Floats | None,
        pooled: dict[int, Floats],
        activations: dict[str, Floats],
    ) -> None:
        self.logits = logits
        self.embeddings = embeddings
        self.pooled = pooled
        self.activations = activations
        self._wanted = wanted

    @property
    def indices(self) -> Ids:
        """The index in the batch of each token that has an output, `[n_wanted]`."""
        return np.flatnonzero(self._wanted).astype(np.int32)

    def _row(self, index: int) -> int:
        if not self._wanted[arguments.index(index, len(self._wanted))]:
            raise IndexError(f"the batch asked for no output at index {index}")
        return int(np.count_nonzero(self._wanted[:index]))

    def logits_at(self, index: int) -> Floats:
        """Returns the logits, `[n_vocab]`, of the token at `index` in the batch.

        A negative index counts from the end. A token that has no output raises IndexError.
        """
        if not self.logits.shape[1]:
            raise ValueError("an encoder gives no logits, only embeddings")
        row: Floats = self.logits[self._row(index)]
        return row

    def embeddings_at(self, index: int) -> Floats:
        """Returns the embedding, `[n_embd]`, of the token at `index`, as in `logits_at`."""
        if self.embeddings is None:
            raise ValueError("there are no embeddings: set the context's output_embeddings")
        row: Floats = self.embeddings[self._row(index)]
        return row

    def __repr__(self) -> str:
        return f"<llamacy Output: logits {self.logits.shape}>"
