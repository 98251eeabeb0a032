"""The Trainer, which fine-tunes a model's weights or a LoRA adapter."""

import math
import re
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
from llamacy.training.examples import (
    Example,
    ItemReader,
    batch_examples,
    dataset_examples,
    epoch_digest,
    is_one_item,
    pack_examples,
    with_weights,
)
from llamacy.training.loss import Loss
from llamacy.training.merging import merged_weights, write_trained_model
from llamacy.training.optimizers import AdamW, Optimizer, n_moments, update_rule

_DEFAULT_OPTIMIZER = AdamW(lr=1e-4)
# These tensors are settings, which transformers does not train either, or serve another head.
_FIXED = re.compile(r"^(rope_|cls\.|dense\.)|\.(exp_probs_b|layer_output_scale)\.")


def _check_trainable(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"a trainer needs a Model, not {type(model).__name__}")
    check_open(model)
    definition = handle_of(model).definition
    if definition.classifier and not definition.decodes:
        raise UnsupportedError("this model has a classifier in place of the head that is trained")
    if definition.encodes or not definition.causal:
        raise UnsupportedError(
            f"llamacy trains causal decoder-only models, "
            f"and this {model.architecture} model is not one"
        )
    if handle_of(model).weights.offload.device:
        raise UnsupportedError("training runs on the CPU; open the model with device='cpu'")


