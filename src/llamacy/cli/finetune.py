"""Fine-tune a model on a text, or on a file of texts or chats."""

import argparse
import math
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from llamacy._support import arguments as checks
from llamacy._support import exact
from llamacy._support.files import writable
from llamacy.cli.options import add_model_options, add_thread_option, model_source
from llamacy.cli.tables import add_format_options
from llamacy.cli.training_data import read_items
from llamacy.errors import ContextFullError, StateError
from llamacy.model import Model
from llamacy.runtime.lora import LoRA

if TYPE_CHECKING:
    from llamacy.training.optimizers import AdamW
    from llamacy.training.trainer import Trainer

_CHECKPOINT_SECONDS = 600


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", help="a text, which is cut into windows; or a table, with an item a row")
    add("-o", "--output", required=True, help="a GGUF file: the adapter, or else the whole model")
    add_model_options(parser)
    add_thread_option(parser)
    add("--full", action="store_true", help="train the weights themselves, not an adapter")
    add("--merge", action="store_true", help="write the model with the adapter merged in")
    add(
        "--targets",
        nargs="+",
        metavar="GLOB",
        help="the weights to train; for an adapter, also modules such as q_proj",
    )
    add("--rank", type=int, default=8, help="the adapter's rank (8)")
    add("--alpha", type=float, default=16, help="the adapter's alpha (16)")
    add("--lr", type=float, help="AdamW's learning rate (2e-4, or 2e-5 with --full)")
    add(
        "--warmup",
        type=float,
        default=0,
        metavar="SHARE",
        help="of the steps, to raise the rate in (0)",
    )
    add(
        "--decay",
        choices=("none", "linear", "cosine"),
        default="none",
        help="of the rate to 0 after that (none)",
    )
    add("--epochs", type=int, default=1, help="default: 1")
    add("--batch-size", type=int, default=1, help="default: 1")
    add("-c", "--n-ctx", type=int, default=512, help="the most tokens of an item (512)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--eval", metavar="FILE", help="held-out data, whose loss is shown after each epoch")
    add(
        "--validation",
        type=float,
        default=0,
        metavar="SHARE",
        help="of the items, to hold out in place of --eval",
    )
    add("--parse-special", action="store_true", help="parse special tokens in the data")
    add_format_options(parser, "the one column or JSON key to learn")


def _resume(
    trainer: "Trainer", readings: list[list[Any]], checkpoint: Path, arguments: argparse.Namespace
) -> int:
    """Loads the checkpoint of an interrupted run, and says which reading of the data that had."""
    from llamacy.training.examples import ItemReader, dataset_examples, epoch_digest
    from llamacy.training.trainer import position_of

    reader = ItemReader(trainer.model, trainer.n_ctx, arguments.parse_special)

    def was_used(items: list[Any]) -> bool:
        with suppress(ValueError, TypeError, ContextFullError):
            examples = dataset_examples(reader, _split(items, arguments)[0])
            digest = epoch_digest(examples, arguments.batch_size, arguments.seed)
            return position_of(trainer).epoch_digest in ("", digest)
        return False

    try:
        trainer.load_checkpoint(checkpoint)
        used = next((index for index, items in enumerate(readings) if was_used(items)), None)
        if used is None:
            raise StateError(
                "the checkpoint has other data, or another --batch-size, --seed or --validation"
            )
    except StateError as error:
        raise StateError(f"{error}; delete {checkpoint} to start again") from None
    print(f"llamacy: going on from step {trainer.n_steps}, in {checkpoint}", file=sys.stderr)
    return used


def _optimizer(arguments: argparse.Namespace, n_steps: int) -> "AdamW":
    """Returns AdamW with transformers' schedule for a run of so many steps."""
    from llamacy.training.optimizers import AdamW

    default_lr = 2e-5 if arguments.full else 2e-4
    peak = checks.number("--lr", default_lr if arguments.lr is None else arguments.lr, 0)
    n_warming = math.ceil(arguments.warmup * n_steps)

    def rate(step: int) -> float:
        if step < n_warming:
            return float(peak * step / n_warming)
        done = min((step - n_warming) / max(n_steps - n_warming, 1), 1)
        cosine = (1 + exact.cos(math.pi * done)) / 2
        shares: dict[str, float] = {"none": 1, "linear": 1 - done, "cosine": cosine}
        return peak * shares[arguments.decay]

    return AdamW(rate, max_grad_norm=1)


