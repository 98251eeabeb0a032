"""The rules by which gradients change weights. They are PyTorch's, with its defaults."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from llamacy import _arguments, _exact

Rate: TypeAlias = float | Callable[[int], float]
_LARGEST = 1e30


class Optimizer:
    lr: Rate
    weight_decay: float
    max_grad_norm: float | None

    def __post_init__(self) -> None:
        if not callable(self.lr):
            _arguments.number("lr", self.lr, 0, _LARGEST)
        _arguments.number("weight_decay", self.weight_decay, 0, _LARGEST)
        if self.max_grad_norm is not None:
            _arguments.number("max_grad_norm", self.max_grad_norm, 1e-30)

    @property
    def _n_moments(self) -> int:
        raise NotImplementedError

    def _terms(self, rate: float, step: int) -> dict[str, Any]:
        raise NotImplementedError

    def _rule(self, step: int, gradient_norm: float) -> dict[str, Any]:
        """The fields of lc_update."""
        rate = _arguments.number("lr", self.lr(step) if callable(self.lr) else self.lr, 0, _LARGEST)
        scale = min(1, (self.max_grad_norm or math.inf) / (gradient_norm + 1e-6))
        unused = {"take": (0, 0), "shrink": 1, "root_scale": 1, "epsilon": 0, "decay": 0}
        return unused | {"gradient_scale": scale} | self._terms(rate, step)


def _fraction(name: str, value: float) -> None:
    if _arguments.number(name, value, 0, 1) == 1:
        raise ValueError(f"{name} must be below 1")


@dataclass(frozen=True)
class AdamW(Optimizer):
    """`lr` is a number, or a function of the number of steps taken so far.

    Gradients whose joint norm is over `max_grad_norm` are scaled down to it.
    """

    lr: Rate = 1e-4
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError("betas must be two numbers")
        for beta in self.betas:
            _fraction("a beta", beta)
        _arguments.number("eps", self.eps, 1e-30, _LARGEST)

    @property
    def _n_moments(self) -> int:
        return 2

    def _terms(self, rate: float, step: int) -> dict[str, Any]:
        first, second = (1 - _exact.power(float(beta), step + 1) for beta in self.betas)
        return {
            "rate": rate / first,
            "keep": self.betas,
            "take": [1 - beta for beta in self.betas],
            "shrink": 1 - rate * self.weight_decay,
            "root_scale": 1 / math.sqrt(second),
            "epsilon": self.eps,
        }


@dataclass(frozen=True)
class SGD(Optimizer):
    """`lr` and `max_grad_norm` are as in `AdamW`."""

    lr: Rate = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _fraction("momentum", self.momentum)

    @property
    def _n_moments(self) -> int:
        return int(self.momentum > 0)

    def _terms(self, rate: float, step: int) -> dict[str, Any]:
        return {"rate": rate, "keep": (self.momentum, 0), "decay": self.weight_decay}
