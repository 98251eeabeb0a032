"""Elementary functions that give the same bits on every machine.

They go through `decimal`, because the results of libm and NumPy differ between machines.
"""

from decimal import Context, Decimal

_CONTEXT = Context(prec=28, traps=[])


def exp(x: float) -> float:
    return float(_CONTEXT.exp(Decimal(x)))


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))


def power(x: float, n: int) -> float:
    return float(_CONTEXT.power(Decimal(x), n))