def _split(items: list[Any], arguments: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    """Returns the items to learn and those of --validation, each in the file's order."""
    if (count := math.ceil(arguments.validation * len(items))) >= len(items):
        raise ValueError(f"--validation leaves none of the {len(items)} items to learn")
    is_held = np.random.RandomState(arguments.seed).permutation(len(items)) < count
    return list(compress(items, ~is_held)), list(compress(items, is_held))


def _trainer(model: Model, arguments: argparse.Namespace) -> "Trainer":
    from llamacy.training.trainer import Trainer

    make = partial(
        Trainer,
        model,
        optimizer=_optimizer(arguments, 1),
        n_ctx=arguments.n_ctx,
        n_threads=arguments.threads,
        parse_special=arguments.parse_special,
    )
    if arguments.full:
        return make(trainable=arguments.targets)
    return make(
        lora=LoRA.new(
            model,
            rank=arguments.rank,
            alpha=arguments.alpha,
            targets=arguments.targets,
            seed=arguments.seed,
        )
    )


def _train(
    trainer: "Trainer",
    items: list[Any],
    held_out: list[Any],
    checkpoint: Path,
    arguments: argparse.Namespace,
) -> None:
    last_saved = time.monotonic()

    def save_periodically(step: int, loss: float) -> None:
        nonlocal last_saved
        if time.monotonic() - last_saved > _CHECKPOINT_SECONDS:
            trainer.save_checkpoint(checkpoint)
            last_saved = time.monotonic()

    if held_out:
        when = f"step {trainer.n_steps}" if trainer.n_steps else "the start"
        print(f"at {when}: held-out loss {trainer.evaluate(held_out):.4f}", flush=True)
    while trainer.n_epochs < arguments.epochs:
        loss = trainer.epoch(
            items, batch_size=arguments.batch_size, seed=arguments.seed, on_step=save_periodically
        )
        line = f"epoch {trainer.n_epochs}: loss {loss:.4f}"
        if held_out:
            line += f", held-out loss {trainer.evaluate(held_out):.4f}"
        print(line, flush=True)


def execute(arguments: argparse.Namespace) -> None:
    checks.integer("--epochs", arguments.epochs, 1)
    checks.integer("--seed", arguments.seed, 0, 2**32 - 1)
    checks.number("--warmup", arguments.warmup, 0, 1)
    if checks.number("--validation", arguments.validation, 0, 1) and arguments.eval:
        raise ValueError("give --validation or --eval, not both")
    if arguments.full and (arguments.merge or (arguments.rank, arguments.alpha) != (8, 16)):
        raise ValueError("--full trains no adapter, so it takes no --rank, --alpha or --merge")
    output = writable(checks.path(arguments.output))
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    source, quantize = model_source(arguments.model, arguments.quantize)
    for given in (source, arguments.data, arguments.eval):
        if given and checks.path(given).resolve() == output:
            raise ValueError(f"the output would replace {given}")
    with Model(source, quantize=quantize) as model, _trainer(model, arguments) as trainer:
        data = read_items(model, arguments.data, arguments)
        used = _resume(trainer, data.readings, checkpoint, arguments) if checkpoint.exists() else 0
        items, held_out = _split(data.checked(used), arguments)
        n_batches = math.ceil(len(items) / checks.integer("--batch-size", arguments.batch_size, 1))
        if arguments.warmup and arguments.epochs * n_batches == 1:
            raise ValueError("--warmup starts at a rate of 0, so a run of one step learns nothing")
        trainer.optimizer = _optimizer(arguments, arguments.epochs * n_batches)
        if arguments.eval:
            held_out = read_items(model, arguments.eval, arguments).checked(used)
        try:
            _train(trainer, items, held_out, checkpoint, arguments)
            if trainer.lora is None or arguments.merge:
                trainer.save(output)
            else:
                trainer.lora.save(output)
        except (KeyboardInterrupt, SystemExit, OSError):
            trainer.save_checkpoint(checkpoint)
            print(
                f"llamacy: step {trainer.n_steps} is in {checkpoint}; run this again to go on",
                file=sys.stderr,
            )
            raise
        checkpoint.unlink(missing_ok=True)
