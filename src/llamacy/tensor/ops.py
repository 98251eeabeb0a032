"""The public ops.

Given a graph's tensor, an op is added to that graph. Given only arrays, it runs at once on the CPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from llamacy._support import arguments
from llamacy._support.arguments import Floats
from llamacy._support.resource import handle_of
from llamacy.gguf.array import QuantizedArray
from llamacy.tensor.backend import Backend
from llamacy.tensor.builder import dense_array
from llamacy.tensor.graph import Graph, Tensor, apply
from llamacy.tensor.scheduler import Scheduler

Operand: TypeAlias = Tensor | ArrayLike | QuantizedArray


def _call(build: Callable[..., Tensor], **operands: Operand) -> Any:
    """Adds an op to the graph of any operand that is a Tensor, or else runs it in a new graph."""

    def build_in(graph: Graph) -> Tensor:
        return build(
            **{k: x if isinstance(x, Tensor) else graph.constant(x) for k, x in operands.items()}
        )

    for operand in operands.values():
        if isinstance(operand, Tensor):
            return build_in(operand.graph)
    with Graph() as graph, Scheduler([Backend("cpu")]) as scheduler:
        graph.output("result", build_in(graph))
        result = scheduler.run(graph)["result"]
    first = next(iter(operands.values()))
    return result[0] if isinstance(first, np.ndarray) and first.ndim == 1 else result


def _as_floats(x: Operand) -> Operand:
    """Converts an array to float32, so that a vector of integers is not taken for indices."""
    if isinstance(x, Tensor | QuantizedArray):
        return x
    return dense_array(x, False).reshape(np.shape(x))


def _shape_of(x: ArrayLike | QuantizedArray) -> tuple[int, ...]:
    return x.shape if isinstance(x, QuantizedArray) else np.shape(x)


def _op(op: str, **attributes: float) -> Callable[..., Tensor]:
    return partial(apply, op, **attributes)


def _matmul(x: Tensor, w: Tensor) -> Tensor:
    if x.shape[1] != w.shape[1]:
        raise ValueError(f"the rows of x {x.shape} and of w {w.shape} differ in length")
    constant = handle_of(w.graph).program.constants.get(w.value)
    if constant is None:
        return apply("product", a_0=x, b_0=w, transpose_b_0=True)
    if not constant.shape.packed:
        constant.tensor.read(values := np.empty((constant.shape.rows, w.shape[1]), np.float32))
        w = w.graph.constant(QuantizedArray("f32", values.shape, values.view(np.uint8)))
    return apply("matmul", x=x, weight_0=w)


@overload
def matmul(x: Tensor, w: Operand) -> Tensor: ...
@overload
def matmul(x: ArrayLike, w: ArrayLike | QuantizedArray) -> Floats: ...
def matmul(x: Operand, w: Operand) -> Any:
    """Returns `x @ w.T`, `[n, m]`, for `x` of shape `[n, k]` and weights `w` of shape `[m, k]`.

    Against a quantised `w`, `x` is rounded to 8 bits in blocks of 32.
    """
    return _call(_matmul, x=_as_floats(x), w=_as_floats(w))


@overload
def add(a: Tensor, b: Operand) -> Tensor: ...
@overload
def add(a: ArrayLike, b: ArrayLike) -> Floats: ...
def add(a: Operand, b: Operand) -> Any:
    """Returns `a + b`, where `b` has the shape of `a` or of one of its rows."""
    return _call(_op("add"), a=_as_floats(a), b=_as_floats(b))


@overload
def mul(a: Tensor, b: Operand) -> Tensor: ...
@overload
def mul(a: ArrayLike, b: ArrayLike) -> Floats: ...
def mul(a: Operand, b: Operand) -> Any:
    """Returns the elementwise `a * b`, where `b` has the shape of `a` or of one of its rows."""
    return _call(_op("mul"), a=_as_floats(a), b=_as_floats(b))


@overload
def silu(x: Tensor) -> Tensor: ...
@overload
def silu(x: ArrayLike) -> Floats: ...
def silu(x: Operand) -> Any:
    """Returns the SiLU of each element of `x`, which is `x / (1 + exp(-x))`."""
    return _call(_op("silu"), x=_as_floats(x))


@overload
def gelu(x: Tensor, *, approximate: bool = ...) -> Tensor: ...
@overload
def gelu(x: ArrayLike, *, approximate: bool = ...) -> Floats: ...
def gelu(x: Operand, *, approximate: bool = False) -> Any:
    """Returns the GELU of each element of `x`; with `approximate`, its approximation by tanh.

    The exact GELU is `x` times the normal distribution function of `x`.
    """
    return _call(_op("gelu_tanh" if approximate else "gelu"), x=_as_floats(x))


@overload
def layer_norm(x: Tensor, weight: Operand, bias: Operand, *, eps: float = ...) -> Tensor: ...
@overload
def layer_norm(x: ArrayLike, weight: ArrayLike, bias: ArrayLike, *, eps: float = ...) -> Floats: ...
def layer_norm(x: Operand, weight: Operand, bias: Operand, *, eps: float = 1e-5) -> Any:
    """Normalises each row to a mean of 0 and a variance of 1, and then scales and shifts it.

    Args:
        x: The rows, `[n, width]`.
        weight: The scale, `[width]`.
        bias: The shift, `[width]`.
        eps: What is added to the variance before its root is taken.
    """
    return _call(
        _op("layer_norm", epsilon=eps),
        x=_as_floats(x),
        weight=_as_floats(weight),
        bias=_as_floats(bias),
    )


@overload
def rms_norm(x: Tensor, weight: Operand, *, eps: float = ...) -> Tensor: ...
@overload
def rms_norm(x: ArrayLike, weight: ArrayLike, *, eps: float = ...) -> Floats: ...
def rms_norm(x: Operand, weight: Operand, *, eps: float = 1e-5) -> Any:
    """Divides each row by its root mean square, and then scales it.

    Args:
        x: The rows, `[n, width]`.
        weight: The scale, `[width]`. A shorter one cuts each row into parts of its length, such as
            heads, and each part is normalised by itself.
        eps: What is added to the mean square before its root is taken.
    """
    return _call(_op("rms_norm", epsilon=eps), x=_as_floats(x), weight=_as_floats(weight))


@overload
def take_rows(table: Operand, indices: Tensor) -> Tensor: ...
@overload
def take_rows(table: ArrayLike | QuantizedArray, indices: ArrayLike) -> Floats: ...
def take_rows(table: Operand, indices: Operand) -> Any:
    """Returns the rows of `table`, `[rows, width]`, at `indices`, `[n]`, as `[n, width]`.

    The rows of a quantised table are dequantised.
    """
    if not isinstance(table, Tensor) and len(_shape_of(table)) != 2:
        raise ValueError("the table must be a matrix")
    if not isinstance(indices, Tensor):
        indices = arguments.ids("indices", indices)
    return _call(_op("take_rows"), table=_as_floats(table), indices=indices)


@overload
def cross_entropy(logits: Tensor, labels: Operand) -> Tensor: ...
@overload
def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Floats: ...
def cross_entropy(logits: Operand, labels: Operand) -> Any:
    """Returns each row's `-log(softmax(logits)[label])`, as a column `[n, 1]`.

    `logits` is `[n, n_classes]`, and `labels`, `[n]`, has the class of each row.
    """
    if not isinstance(labels, Tensor):
        labels = arguments.ids("labels", labels)
    return _call(_op("cross_entropy"), logits=_as_floats(logits), labels=labels)
