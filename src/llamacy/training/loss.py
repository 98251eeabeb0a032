"""Computing the loss of a batch and its gradients, by running a traced graph."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from llamacy import _native
from llamacy._support.arguments import Floats
from llamacy._support.cpu import available_memory
from llamacy._support.parameters import Parameters
from llamacy._support.resource import handle_of
from llamacy.runtime.batch import BatchArrays
from llamacy.runtime.executor import Executor, row_counts
from llamacy.tensor import Graph
from llamacy.training.examples import IGNORED, Example, label_weights, pack_examples
from llamacy.training.tracer import INPUTS, Objective, part_names, trace_loss

# The head runs on a part of the labelled rows at a time, to bound the memory of the logits. A part
# has this many logits, or as near as these bounds on its rows allow.
_PART_LOGITS, _PART_ROWS = 1 << 24, (128, 256)


class Loss:
    """The cross-entropy loss of a model, as a function of the trained `parameters`.

    `lora_scales` has the scale of each adapted weight, and `recompute` is as in `Trainer`.
    """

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
        self.recompute_layers = bool(recompute)
        # Tracing the largest graph here also reports any op without a gradient before training.
        n_ctx = executor.params.n_ctx
        n_parts, n_rows = self._part_shape(n_ctx)
        graph = self._graph(Objective(n_parts, True, self.recompute_layers))
        largest = handle_of(graph).lowered(None)
        if recompute is None:
            size = _native.Plan(largest, row_counts(n_ctx, n_rows)).size
            # Gradients and moments will take up to four times the parameters' memory too.
            self.recompute_layers = size > (available_memory() - 4 * parameters.flat.nbytes) / 2

    def _part_shape(self, n_targets: int) -> tuple[int, int]:
        """Returns the number of parts for so many labelled rows, and the rows in each part.

        Each number of parts needs its own graph, so it is rounded up to a power of two.
        """
        n_parts = 1 << ((n_targets - 1) // self._part_rows).bit_length()
        return n_parts, (n_targets + n_parts - 1) // n_parts

    def _graph(self, objective: Objective) -> Graph:
        if objective not in self._graphs:
            self._graphs[objective] = trace_loss(
                self._executor.definition, self._parameters, self._lora_scales, objective
            )
        return self._graphs[objective]

    def _run(
        self,
        examples: Sequence[Example],
        n_labels: int = 1,
        gradients: Mapping[str, Floats] | None = None,
    ) -> Floats:
        """Returns the loss of each label of examples that fit in one step.

        It fills any `gradients` with those of their weighted sum, divided by `n_labels`.
        """
        tokens = np.concatenate([example.tokens for example in examples])
        targets = np.concatenate([example.targets for example in examples])
        seq_ids = np.repeat(
            np.arange(len(examples), dtype=np.int32), [len(each.tokens) for each in examples]
        )
        (labelled,) = np.nonzero(targets != IGNORED)
        n_parts, n_rows = self._part_shape(len(labelled))
        # The parts are padded with repeated rows, whose scale of 0 keeps them out of the gradients.
        rows = np.resize(labelled, (n_parts, n_rows)).astype(np.int32)
        scales = np.zeros(rows.shape, np.float32)
        scales.flat[: len(labelled)] = label_weights(examples) / n_labels
        losses = np.empty(rows.shape, np.float32)
        arrays: dict[str, Any] = dict(self._parameters)
        for part, each in enumerate(zip(rows, targets[rows], scales, losses, strict=True)):
            arrays.update(zip(part_names(part), each, strict=True))
        arrays.update((f"gradient {name}", array) for name, array in (gradients or {}).items())
        of_inputs = INPUTS in (gradients or ())
        objective = Objective(n_parts, gradients is not None, self.recompute_layers, of_inputs)
        graph = self._graph(objective)
        # The graph picks rows by its own inputs, so these flags only give the size of a part.
        batch = BatchArrays(seq_ids, np.arange(len(tokens)) < n_rows, tokens)
        outputs = [arrays[name] for name in graph.outputs]
        self._executor.run_graph(graph, batch, arrays, outputs, self.new_call(), encoding=True)
        return losses.ravel()[: len(labelled)]

    def _sum(
        self, examples: Sequence[Example], n_labels: int, gradients: Parameters | None
    ) -> float:
        """Returns the weighted sum of what `_run` does, or NaN if that is not finite."""
        losses = self._run(examples, n_labels, gradients)
        return (
            math.fsum(losses * label_weights(examples)) if np.isfinite(losses).all() else math.nan
        )

    def logprobs(self, examples: Sequence[Example]) -> list[Floats]:
        """Returns the log-probabilities of each example's labels."""
        groups = pack_examples(examples, self._executor.params.n_ctx)
        ends = np.cumsum([example.n_targets for example in examples])
        return np.split(-np.concatenate([self._run(group) for group in groups]), ends[:-1])

    def input_gradients(self, example: Example) -> Floats:
        """Returns the mean loss's gradient for each token's embedding, `[n_tokens, n_embd]`."""
        rows = np.zeros(
            (example.n_given, self._executor.definition.architecture.n_embd), np.float32
        )
        self._run([example], example.n_targets, {INPUTS: rows[: len(example.tokens)]})
        return rows

    def new_call(self) -> _native.Call:
        """Returns a native call that runs on the threads for batches."""
        return self._executor.new_call(n_tokens=2)

    def total(self, examples: Sequence[Example], gradients: Parameters | None = None) -> float:
        """Returns the weighted sum of the losses, and fills any `gradients` with the mean's."""
        n_labels = sum(example.n_targets for example in examples)
        first, *others = pack_examples(examples, self._executor.params.n_ctx)
        totals = [self._sum(first, n_labels, gradients)]
        group_gradients = gradients.zeros() if gradients and others else None
        for group in others:
            totals.append(self._sum(group, n_labels, group_gradients))
            if gradients and group_gradients:
                with np.errstate(all="ignore"):
                    gradients.flat += group_gradients.flat
        return math.fsum(totals)

    def close(self) -> None:
        for graph in self._graphs.values():
            graph.close()
        self._parameters = Parameters({})
