"""Elementary functions that give the same bits on every machine.

The results of libm and NumPy differ between machines, so these use `decimal` or plain arithmetic.
"""

from decimal import Context, Decimal

import numpy as np
from numpy.typing import ArrayLike, NDArray

_CONTEXT = Context(prec=28, traps=[])


def exp(x: float) -> float:
    return float(_CONTEXT.exp(Decimal(x)))


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))


def power(x: float, n: int) -> float:
    return float(_CONTEXT.power(Decimal(x), n))


def cos(x: float) -> float:
    """Returns the cosine of an angle of at most pi, by Taylor's series."""
    total = 1.0
    for term in range(30, 0, -2):
        total = 1 - total * x * x / (term * (term - 1))
    return max(total, -1.0)


_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10


def softmax(scores: ArrayLike) -> NDArray[np.float64]:
    """Returns the softmax along the last axis, by arithmetic that rounds alike on every machine."""
    x = np.asarray(scores, np.float64)
    with np.errstate(invalid="ignore"):
        x = np.maximum(x - x.max(-1, keepdims=True), -750)
        powers = np.rint(x / _LN2_HIGH)
        rest, weights = x - powers * _LN2_HIGH - powers * _LN2_LOW, np.ones_like(x)
        for term in range(14, 0, -1):  # Taylor's series, for a rest of at most ln(2) / 2
            weights = 1 + weights * rest / term
        weights = np.ldexp(weights, powers.astype(np.int32))
        # Unlike sum, cumsum adds in a fixed order.
        return np.asarray(weights / weights.cumsum(-1)[..., -1:])
