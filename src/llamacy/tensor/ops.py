"""The ops. Given graph tensors, one adds itself to their graph; given only arrays, it runs."""

from collections.abc import Callable
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike

from llamacy import _arguments
from llamacy._arguments import Floats
from llamacy.tensor.backend import Backend
from llamacy.tensor.graph import Graph, Tensor, dense_array
from llamacy.tensor.quantized import QuantizedArray
from llamacy.tensor.scheduler import Scheduler

Operand: TypeAlias = Tensor | ArrayLike | QuantizedArray


def _call(build: Callable[..., Tensor], *operands: Operand) -> Any:
    def within(graph: Graph) -> Tensor:
        return build(*(x if isinstance(x, Tensor) else graph.constant(x) for x in operands))

    for operand in operands:
        if isinstance(operand, Tensor):
            return within(operand.graph)
    with Graph() as graph, Scheduler([Backend("cpu")]) as scheduler:
        graph.output("result", within(graph))
        result = scheduler.run(graph)["result"]
    first = operands[0]
    return result[0] if isinstance(first, np.ndarray) and first.ndim == 1 else result


def _floats(x: Operand) -> Operand:
    """Keeps whole numbers from being taken for indices."""
    if isinstance(x, Tensor | QuantizedArray):
        return x
    return dense_array(x, False).reshape(np.shape(x))


def _shape_of(x: ArrayLike | QuantizedArray) -> tuple[int, ...]:
    return x.shape if isinstance(x, QuantizedArray) else np.shape(x)


def _op(op: str, *params: float) -> Callable[..., Tensor]:
    return lambda *operands: operands[0].graph._apply(op, operands, params)


def _as_weight(w: Tensor) -> Tensor:
    if w._shape.packed:
        return w
    values = np.empty((w._shape.rows, w._shape.cols), np.float32)
    w.graph._program.constants[w.value].read(values)
    return w.graph.constant(QuantizedArray("f32", values.shape, values.view(np.uint8)))


def _matmul(x: Tensor, w: Tensor) -> Tensor:
    if x.shape[1] != w.shape[1]:
        raise ValueError(f"the rows of x {x.shape} and of w {w.shape} differ in length")
    if w.value not in w.graph._program.constants:
        return x.graph._apply("product", (None, x, w), (False, True))
    return x.graph._apply("matmul", (x, None, None, _as_weight(w)))


@overload
def matmul(x: Tensor, w: Operand) -> Tensor: ...
@overload
def matmul(x: ArrayLike, w: ArrayLike | QuantizedArray) -> Floats: ...
def matmul(x: Operand, w: Operand) -> Any:
    """`x @ w.T`. Against a quantised `w`, x is rounded to 8 bits."""
    return _call(_matmul, _floats(x), _floats(w))


@overload
def add(a: Tensor, b: Operand) -> Tensor: ...
@overload
def add(a: ArrayLike, b: ArrayLike) -> Floats: ...
def add(a: Operand, b: Operand) -> Any:
    """`a + b`, where `b` has the shape of `a` or of one of its rows."""
    return _call(_op("add"), _floats(a), _floats(b))


@overload
def mul(a: Tensor, b: Operand) -> Tensor: ...
@overload
def mul(a: ArrayLike, b: ArrayLike) -> Floats: ...
def mul(a: Operand, b: Operand) -> Any:
    """`a * b`, where `b` has the shape of `a` or of one of its rows."""
    return _call(_op("mul"), _floats(a), _floats(b))


@overload
def silu(x: Tensor) -> Tensor: ...
@overload
def silu(x: ArrayLike) -> Floats: ...
def silu(x: Operand) -> Any:
    """`x / (1 + exp(-x))`."""
    return _call(_op("silu"), _floats(x))


@overload
def gelu(x: Tensor, *, approximate: bool = ...) -> Tensor: ...
@overload
def gelu(x: ArrayLike, *, approximate: bool = ...) -> Floats: ...
def gelu(x: Operand, *, approximate: bool = False) -> Any:
    """`x` times the normal distribution function of `x`, or its approximation by tanh."""
    return _call(_op("gelu_tanh" if approximate else "gelu"), _floats(x))


@overload
def layer_norm(x: Tensor, weight: Operand, bias: Operand, *, eps: float = ...) -> Tensor: ...
@overload
def layer_norm(x: ArrayLike, weight: ArrayLike, bias: ArrayLike, *, eps: float = ...) -> Floats: ...
def layer_norm(x: Operand, weight: Operand, bias: Operand, *, eps: float = 1e-5) -> Any:
    """`rms_norm` of each row less its mean, plus `bias`."""
    return _call(_op("layer_norm", eps), _floats(x), _floats(weight), _floats(bias))


@overload
def rms_norm(x: Tensor, weight: Operand, *, eps: float = ...) -> Tensor: ...
@overload
def rms_norm(x: ArrayLike, weight: ArrayLike, *, eps: float = ...) -> Floats: ...
def rms_norm(x: Operand, weight: Operand, *, eps: float = 1e-5) -> Any:
    """Each row over the root of its mean square plus `eps`, times `weight`.

    A shorter `weight` cuts each row into parts of its length, such as heads.
    """
    return _call(_op("rms_norm", eps), _floats(x), _floats(weight))


@overload
def take_rows(table: Operand, indices: Tensor) -> Tensor: ...
@overload
def take_rows(table: ArrayLike | QuantizedArray, indices: ArrayLike) -> Floats: ...
def take_rows(table: Operand, indices: Operand) -> Any:
    """`table[indices]`, dequantised if the table is quantised."""
    if not isinstance(table, Tensor) and len(_shape_of(table)) != 2:
        raise ValueError("the table must be a matrix")
    if not isinstance(indices, Tensor):
        indices = _arguments.ids("indices", indices)
    return _call(_op("take_rows"), _floats(table), indices)


@overload
def cross_entropy(logits: Tensor, labels: Operand) -> Tensor: ...
@overload
def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Floats: ...
def cross_entropy(logits: Operand, labels: Operand) -> Any:
    """A column with each row's `-log(softmax(logits)[label])`."""
    if not isinstance(labels, Tensor):
        labels = _arguments.ids("labels", labels)
    return _call(_op("cross_entropy"), _floats(logits), labels)
