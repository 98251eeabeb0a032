"""The networks that guess tokens: a small draft model, and a file's own MTP head.

Each keeps sequences of its own, and runs on the threads of the context that it serves.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from llamacy import _native
from llamacy._support.arguments import INT32_MAX, Floats, Ids
from llamacy._support.resource import handle_of
from llamacy.engine.guesses import Guesses, Kind
from llamacy.modeling.definition import MtpHead
from llamacy.modeling.loaded import LoadedModel
from llamacy.modeling.variant import Variant
from llamacy.runtime.batch import BatchArrays
from llamacy.runtime.executor import Executor, row_counts
from llamacy.runtime.params import ContextParams
from llamacy.tensor import Graph

# A draft model reads a prompt in pieces of this size, one a step, so that streams keep flowing.
_PIECE = 256


def _unlimited(params: ContextParams) -> ContextParams:
    return replace(params, n_ctx=INT32_MAX, n_batch=None, n_seq_max=None, swa_full=False)


class Guesser(ABC):
    """`seconds` is what a call takes once it has caught up, and `kind` that of all its guesses."""

    kind: Kind
    native: _native.Context

    def __init__(self, executor: Executor) -> None:
        self.seconds = 0.0
        self._served = executor
        self._seq_ids: dict[Guesses, int] = {}

    @property
    def closed(self) -> bool:
        return self.native.closed

    def close(self) -> None:
        self.native.close()

    def forget(self, guesses: Guesses) -> None:
        """Frees the id of a request that has left. The next request to take it reuses its state."""
        self._seq_ids.pop(guesses, None)

    def _seq_id(self, guesses: Guesses) -> int:
        if guesses not in self._seq_ids:
            self._seq_ids[guesses] = next(i for i in count() if i not in self._seq_ids.values())
        return self._seq_ids[guesses]

    @abstractmethod
    def can_continue(self, guesses: Guesses) -> bool:
        """Says whether it can guess the token after these guesses."""

    @abstractmethod
    def logits(self, asked: Sequence[Guesses], cancelled: Callable[[], bool]) -> dict[int, Floats]:
        """Returns the next token's logits, by index in `asked`, for those it has caught up with."""

    def _run(
        self,
        runner: Executor,
        graph: Graph,
        batch: BatchArrays,
        inputs: dict[str, Floats],
        cancelled: Callable[[], bool],
    ) -> dict[str, Floats]:
        started, n_tokens = time.perf_counter(), len(batch.seq_ids)
        n_wanted = int(np.count_nonzero(batch.wanted))
        outputs = handle_of(graph).empty_outputs(row_counts(n_tokens, n_wanted))
        runner.run_graph(
            graph,
            batch,
            inputs,
            outputs.values(),
            self._served.new_call(n_tokens, cancelled=cancelled),
            encoding=False,
            adapter_hash=runner.adapters.hash,
            native=self.native,
        )
        if n_tokens <= 2 * n_wanted:
            seconds = time.perf_counter() - started
            before = self.seconds or seconds
            self.seconds = 0.8 * before + 0.2 * min(seconds, 1.5 * before)
        return outputs


class DraftModel(Guesser):
    kind = Kind("model", 0.65)

    def __init__(self, executor: Executor, model: LoadedModel) -> None:
        super().__init__(executor)
        self._own = Executor(model, _unlimited(executor.params))
        self.native = self._own.native
        executor.companions.add(self._own)

    @property
    def closed(self) -> bool:
        # A model that is being closed says so before it aborts its contexts' calls.
        return self._own.model.closed or super().closed

    def can_continue(self, guesses: Guesses) -> bool:
        definition = self._own.definition
        longest = definition.declared.n_positions or definition.architecture.n_ctx_train
        return len(guesses.request.tokens) + len(guesses.tokens) <= longest

    def logits(self, asked: Sequence[Guesses], cancelled: Callable[[], bool]) -> dict[int, Floats]:
        definition, runs, checkpoints, ready = self._own.definition, [], [], []
        for index, guesses in enumerate(asked):
            # The two vocabularies may be padded to different sizes.
            text = np.minimum(guesses.text(), definition.declared.n_vocab - 1)
            seq_id = self._seq_id(guesses)
            start = self.native.keep_prefix(seq_id, text[:-1], self._own.adapters.hash)
            piece = text[start : start + _PIECE]
            if is_ready := start + len(piece) == len(text):
                ready.append(index)
            runs.append((seq_id, piece, int(is_ready)))
            # The next step goes back at most to the end of the request's own tokens.
            checkpoints.append(np.arange(len(piece)) == len(guesses.request.tokens) - start - 1)
        batch = BatchArrays.joining(runs)._replace(checkpoints=np.concatenate(checkpoints))
        graph = definition.graphs.get(Variant(), definition.trace)
        logits = self._run(self._own, graph, batch, {}, cancelled)["logits"]
        return dict(zip(ready, logits, strict=True))


class HeadGuesser(Guesser):
    """It reads a reply's tokens, each with the model's hidden state, and not the prompt's.

    Beyond the first guess it has no state of the model's, and takes its own latest one.
    """

    kind = Kind("head", 0.7)

    def __init__(self, executor: Executor, head: MtpHead) -> None:
        super().__init__(executor)
        self._graph = head.graph
        self.native = executor.new_native(head.declared, _unlimited(executor.params))
        executor.companions.add(self)
        self._n_read: dict[Guesses, int] = {}  # the tokens that it has with the model's states
        # The guesses of this step, how many there were at the latest call, and the state from it.
        self._latest: dict[Guesses, tuple[list[int], int, Floats]] = {}

    def forget(self, guesses: Guesses) -> None:
        super().forget(guesses)
        self._n_read.pop(guesses, None)
        self._latest.pop(guesses, None)

    def can_continue(self, guesses: Guesses) -> bool:
        if not guesses.tokens:
            return bool(guesses.unread)
        tokens, n_before, _ = self._latest.get(guesses, (None, 0, None))
        return tokens is guesses.tokens and len(guesses.tokens) == n_before + 1

    def _next_pairs(self, guesses: Guesses) -> list[tuple[int, Floats]]:
        if guesses.tokens:
            return [(guesses.tokens[-1], self._latest[guesses][2])]
        pairs = list(guesses.unread)
        guesses.unread.clear()
        n_kept = self.native.rewind(self._seq_id(guesses), self._n_read.get(guesses, 0))
        self._n_read[guesses] = n_kept + len(pairs)
        return pairs

    def logits(self, asked: Sequence[Guesses], cancelled: Callable[[], bool]) -> dict[int, Floats]:
        runs: list[tuple[int, Ids, int]] = []
        hidden: list[Floats] = []
        for guesses in asked:
            tokens, rows = zip(*self._next_pairs(guesses), strict=True)
            runs.append((self._seq_id(guesses), np.array(tokens, np.int32), 1))
            hidden += rows
        batch, inputs = BatchArrays.joining(runs), {"hidden": np.stack(hidden)}
        outputs = self._run(self._served, self._graph, batch, inputs, cancelled)
        for guesses, own in zip(asked, outputs["own_hidden"], strict=True):
            self._latest[guesses] = guesses.tokens, len(guesses.tokens), own
        return dict(enumerate(outputs["logits"]))
