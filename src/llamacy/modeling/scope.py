"""Taking weights during a trace, and the products and norms that use them."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from llamacy import tensor as lt
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply, apply_all
from llamacy.tensor.program import numbered

if TYPE_CHECKING:
    from llamacy.modeling.tracer import Tracer

# Multiplies activations by a weight.
Product: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Adaptable(NamedTuple):
    """A matrix, or a stack of experts' matrices, that a LoRA may change.

    It is the rows of the file's tensor `weight` from `first_row` on, which usually are all of them.
    """

    weight: str
    shape: tuple[int, ...]
    first_row: int = 0


class Choices(NamedTuple):
    """The experts that each token uses, `[n_tokens, n_used]`, out of `n_experts`."""

    experts: Tensor
    n_experts: int

    def width_of(self, stack: Tensor) -> int:
        """Returns the outputs of each expert's matrix in a stack."""
        return int(stack.shape[0] or 0) // self.n_experts


def scaled(x: Tensor, factor: float) -> Tensor:
    """Returns `x * factor`."""
    return x if factor == 1 else apply("scale", x=x, factor=factor)


def split(x: Tensor, *widths: int) -> list[Tensor]:
    """Cuts the columns of x into two or three parts."""
    return apply_all("split", x=x, **numbered("width", widths))


def columns(x: Tensor, first: int, width: int, period: int | None = None) -> Tensor:
    """Takes `width` columns from `first` on: once, or out of every `period` columns."""
    return apply("take_columns", x=x, first=first, width=width, period=period or x.shape[1])


