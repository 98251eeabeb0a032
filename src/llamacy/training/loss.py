"""The loss of a batch and its gradients, as runs of a traced graph."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llamacy import _native
from llamacy._support.cpu import available_memory
from llamacy._support.parameters import Parameters
from llamacy._support.resource import handle_of
from llamacy.runtime.batch import BatchArrays
from llamacy.runtime.executor import Executor, row_counts
from llamacy.tensor import Graph
from llamacy.training.examples import IGNORED, Example, packed
from llamacy.training.tracer import Objective, part_names, trace_loss

# A part of the head has this many logits, or as near as these bounds on its rows allow.
_PART_LOGITS, _PART_ROWS = 1 << 24, (128, 256)


class Loss:
    def __init__(
        self,
        executor: Executor,
        parameters: Parameters,
        lora_scales: Mapping[str, float],
        recompute: bool | None,
    ) -> None:
        self._executor, self._parameters, self._lora_scales = executor, parameters, lora_scales
        self._graphs: dict[Objective, Graph] = {}
        self._part_rows = int(
            np.clip(_PART_LOGITS // executor.definition.declared.n_vocab, *_PART_ROWS)
        )
        self.by_layer = bool(recompute)
        # Tracing the largest graph now also finds an op that has no gradient.
        n_parts, n_rows = self._parts(n_ctx := executor.params.n_ctx)
        largest = handle_of(self._graph(Objective(n_parts, True, self.by_layer))).lowered(None)
        if recompute is None:
            size = _native.Plan(largest, row_counts(n_ctx, n_rows)).size
            # Gradients and moments will take up to four times the parameters' memory too.
            self.by_layer = size > (available_memory() - 4 * parameters.flat.nbytes) / 2

    def _parts(self, n_targets: int) -> tuple[int, int]:
        """Their number, which is a power of two so that there are few graphs; and their rows."""
        n_parts = 1 << ((n_targets - 1) // self._part_rows).bit_length()
        return n_parts, -(-n_targets // n_parts)

    def _graph(self, objective: Objective) -> Graph:
        if objective not in self._graphs:
            self._graphs[objective] = trace_loss(
                self._executor.definition, self._parameters, self._lora_scales, objective
            )
        return self._graphs[objective]

    def _run(
        self, examples: Sequence[Example], share: float, gradients: Parameters | None
    ) -> float:
        tokens, targets = (np.concatenate(arrays) for arrays in zip(*examples, strict=True))
        seq_ids = np.repeat(
            np.arange(len(examples), dtype=np.int32), [len(each.tokens) for each in examples]
        )
        (labelled,) = np.nonzero(targets != IGNORED)
        n_parts, n_rows = self._parts(len(labelled))
        # The parts are filled up with rows that have no share.
        rows = np.resize(labelled, (n_parts, n_rows)).astype(np.int32)
        shares = np.float32(share) * (np.arange(rows.size) < len(labelled)).reshape(rows.shape)
        losses = np.empty(rows.shape, np.float32)
        arrays: dict[str, Any] = dict(self._parameters)
        for part, each in enumerate(zip(rows, targets[rows], shares, losses, strict=True)):
            arrays.update(zip(part_names(part), each, strict=True))
        arrays.update((f"gradient {name}", array) for name, array in (gradients or {}).items())
        graph = self._graph(Objective(n_parts, gradients is not None, self.by_layer))
        # The graph takes its rows from its own inputs; these flags only count those of a part.
        batch = BatchArrays(seq_ids, np.arange(len(tokens)) < n_rows, tokens)
        outputs = [arrays[name] for name in graph.outputs]
        self._executor.run_graph(graph, batch, arrays, outputs, self.call(), encoding=True)
        wanted = losses.ravel()[: len(labelled)]
        return math.fsum(wanted.tolist()) if np.isfinite(wanted).all() else math.nan

    def call(self) -> _native.Call:
        return self._executor.new_call(n_tokens=2)

    def total(self, examples: Sequence[Example], gradients: Parameters | None = None) -> float:
        """The sum over the labels. `gradients` is filled with those of the mean."""
        share = 1 / sum(example.n_targets for example in examples)
        first, *others = packed(examples, self._executor.params.n_ctx)
        totals = [self._run(first, share, gradients)]
        spare = gradients.zeros() if gradients and others else None
        for group in others:
            totals.append(self._run(group, share, spare))
            if gradients and spare:
                with np.errstate(all="ignore"):
                    gradients.flat += spare.flat
        return math.fsum(totals)

    def close(self) -> None:
        for graph in self._graphs.values():
            graph.close()
        self._parameters = Parameters({})
