"""Tracing a model's own function with a loss, and with some weights as inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from llamacy import tensor as lt
from llamacy._support.parameters import Parameters
from llamacy._support.resource import handle_of
from llamacy.modeling.definition import Definition
from llamacy.modeling.tracer import Tracer, scaled
from llamacy.modeling.variant import Variant
from llamacy.tensor import Graph, Tensor
from llamacy.tensor.autodiff import differentiate
from llamacy.tensor.graph import apply
from llamacy.tensor.program import ACTIVATION_OPS

# Making their results again costs less than a trip to memory and back.
_CHEAP_OPS = {"rms_norm", "layer_norm", "mul", "split", "copy", *ACTIVATION_OPS}


@dataclass(frozen=True)
class Objective:
    """The labelled rows reach the head in parts, so that few logits exist at once."""

    n_parts: int
    with_gradients: bool
    by_layer: bool = False  # keep only each layer's output, and compute the rest twice


def part_names(part: int) -> tuple[str, str, str, str]:
    """Names a part's inputs (its rows, labels and shares of the mean) and its output."""
    return f"rows {part}", f"labels {part}", f"shares {part}", f"losses {part}"


class _TrainingTracer(Tracer):
    def __init__(
        self, definition: Definition, parameters: Parameters, lora_scales: Mapping[str, float]
    ) -> None:
        sizes = definition.architecture.n_embd, definition.architecture.n_layer
        super().__init__(definition.declared, *sizes, Variant(encoding=True))
        self._parameters, self._lora_scales = parameters, lora_scales

    def parameter(self, name: str) -> Tensor:
        return self.input(name, self._parameters[name].shape)

    def take_weight(self, name: str, shape: tuple[int, ...], on_device: bool) -> Tensor:
        if name in self._parameters:
            return self.parameter(name)
        return super().take_weight(name, shape, on_device)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Keeps x in float32 against quantised weights too, so that the gradients are exact."""
        return apply("product", a_0=x, b_0=weight, transpose_b_0=True)

    def adapted(self, name: str, y: Tensor, down: Callable[[Tensor], Tensor]) -> Tensor:
        if name not in self._lora_scales:
            return y
        last = handle_of(self.graph).program.nodes[-1]  # which made y
        a, b = (self.parameter(f"{name}.lora_{half}") for half in "ab")
        low = scaled(down(a), self._lora_scales[name])
        if last.op != "product":
            return y + self.product(low, b)
        # As a second term of y's own product, it costs no pass over y.
        x, weight = (Tensor(self.graph, last.operands[factor]) for factor in ("a_0", "b_0"))
        return apply(
            "product", a_0=low, b_0=b, a_1=x, b_1=weight, transpose_b_0=True, transpose_b_1=True
        )


def _recomputed(t: Tracer, by_layer: bool) -> set[int]:
    """Chooses the values that activation checkpointing computes again, and does not keep."""
    nodes = handle_of(t.graph).program.nodes
    if not by_layer:
        return {value for node in nodes if node.op in _CHEAP_OPS for value in node.results}
    kept = {x.value for name, x in t.activations.items() if name.endswith(("embed", ".out"))}
    return {value for node in nodes for value in node.results} - kept


def trace_loss(
    definition: Definition,
    parameters: Parameters,
    lora_scales: Mapping[str, float],
    objective: Objective,
) -> Graph:
    t = _TrainingTracer(definition, parameters, lora_scales)
    hidden, builder, seeds = definition.trace_hidden(t), handle_of(t.graph), {}
    builder.program.recomputed = _recomputed(t, objective.by_layer) - {hidden.value}
    for part in range(objective.n_parts):
        rows, labels, shares, output = part_names(part)
        chosen = lt.take_rows(hidden, t.input(rows, ("wanted",), "int32"))
        logits = definition.decoder().head(t, chosen)
        losses = lt.cross_entropy(logits, t.input(labels, ("wanted",), "int32"))
        t.graph.output(output, losses)
        seeds[losses.value] = t.input(shares, ("wanted", 1)).value
    if objective.with_gradients:
        variables = [t.parameter(name).value for name in parameters]
        for name, gradient in zip(
            parameters, differentiate(builder, seeds, variables), strict=True
        ):
            builder.output(f"gradient {name}", gradient)
    return t.graph
