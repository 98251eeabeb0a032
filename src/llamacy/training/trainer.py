"""Fine-tuning a model's weights, or an adapter beside them."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from llamacy import _native
from llamacy._support import arguments
from llamacy._support.arguments import Floats, PathLike
from llamacy._support.parameters import Parameters, matching
from llamacy._support.progress import Progress, annotate, reporting
from llamacy._support.resource import Resource, check_open, handle_of, if_free
from llamacy.context import Context
from llamacy.errors import UnsupportedError
from llamacy.gguf.file_types import FILE_TYPES
from llamacy.model import Model
from llamacy.modeling.weights import EMBEDDINGS, HEAD
from llamacy.runtime.executor import Executor
from llamacy.runtime.lora import LoRA, adapter_of
from llamacy.training.checkpoint import Checkpoint, Position, read_checkpoint, write_checkpoint
from llamacy.training.examples import Example, batch_examples, dataset_examples, digest, packed
from llamacy.training.loss import Loss
from llamacy.training.merging import merged, write_changed
from llamacy.training.optimizers import AdamW, Optimizer, n_moments, update_rule

_DEFAULT_OPTIMIZER = AdamW(lr=1e-4)


def _check_trainable(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"a trainer needs a Model, not {type(model).__name__}")
    check_open(model)
    definition = handle_of(model).definition
    mixture = any("_exps." in name for name in handle_of(model).weights.entries)
    if definition.encodes or not definition.causal or mixture:
        raise UnsupportedError(
            f"llamacy trains dense causal decoders, and this {model.architecture} model is not one"
        )
    if handle_of(model).weights.offload.device:
        raise UnsupportedError("training runs on the CPU; open the model with device='cpu'")


def _checked(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be llamacy's AdamW or SGD, not {optimizer!r:.60}")
    return optimizer


def _own_copy(model: Model, trainable: str | Iterable[str] | None) -> Parameters:
    entries = handle_of(model).weights.entries
    # RoPE's factors are settings that happen to be stored as tensors.
    names = [name for name in entries if not name.startswith("rope_")]
    chosen = names if trainable is None else matching("trainable", trainable, names)
    parameters = Parameters({name: entries[name].shape for name in chosen})
    for name, array in parameters.items():
        handle_of(model).weights.constants[name].tensor.read(array)
    return parameters


class Trainer(Resource[Executor]):
    """Trains `lora`; or, without one, its own float32 copy of the `trainable` weights.

    `trainable` is globs over GGUF names, by default all. `n_ctx` is the most tokens of an item.
    `recompute` keeps only each layer's output and computes the rest twice; by default that is done
    if memory is short. Neither it nor `n_threads` changes a bit of any result.
    """

    def __init__(
        self,
        model: Model,
        *,
        lora: LoRA | None = None,
        trainable: str | Iterable[str] | None = None,
        optimizer: Optimizer = _DEFAULT_OPTIMIZER,
        n_ctx: int = 512,
        n_threads: int | None = None,
        recompute: bool | None = None,
    ) -> None:
        _check_trainable(model)
        self._lora, self._optimizer = lora, _checked(optimizer)
        if lora is not None and trainable is not None:
            raise ValueError("give lora or trainable, not both; LoRA.new takes targets")
        if recompute is not None:
            recompute = arguments.flag("recompute", recompute)
        n_ctx = arguments.integer("n_ctx", n_ctx, 2, 1 << 20)
        adapter = None if lora is None else adapter_of(lora, model)
        self._scales = adapter.scales if adapter else {}
        self._parameters = adapter.parameters() if adapter else _own_copy(model, trainable)
        self._moments = [self._parameters.zeros() for _ in range(n_moments(optimizer))]
        self._gradients = self._parameters.zeros()
        self._position = Position()
        self._lock = threading.Lock()
        self._context = Context(model, n_ctx=n_ctx, n_ubatch=n_ctx, n_threads=n_threads)
        self._handle = handle_of(self._context)
        self._loss = Loss(self._handle, self._parameters, self._scales, recompute)
        handle_of(model).register(self)

    @property
    def n_steps(self) -> int:
        return self._position.n_steps

    @property
    def n_epochs(self) -> int:
        """Those that have been finished."""
        return self._position.n_epochs

    @property
    def model(self) -> Model:
        return self._context.model

    @property
    def lora(self) -> LoRA | None:
        return self._lora

    @property
    def n_ctx(self) -> int:
        return self._context.n_ctx

    @property
    def optimizer(self) -> Optimizer:
        """It may be replaced by one of the same kind, which takes over its moments."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        with self._turn():
            if n_moments(_checked(optimizer)) != len(self._moments):
                raise ValueError("an optimizer of another kind needs a new trainer")
            self._optimizer = optimizer

    def _turn(self) -> "threading.Lock":
        check_open(self)
        if self.lora is not None:
            check_open(self.lora)
        return if_free(self._lock, "trainer")

    def _changed(self) -> None:
        if self.lora is not None:
            handle_of(self.lora).forget_snapshots()

    def _learn(self, examples: Sequence[Example], after: Callable[[float], Position]) -> float:
        """All or nothing. `after` gives the next position, from the batch's summed loss."""
        with self._turn():
            gradients, arrays = self._gradients, (self._parameters, self._gradients, *self._moments)
            total = self._loss.total(examples, gradients)
            norm = math.sqrt(_native.sum_of_squares(gradients.flat, self._loss.call()))
            if not math.isfinite(total) or not math.isfinite(norm):
                what = "a gradient" if math.isfinite(total) else "the loss"
                raise FloatingPointError(
                    f"{what} is not finite at step {self.n_steps}; no weight has changed"
                )
            rule, call = update_rule(self.optimizer, self.n_steps, norm), self._loss.call()
            position = after(total)._replace(n_steps=self.n_steps + 1)
            try:
                _native.update_parameters(rule, [each.flat for each in arrays], call)
            finally:
                # Ctrl-C during the update is raised only after it.
                if call.succeeded:
                    self._position = position
                    self._changed()
        return total / sum(example.n_targets for example in examples)

    def step(self, tokens: Any, labels: Any = None) -> float:
        """Update the weights once, and return the mean loss before that.

        `tokens` is ids, a text or a chat; or a batch of those. Labels align with the tokens, and
        -100 is ignored.
        """
        check_open(self)
        return self._learn(
            batch_examples(self.model, self.n_ctx, tokens, labels), lambda total: self._position
        )

    def gradients(self, tokens: Any, labels: Any = None) -> dict[str, Floats]:
        """Of the mean loss, by GGUF name, unclipped. Nothing changes."""
        with self._turn():
            gradients = self._parameters.zeros()
            self._loss.total(batch_examples(self.model, self.n_ctx, tokens, labels), gradients)
        return dict(gradients)

    def epoch(
        self,
        dataset: Iterable[Any],
        *,
        batch_size: int = 1,
        seed: int = 0,
        on_step: Callable[[int, float], object] | None = None,
        progress: Progress = None,
    ) -> float:
        """Train on every item once, in an order that depends on `seed` and `n_epochs`.

        Returns the mean loss over the labels. After each step it calls `on_step(n_steps, loss)`.
        An epoch that was stopped goes on where it was, if it is given the same arguments.
        """
        check_open(self)
        batch_size = arguments.integer("batch_size", batch_size, 1)
        seed = arguments.integer("seed", seed, 0, 2**32 - 1)
        if on_step is not None and not callable(on_step):
            raise TypeError("on_step must be a function of (step, loss)")
        examples = dataset_examples(self.model, self.n_ctx, dataset)
        # NumPy promises that this generator never changes.
        order = np.random.RandomState([seed, self.n_epochs % 2**32]).permutation(len(examples))
        batches = [order[at : at + batch_size] for at in range(0, len(order), batch_size)]
        name = digest(examples, batch_size, seed)
        now = self._position if self._position.epoch_digest == name else Position(epoch_digest=name)

        def after(n_targets: int, total: float) -> Position:
            nonlocal now
            now = Position(
                0,
                self.n_epochs,
                name,
                now.n_batches + 1,
                now.n_targets + n_targets,
                now.total_loss + total,
            )
            return now if now.n_batches < len(batches) else Position(0, self.n_epochs + 1, name)

        with reporting(progress, f"Epoch {self.n_epochs + 1}", "step") as report:
            for batch in batches[min(now.n_batches, len(batches) - 1) :]:
                report(now.n_batches, len(batches))
                chosen = [examples[index] for index in batch]
                loss = self._learn(chosen, partial(after, sum(each.n_targets for each in chosen)))
                annotate(report, f"loss {loss:.4f}")
                if on_step is not None:
                    on_step(self.n_steps, loss)
            report(len(batches), len(batches))
        return now.total_loss / now.n_targets

    def evaluate(self, dataset: Iterable[Any], *, progress: Progress = None) -> float:
        """The mean loss over the labels. Nothing changes."""
        check_open(self)
        examples, totals = dataset_examples(self.model, self.n_ctx, dataset), []
        groups = list(packed(examples, self.n_ctx))
        with reporting(progress, "Evaluating", "batch") as report:
            for group in groups:
                with self._turn():
                    totals.append(self._loss.total(group))
                report(len(totals), len(groups))
        return math.fsum(totals) / sum(example.n_targets for example in examples)

    def save(
        self, path: PathLike, *, quantize: str | None = None, progress: Progress = None
    ) -> None:
        """Write the trained model as one GGUF file, with any adapter merged in.

        The weights that have changed are float32, unless `quantize` names a type for the file.
        """
        if quantize is not None:
            quantize = arguments.one_of("quantize", str(quantize).lower(), FILE_TYPES)
        with self._turn(), reporting(progress, "Saving", "B") as report:
            changed: dict[str, Callable[[], Floats]]
            if self.lora is None:
                changed = {name: array.view for name, array in self._parameters.items()}
            else:
                changed = {
                    name: partial(merged, self.model, name, factors)
                    for name, factors in handle_of(self.lora).factors().items()
                }
            # An adapter changes only one of the two uses of a tied matrix.
            untied = not self._scales.keys().isdisjoint((EMBEDDINGS, HEAD))
            write_changed(arguments.path(path), self.model, changed, untied, quantize, report)

    def _checkpoint(self) -> Checkpoint:
        setup = {
            "model": self.model.fingerprint,
            "set of trained weights": {name: list(x.shape) for name, x in self._parameters.items()},
            "LoRA alpha": self._scales,
            "kind of optimizer": len(self._moments),
        }
        return Checkpoint(setup, self._position, [self._parameters, *self._moments])

    def save_checkpoint(self, path: PathLike) -> None:
        """All that `load_checkpoint` needs to go on with the same bits."""
        with self._turn():
            write_checkpoint(arguments.path(path), self._checkpoint())

    def load_checkpoint(self, path: PathLike) -> None:
        """Into a trainer of the same model, weights and kind of optimizer, which keeps its `lr`."""
        with self._turn():
            _, position, (values, *moments) = read_checkpoint(
                arguments.path(path), self._checkpoint()
            )
            try:
                self._parameters.flat[:] = values.flat
            finally:
                self._moments, self._position = moments, position
                self._changed()

    def close(self) -> None:
        """Free its memory. An adapter keeps what it has learnt."""
        self._context.close()
        self._loss.close()
        self._parameters = self._gradients = Parameters({})
        self._moments = []

    def _describe(self) -> str:
        return f"{self._parameters.flat.size:,} parameters, {self.n_steps} steps"


def position_of(trainer: Trainer) -> Position:
    return trainer._position  # noqa: SLF001
