"""Elementary functions through `decimal`, because libm's and NumPy's differ between machines."""

from decimal import Context, Decimal

_CONTEXT = Context(prec=28, traps=[])


def exp(x: float) -> float:
    return float(_CONTEXT.exp(Decimal(x)))


def log(x: float) -> float:
    return float(_CONTEXT.ln(Decimal(x)))


def power(x: float, n: int) -> float:
    return float(_CONTEXT.power(Decimal(x), n))
