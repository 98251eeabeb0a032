"""Tracing a model's forward pass and its loss, with the trained weights as inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from llamacy import tensor as lt
from llamacy._support.parameters import Parameters
from llamacy._support.resource import handle_of
from llamacy.modeling.definition import Definition
from llamacy.modeling.scope import Choices, Product, scaled
from llamacy.modeling.tracer import Tracer
from llamacy.modeling.variant import Variant
from llamacy.tensor import Graph, Tensor
from llamacy.tensor.autodiff import differentiate
from llamacy.tensor.graph import apply
from llamacy.tensor.program import ACTIVATION_OPS

# Recomputing the results of these ops costs less than storing them and reading them back.
_CHEAP_OPS = {"rms_norm", "layer_norm", "mul", "split", "copy", "take_columns", *ACTIVATION_OPS}
# The name under which the tokens' embeddings have a gradient.
INPUTS = "inputs"


@dataclass(frozen=True)
class Objective:
    """What a training graph depends on. Each objective is traced once.

    Attributes:
        n_parts: The labelled rows go through the head in this many parts, so that few logits exist
            at once.
        with_gradients: Whether the graph has the backward pass too.
        recompute_layers: Whether to keep only each layer's output, and recompute the other
            activations in the backward pass (activation checkpointing).
        of_inputs: Whether the gradient is that of the tokens' embeddings, and not the parameters'.
    """

    n_parts: int
    with_gradients: bool
    recompute_layers: bool = False
    of_inputs: bool = False


def part_names(part: int) -> tuple[str, str, str, str]:
    """Returns the names of a part's inputs (rows, labels and loss scales) and of its losses."""
    return f"rows {part}", f"labels {part}", f"scales {part}", f"losses {part}"


class _TrainingTracer(Tracer):
    """A tracer whose trained weights are graph inputs, so that they can have gradients."""

    def __init__(
        self, definition: Definition, parameters: Parameters, lora_scales: Mapping[str, float]
    ) -> None:
        super().__init__(
            definition.declared, definition.architecture.n_embd, Variant(encoding=True, pooled=True)
        )
        self._parameters, self._lora_scales = parameters, lora_scales

    def parameter(self, name: str, flat: bool = False) -> Tensor:
        """Returns a trained array as one row if it is `flat`, and otherwise as a matrix."""
        array = self._parameters[name]
        return self.input(name, (array.size,) if flat else array.reshape(-1, array.shape[-1]).shape)

    def take_weight(
        self, name: str, shape: tuple[int, ...], on_device: bool, flat: bool = False
    ) -> Tensor:
        if name in self._parameters:
            return self.parameter(name, flat)
        return super().take_weight(name, shape, on_device, flat)

    def token_embeddings(self, scale: float = 1) -> Tensor:
        self.embeddings = super().token_embeddings(scale)
        return self.embeddings

    def expert_product(
        self,
        choices: Choices,
        x: Tensor,
        stack: Tensor,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Tensor:
        experts, width = choices.experts, choices.width_of(stack)
        y = apply("expert_product", x=x, experts=experts, weight=stack, width=width)
        if scales is not None:
            factors = apply("take_by_expert", table=scales, experts=experts, width=1)
            y = apply("scale_parts", x=y, factors=factors)
        if bias is not None:
            y = y + apply("take_by_expert", table=bias, experts=experts, width=width)
        return y

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Traces `x @ weight.T` without quantising `x`, so that the gradients are exact."""
        return apply("product", a_0=x, b_0=weight, transpose_b_0=True)

    def adapted(
        self, name: str, y: Tensor, down: Callable[[Tensor], Tensor], up: Product
    ) -> Tensor:
        if name not in self._lora_scales:
            return y
        producer = handle_of(self.graph).program.nodes[-1]  # the op that computed y
        a, b = (self.parameter(f"{name}.lora_{half}") for half in "ab")
        low_rank = scaled(down(a), self._lora_scales[name])
        if producer.op != "product" or producer.results != (y.value,):
            return y + up(low_rank, b)
        # Making the update a second term of y's own product saves a pass over y.
        x, weight = (Tensor(self.graph, producer.operands[factor]) for factor in ("a_0", "b_0"))
        return apply(
            "product",
            a_0=low_rank,
            b_0=b,
            a_1=x,
            b_1=weight,
            transpose_b_0=True,
            transpose_b_1=True,
        )


def _recomputed(t: Tracer, recompute_layers: bool) -> set[int]:
    """Returns the values that the backward pass recomputes, so that they need not be kept."""
    nodes = handle_of(t.graph).program.nodes
    if not recompute_layers:
        return {value for node in nodes if node.op in _CHEAP_OPS for value in node.results}
    kept = {x.value for name, x in t.activations.items() if name.endswith(("embed", ".out"))}
    return {value for node in nodes for value in node.results} - kept


def trace_loss(
    definition: Definition,
    parameters: Parameters,
    lora_scales: Mapping[str, float],
    objective: Objective,
) -> Graph:
    """Returns a graph that outputs each part's losses and, if asked, each parameter's gradient."""
    t = _TrainingTracer(definition, parameters, lora_scales)
    hidden, builder = definition.trace_hidden(t), handle_of(t.graph)
    # Backpropagation starts from each loss's gradient, which is its scale in the mean.
    loss_gradients = {}
    builder.program.recomputed = _recomputed(t, objective.recompute_layers) - {hidden.value}
    for part in range(objective.n_parts):
        rows, labels, scales, output = part_names(part)
        chosen = lt.take_rows(hidden, t.input(rows, ("wanted",), "int32"))
        logits = definition.decoder().head(t, chosen)
        losses = lt.cross_entropy(logits, t.input(labels, ("wanted",), "int32"))
        t.graph.output(output, losses)
        loss_gradients[losses.value] = t.input(scales, ("wanted", 1)).value
    if objective.with_gradients:
        variables = {name: t.parameter(name).value for name in parameters}
        if objective.of_inputs:
            variables = {INPUTS: t.embeddings.value}
        gradients = differentiate(builder, loss_gradients, list(variables.values()))
        for name, gradient in zip(variables, gradients, strict=True):
            builder.output(f"gradient {name}", gradient)
    return t.graph
