"""The optimizers AdamW and SGD, with PyTorch's formulas and defaults, except AdamW's `lr`."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from llamacy._support import arguments, exact

LearningRate: TypeAlias = float | Callable[[int], float]
_LARGEST = 1e30


class Optimizer:
    """The settings that all optimizers have. The trainer holds their moments."""

    lr: LearningRate
    weight_decay: float
    max_grad_norm: float | None

    def __post_init__(self) -> None:
        if not callable(self.lr):
            arguments.number("lr", self.lr, 0, _LARGEST)
        arguments.number("weight_decay", self.weight_decay, 0, _LARGEST)
        if self.max_grad_norm is not None:
            arguments.number("max_grad_norm", self.max_grad_norm, 1e-30)


def _check_fraction(name: str, value: float) -> None:
    if arguments.number(name, value, 0, 1) == 1:
        raise ValueError(f"{name} must be below 1")


@dataclass(frozen=True)
class AdamW(Optimizer):
    """The settings of Adam with decoupled weight decay, as in PyTorch.

    Args:
        lr: The learning rate: a number, or a function of the number of steps taken so far.
        betas: The decay rates of the running averages of the gradient and of its square.
        eps: What is added to the denominator of the update, to keep it above 0.
        weight_decay: Each step shrinks every trained weight by the fraction `lr * weight_decay`.
        max_grad_norm: Gradients whose global norm is above this are scaled down to it. None turns
            clipping off.
    """

    lr: LearningRate = 1e-4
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
            _check_fraction("a beta", beta)
        arguments.number("eps", self.eps, 1e-30, _LARGEST)


@dataclass(frozen=True)
class SGD(Optimizer):
    """The settings of stochastic gradient descent, as in PyTorch.

    Args:
        lr: The learning rate: a number, or a function of the number of steps taken so far.
        momentum: The momentum factor, below 1. With 0 no momentum buffer is kept.
        weight_decay: The L2 penalty: this times each trained weight is added to its gradient.
        max_grad_norm: Gradients whose global norm is above this are scaled down to it. None turns
            clipping off.
    """

    lr: LearningRate = 1e-3
    _: KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_grad_norm: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_fraction("momentum", self.momentum)


def n_moments(optimizer: Optimizer) -> int:
    """Returns the number of running averages that an optimizer keeps for each parameter."""
    if isinstance(optimizer, SGD):
        return 1 if optimizer.momentum > 0 else 0
    return 2


def _adamw_terms(optimizer: AdamW, rate: float, step: int) -> dict[str, Any]:
    # These are Adam's bias corrections of the first and the second moment.
    correction_1, correction_2 = (
        1 - exact.power(float(beta), step + 1) for beta in optimizer.betas
    )
    return {
        "rate": rate / correction_1,
        "keep": optimizer.betas,
        "take": [1 - beta for beta in optimizer.betas],
        "shrink": 1 - rate * optimizer.weight_decay,
        "root_scale": 1 / math.sqrt(correction_2),
        "epsilon": optimizer.eps,
    }


def update_rule(optimizer: Optimizer, step: int, gradient_norm: float) -> dict[str, Any]:
    """Returns the fields of the engine's `lc_update` for one step, with clipping included."""
    lr = optimizer.lr(step) if callable(optimizer.lr) else optimizer.lr
    rate = arguments.number("lr", lr, 0, _LARGEST)
    scale = min(1, (optimizer.max_grad_norm or math.inf) / (gradient_norm + 1e-6))
    neutral = {"take": (0, 0), "shrink": 1, "root_scale": 1, "epsilon": 0, "decay": 0}
    if isinstance(optimizer, AdamW):
        terms = _adamw_terms(optimizer, rate, step)
    else:
        assert isinstance(optimizer, SGD)
        terms = {"rate": rate, "keep": (optimizer.momentum, 0), "decay": optimizer.weight_decay}
    return neutral | {"gradient_scale": scale} | terms