def _checked_optimizer(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be llamacy's AdamW or SGD, not {optimizer!r:.60}")
    return optimizer


def _copy_weights(model: Model, trainable: str | Iterable[str] | None) -> Parameters:
    entries = handle_of(model).weights.entries
    taken = handle_of(model).definition.declared.taken
    names = [name for name in entries if name in taken and not _FIXED.search(name)]
    chosen = names if trainable is None else matching("trainable", trainable, names)
    parameters = Parameters({name: entries[name].shape for name in chosen})
    for name, array in parameters.items():
        handle_of(model).weights.constants[name].tensor.read(array)
    return parameters


class Trainer(Resource[Executor]):
    """Fine-tunes a LoRA adapter, or a float32 copy of a model's weights, on the CPU.

    The model itself never changes. Neither `n_threads` nor `recompute` changes a bit of any result.

    Args:
        model: A causal decoder-only model, opened on the CPU.
        lora: The adapter to train, in place. With None, the `trainable` weights are trained.
        trainable: One or more globs over GGUF names that choose the weights; by default all. It
            cannot be given with `lora`.
        optimizer: An `AdamW` or an `SGD`.
        n_ctx: The most tokens of one item.
        n_threads: The number of threads; by default `cpu_info().n_threads`.
        recompute: Whether to use activation checkpointing, which keeps only each layer's output and
            computes the rest twice. By default it is used if the activations would take over half
            of the free memory.
        parse_special: Whether the spelling of a special token in an item becomes that token.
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
        parse_special: bool = False,
    ) -> None:
        _check_trainable(model)
        self._lora, self._optimizer = lora, _checked_optimizer(optimizer)
        if lora is not None and trainable is not None:
            raise ValueError("give lora or trainable, not both; LoRA.new takes targets")
        if recompute is not None:
            recompute = arguments.flag("recompute", recompute)
        n_ctx = arguments.integer("n_ctx", n_ctx, 2, 1 << 20)
        self._reader = ItemReader(model, n_ctx, arguments.flag("parse_special", parse_special))
        adapter = None if lora is None else adapter_of(lora, model)
        self._lora_scales = adapter.scales if adapter else {}
        self._parameters = adapter.parameters() if adapter else _copy_weights(model, trainable)
        self._moments = [self._parameters.zeros() for _ in range(n_moments(optimizer))]
        self._gradients = self._parameters.zeros()
        self._position = Position()
        self._lock = threading.Lock()
        self._context = Context(model, n_ctx=n_ctx, n_ubatch=n_ctx, n_threads=n_threads)
        self._handle = handle_of(self._context)
        self._loss = Loss(self._handle, self._parameters, self._lora_scales, recompute)
        handle_of(model).register(self)

    @property
    def n_steps(self) -> int:
        """The number of optimizer steps taken so far."""
        return self._position.n_steps

    @property
    def n_epochs(self) -> int:
        """The number of epochs finished so far."""
        return self._position.n_epochs

    @property
    def model(self) -> Model:
        """The base model, which training does not change."""
        return self._context.model

    @property
    def lora(self) -> LoRA | None:
        """The adapter that is being trained, or None if the weights themselves are."""
        return self._lora

    @property
    def n_ctx(self) -> int:
        """The most tokens of one item."""
        return self._context.n_ctx

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer. It may be set to another of the same kind, which keeps the moments."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        with self._locked():
            if n_moments(_checked_optimizer(optimizer)) != len(self._moments):
                raise ValueError("an optimizer of another kind needs a new trainer")
            self._optimizer = optimizer

    def _locked(self) -> "threading.Lock":
        """Returns the lock for a `with` block, or raises if the trainer is closed or busy."""
        check_open(self)
        if self.lora is not None:
            check_open(self.lora)
        return if_free(self._lock, "trainer")

    def _parameters_changed(self) -> None:
        if self.lora is not None:
            handle_of(self.lora).forget_snapshots()

    def _update(
        self, examples: Sequence[Example], next_position: Callable[[float], Position]
    ) -> float:
        """Takes one optimizer step, all or nothing, and returns the mean loss before it.

        `next_position` is given the batch's summed loss, and returns the position after the step.
        """
        with self._locked():
            gradients, arrays = self._gradients, (self._parameters, self._gradients, *self._moments)
            total = self._loss.total(examples, gradients)
            norm = math.sqrt(_native.sum_of_squares(gradients.flat, self._loss.new_call()))
            if not math.isfinite(total) or not math.isfinite(norm):
                what = "a gradient" if math.isfinite(total) else "the loss"
                raise FloatingPointError(
                    f"{what} is not finite at step {self.n_steps}; no weight has changed"
                )
            rule, call = update_rule(self.optimizer, self.n_steps, norm), self._loss.new_call()
            position = next_position(total)._replace(n_steps=self.n_steps + 1)
            try:
                _native.update_parameters(rule, [each.flat for each in arrays], call)
            finally:
                # Ctrl-C during the update is raised after it ends, and the step must still count.
                if call.succeeded:
                    self._position = position
                    self._parameters_changed()
        return total / sum(example.n_targets for example in examples)

    def _examples(self, tokens: Any, labels: Any, weights: Any = None) -> list[Example]:
        examples = batch_examples(self._reader, tokens, labels)
        return with_weights(examples, weights, is_one_item(tokens, labels))

    def step(self, tokens: Any, labels: Any = None, *, weights: Any = None) -> float:
        """Updates the weights once, and returns the mean loss from before the update.

        Args:
            tokens: Token ids, a text, a chat or a row; or a batch of those. Without labels,
                every token after the first is learnt, or in a chat the assistant's turns.
            labels: A label for each token, `[n_tokens]`; or for a batch, a list of those. They
                align with the tokens and are shifted inside. A label of -100 is ignored.
            weights: A factor of either sign on each item's loss; or for an item, an array with one
                for each of its labels, as `logprobs` has them, or for each of its tokens. The mean
                loss is then the weighted sum, divided by the number of labels in the batch.
        """
        check_open(self)
        return self._update(self._examples(tokens, labels, weights), lambda total: self._position)

    def gradients(
        self, tokens: Any, labels: Any = None, *, weights: Any = None
    ) -> dict[str, Floats]:
        """Returns the gradient of the mean loss for each trained weight, before clipping.

        The keys are GGUF names, with ".lora_a" or ".lora_b" added for an adapter, and each array
        has its weight's shape. `tokens`, `labels` and `weights` are as in `step`. Nothing changes.
        """
        with self._locked():
            gradients = self._parameters.zeros()
            self._loss.total(self._examples(tokens, labels, weights), gradients)
        return dict(gradients)

    def logprobs(self, tokens: Any, labels: Any = None) -> Any:
        """Returns the log-probabilities of an item's labels, `[n_labels]`; for a batch, a list.

        They are those of the weights as trained so far. `tokens` and `labels` are as in `step`.
        """
        with self._locked():
            logprobs = self._loss.logprobs(self._examples(tokens, labels))
        return logprobs[0] if is_one_item(tokens, labels) else logprobs

    def input_gradients(self, tokens: Any, labels: Any = None) -> Any:
        """Returns the gradient of an item's loss for each token's vector, `[n_tokens, n_embd]`.

        Those are the vectors that `Batch(embeddings=...)` takes in place of the tokens. `tokens`
        and `labels` are as in `step`, and a batch gives a list, each of its item's own mean loss.
        """
        with self._locked():
            gradients = list(map(self._loss.input_gradients, self._examples(tokens, labels)))
        return gradients[0] if is_one_item(tokens, labels) else gradients

    def epoch(
        self,
        dataset: Iterable[Any],
        *,
        batch_size: int = 1,
        seed: int = 0,
        on_step: Callable[[int, float], object] | None = None,
        progress: Progress = None,
    ) -> float:
        """Trains on every item of a dataset once, and returns the mean loss over the labels.

        An epoch that was interrupted resumes if it is given the same data, `batch_size` and `seed`.

        Args:
            dataset: Items, each a text, token ids, a list of messages, a `(tokens, labels)` pair,
                or a row such as `{"prompt": ..., "completion": ...}`.
            batch_size: The number of items in a step.
            seed: With `n_epochs`, it sets the order in which the items are shuffled.
            on_step: A function to call with `(n_steps, loss)` after each step.
            progress: Whether to show a bar, or a function to call with (done, total). None shows a
                bar for slow work, in a terminal or notebook.
        """
        check_open(self)
        batch_size = arguments.integer("batch_size", batch_size, 1)
        seed = arguments.integer("seed", seed, 0, 2**32 - 1)
        if on_step is not None and not callable(on_step):
            raise TypeError("on_step must be a function of (step, loss)")
        examples = dataset_examples(self._reader, dataset)
        # NumPy keeps RandomState's numbers the same in every version, and so the order too.
        order = np.random.RandomState([seed, self.n_epochs % 2**32]).permutation(len(examples))
        batches = [order[at : at + batch_size] for at in range(0, len(order), batch_size)]
        digest = epoch_digest(examples, batch_size, seed)
        resuming = self._position.epoch_digest == digest
        so_far = self._position if resuming else Position(epoch_digest=digest)

        def next_position(n_targets: int, total: float) -> Position:
            # `_update` fills in `n_steps`.
            nonlocal so_far
            so_far = Position(
                n_epochs=self.n_epochs,
                epoch_digest=digest,
                n_batches=so_far.n_batches + 1,
                n_targets=so_far.n_targets + n_targets,
                total_loss=so_far.total_loss + total,
            )
            if so_far.n_batches < len(batches):
                return so_far
            return Position(n_epochs=self.n_epochs + 1, epoch_digest=digest)

        with reporting(progress, f"Epoch {self.n_epochs + 1}", "step") as report:
            for batch in batches[min(so_far.n_batches, len(batches) - 1) :]:
                report(so_far.n_batches, len(batches))
                chosen = [examples[index] for index in batch]
                n_targets = sum(example.n_targets for example in chosen)
                loss = self._update(chosen, partial(next_position, n_targets))
                annotate(report, f"loss {loss:.4f}")
                if on_step is not None:
                    on_step(self.n_steps, loss)
            report(len(batches), len(batches))
        return so_far.total_loss / so_far.n_targets

    def evaluate(self, dataset: Iterable[Any], *, progress: Progress = None) -> float:
        """Returns the mean loss over the labels of a dataset, without changing any weight.

        `dataset` and `progress` are as in `epoch`.
        """
        check_open(self)
        examples, totals = dataset_examples(self._reader, dataset), []
        groups = list(pack_examples(examples, self.n_ctx))
        with reporting(progress, "Evaluating", "batch") as report:
            for group in groups:
                with self._locked():
                    totals.append(self._loss.total(group))
                report(len(totals), len(groups))
        return math.fsum(totals) / sum(example.n_targets for example in examples)

    def save(
        self, path: PathLike, *, quantize: str | None = None, progress: Progress = None
    ) -> None:
        """Writes the trained model as one GGUF file, with any adapter merged in.

        Args:
            path: The file to write.
            quantize: The type of the whole file, such as "q8_0". With None, the weights that have
                changed are float32 and the others keep their types.
            progress: Whether to show a bar, or a function to call with (done, total). None shows a
                bar for slow work, in a terminal or notebook.
        """
        if quantize is not None:
            quantize = arguments.one_of("quantize", str(quantize).lower(), FILE_TYPES)
        with self._locked(), reporting(progress, "Saving", "B") as report:
            changed: dict[str, Callable[[], Floats]]
            if self.lora is None:
                changed = {name: array.view for name, array in self._parameters.items()}
            else:
                changed = merged_weights(self.model, handle_of(self.lora).factors())
            # An adapter changes the embeddings and the head separately, so they cannot stay tied.
            untie_head = not self._lora_scales.keys().isdisjoint((EMBEDDINGS, HEAD))
            write_trained_model(
                arguments.path(path), self.model, changed, untie_head, quantize, report
            )

    def _checkpoint(self) -> Checkpoint:
        setup = {
            "model": self.model.fingerprint,
            "set of trained weights": {name: list(x.shape) for name, x in self._parameters.items()},
            "LoRA alpha": self._lora_scales,
            "kind of optimizer": len(self._moments),
        }
        return Checkpoint(setup, self._position, [self._parameters, *self._moments])

    def save_checkpoint(self, path: PathLike) -> None:
        """Writes to `path` all that `load_checkpoint` needs to resume with the same bits.

        That is the trained weights, the optimizer's moments, the counts and the place in an epoch.
        """
        with self._locked():
            write_checkpoint(arguments.path(path), self._checkpoint())

    def load_checkpoint(self, path: PathLike) -> None:
        """Restores the state that `save_checkpoint` wrote to `path`.

        The model, trained weights, LoRA alpha and kind of optimizer must match, or it raises
        StateError and changes nothing. This trainer keeps its own optimizer settings, such as `lr`.
        """
        with self._locked():
            _, position, (values, *moments) = read_checkpoint(
                arguments.path(path), self._checkpoint()
            )
            try:
                self._parameters.flat[:] = values.flat
            finally:
                self._moments, self._position = moments, position
                self._parameters_changed()

    def close(self) -> None:
        """Frees the trainer's memory. An adapter keeps what it has learnt."""
        self._context.close()
        self._loss.close()
        self._parameters = self._gradients = Parameters({})
        self._moments = []

    def _describe(self) -> str:
        return f"{self._parameters.flat.size:,} parameters, {self.n_steps} steps"


def position_of(trainer: Trainer) -> Position:
    return trainer._position  # noqa: SLF001
