"""Tracing a model's own function with a loss, and with some weights as inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from llamacy import tensor as lt
from llamacy._parameters import Parameters
from llamacy.models.definition import Definition
from llamacy.models.network import Network
from llamacy.models.variant import Variant
from llamacy.tensor import Graph, Tensor
from llamacy.tensor.autodiff import differentiate
from llamacy.tensor.program import ACTIVATIONS

# Making their results again costs less than a trip to memory and back.
_CHEAP_OPS = {"rms_norm", "layer_norm", "mul", "split", *ACTIVATIONS}


@dataclass(frozen=True)
class Objective:
    """The labelled rows reach the head in parts, so that few logits exist at once."""

    n_parts: int
    with_gradients: bool
    by_layer: bool = False  # keep only each layer's output, and compute the rest twice


def part_names(part: int) -> tuple[str, str, str, str]:
    """Its inputs of rows, labels and shares of the mean; and its output."""
    return f"rows {part}", f"labels {part}", f"shares {part}", f"losses {part}"


class TrainingNetwork(Network):
    def __init__(
        self,
        definition: Definition,
        parameters: Parameters,
        lora_scales: Mapping[str, float],
        objective: Objective,
    ) -> None:
        variant = Variant(encoding=True)
        super().__init__(
            definition.weights, definition.settings, definition.size, variant, definition.long_rope
        )
        self._parameters, self._lora_scales, self._objective = parameters, lora_scales, objective

    def _parameter(self, name: str) -> Tensor:
        return self._input(name, self._parameters[name].shape)

    def weight(self, name: str, *shape: int) -> Tensor:
        return self._parameter(name) if name in self._parameters else super().weight(name, *shape)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """x stays float32 against quantised weights too, so that the gradients are exact."""
        return self.op("product", None, x, weight, params=(False, True))

    def _adapted(self, name: str, y: Tensor, down: Callable[[Tensor], Tensor]) -> Tensor:
        if name not in self._lora_scales:
            return y
        last = self.graph._program.nodes[-1]  # which made y
        a, b = (self._parameter(f"{name}.lora_{half}") for half in "ab")
        low = self.scaled(down(a), self._lora_scales[name])
        if last.op != "product":
            return y + self.product(low, b)
        # As a second term of y's own product, it costs no pass over y.
        x, weight = (self.graph._tensor(value) for value in last.operands if value is not None)
        return self.op("product", None, low, b, x, weight, params=(False, True, False, True))

    def _recomputed(self) -> set[int]:
        nodes = self.graph._program.nodes
        if not self._objective.by_layer:
            return {value for node in nodes if node.op in _CHEAP_OPS for value in node.results}
        kept = {x.value for name, x in self.activations.items() if name.endswith(("embed", ".out"))}
        return {value for node in nodes for value in node.results} - kept

    def finish(self, hidden: Tensor, head: Callable[[Network, Tensor], Tensor]) -> Graph:
        graph, seeds = self.graph, []
        graph._program.recomputed = self._recomputed() - {hidden.value}
        for part in range(self._objective.n_parts):
            rows, labels, shares, output = part_names(part)
            logits = head(self, lt.take_rows(hidden, self._input(rows, ("wanted",), "int32")))
            losses = lt.cross_entropy(logits, self._input(labels, ("wanted",), "int32"))
            graph.output(output, losses)
            seeds.append((losses, self._input(shares, ("wanted", 1))))
        if self._objective.with_gradients:
            gradients = differentiate(graph, seeds, list(map(self._parameter, self._parameters)))
            for name, gradient in zip(self._parameters, gradients, strict=True):
                graph.output(f"gradient {name}", gradient)
        return graph