class Scope:
    """The weights under one prefix of GGUF names, and the ops that use them."""

    def __init__(self, prefix: str, on_device: bool) -> None:
        self.prefix = prefix
        self.on_device = on_device

    @property
    def tracer(self) -> "Tracer":
        raise NotImplementedError

    @property
    def on_host(self) -> "Scope":
        """The same scope, for the weights of an op that only the CPU has."""
        scope = copy.copy(self)
        scope.on_device = False
        return scope

    def has(self, name: str) -> bool:
        """Says whether the file has this tensor."""
        return self.prefix + name in self.tracer.declared.weights.entries

    def rows_of(self, name: str) -> int:
        """Returns the rows of a matrix whose size no setting gives."""
        shape = self.tracer.declared.weights.shape(self.prefix + name)
        return shape[0] if len(shape) > 1 else 1

    def weight(self, name: str, *shape: int) -> Tensor:
        """Declares a tensor, which must have this shape in NumPy's order."""
        return self.tracer.take_weight(self.prefix + name, shape, self.on_device)

    def vector(self, name: str, *shape: int) -> Tensor:
        """Declares a tensor as `weight` does, and returns all its values as one row."""
        return self.tracer.take_weight(self.prefix + name, shape, self.on_device, flat=True)

    def optional(self, name: str, *shape: int) -> Tensor | None:
        """Returns what `vector` does, or None if the file lacks the tensor."""
        return self.vector(name, *shape) if self.has(name) else None

    def ignore(self, name: str) -> None:
        """Allows a tensor that is known to change nothing."""
        if self.has(name):
            weights, name = self.tracer.declared.weights, self.prefix + name
            weights.declare(name, weights.shape(name), self.on_device)

    def _adapted(
        self, name: str, matrix: Adaptable, x: Tensor, y: Tensor, choices: Choices | None
    ) -> Tensor:
        tracer, name = self.tracer, f"{self.prefix}{name}.weight"
        tracer.declared.adaptable[name] = matrix
        product: Product = partial(tracer.expert_product, choices) if choices else tracer.product
        return tracer.adapted(name, y, lambda a: product(x, a), product)

    def _has_scale(self, name: str, count: int) -> bool:
        """Says whether a weight has a factor beside it for each matrix, as one in NVFP4 does."""
        # Asking first spares every other matrix the copy that `on_host` makes.
        if self.has(f"{name}.input_scale"):
            # That tensor is for rounding the inputs to four bits too, which we do not.
            self.on_host.ignore(f"{name}.input_scale")
        entry = self.tracer.declared.weights.entries.get(f"{self.prefix}{name}.scale")
        return entry is not None and entry.shape == (count,)

    def linear(self, name: str, x: Tensor, width: int, *, matrix: str | None = None) -> Tensor:
        """Returns `x @ NAME.weight.T`, `[n, width]`, plus NAME.bias and any adapters.

        The bias is optional. `matrix` names another tensor to use in place of NAME.weight.
        """
        matrix, shape = matrix or f"{name}.weight", (width, x.shape[1])
        y = self.tracer.product(x, self.weight(matrix, *shape))
        if self._has_scale(name, 1):
            y = apply("scale_parts", x=y, factors=self.on_host.vector(f"{name}.scale", 1))
        if self.has(f"{name}.bias"):
            y = y + self.weight(f"{name}.bias", width)
        return self._adapted(name, Adaptable(self.prefix + matrix, shape), x, y, None)

    def linears(self, joined: str, x: Tensor, widths: Mapping[str, int]) -> list[Tensor]:
        """Returns `linear` for each name in `widths`. The file may stack them as `joined`."""
        if not self.has(f"{joined}.weight"):
            return [self.linear(name, x, width) for name, width in widths.items()]
        parts = split(self.linear(joined, x, sum(widths.values())), *widths.values())
        firsts, whole = accumulate(widths.values(), initial=0), f"{self.prefix}{joined}.weight"
        return [
            self._adapted(name, Adaptable(whole, (width, x.shape[1]), first), x, part, None)
            for (name, width), first, part in zip(widths.items(), firsts, parts, strict=False)
        ]

    def expert_linear(
        self, name: str, x: Tensor, choices: Choices, width: int, n_inputs: int
    ) -> Tensor:
        """Is `linear` for each token's experts, side by side: `[n_tokens, n_used * width]`.

        x has `n_inputs` columns, or as many for each of a token's experts.
        """
        shape = (choices.n_experts, width, n_inputs)
        stack = self.weight(f"{name}.weight", *shape)
        bias, scales = self.optional(f"{name}.bias", choices.n_experts, width), None
        # The scales of the last product join the experts' shares.
        if self._has_scale(name, choices.n_experts) and name != "ffn_down_exps":
            scales = self.vector(f"{name}.scale", choices.n_experts)
        y = self.tracer.expert_product(choices, x, stack, bias, scales)
        return self._adapted(name, Adaptable(f"{self.prefix}{name}.weight", shape), x, y, choices)

    def expert_gate_and_up(self, x: Tensor, choices: Choices, width: int) -> list[Tensor]:
        """Returns `expert_linear` for the gate and for up, which the file may have stacked."""
        names, n_inputs = ("ffn_gate_exps", "ffn_up_exps"), x.shape[1]
        if not self.has("ffn_gate_up_exps.weight"):
            return [self.expert_linear(name, x, choices, width, n_inputs) for name in names]
        both = self.expert_linear("ffn_gate_up_exps", x, choices, 2 * width, n_inputs)
        whole, shape = f"{self.prefix}ffn_gate_up_exps.weight", (choices.n_experts, width, n_inputs)
        return [
            self._adapted(
                name, Adaptable(whole, shape, at), x, columns(both, at, width, 2 * width), choices
            )
            for name, at in zip(names, (0, width), strict=True)
        ]

    def rms_norm(self, name: str, x: Tensor, eps: float, *, width: int | None = None) -> Tensor:
        """Applies the RMS norm NAME to each row, or to each part of a row that has this `width`."""
        return lt.rms_norm(x, self.weight(f"{name}.weight", width or x.shape[1]), eps=eps)

    def unweighted_norm(self, x: Tensor, eps: float, *, width: int) -> Tensor:
        """Applies an RMS norm that has no weight, to each part of a row that has this `width`."""
        return lt.rms_norm(x, self.tracer.ones(width), eps=eps)

    def layer_norm(self, name: str, x: Tensor, eps: float, *, biased: bool = True) -> Tensor:
        """Applies the layer norm NAME to each row. Unless it is `biased`, its bias is optional."""
        weight = self.weight(f"{name}.weight", x.shape[1])
        bias = (self.weight if biased else self.optional)(f"{name}.bias", x.shape[1])
        return apply("layer_norm", x=x, weight=weight, bias=bias, epsilon=eps)
