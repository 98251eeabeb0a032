"""Fine-tune a model on a text, or on a file of texts or chats."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamacy._support import arguments as checks
from llamacy._support.files import writable
from llamacy.cli.options import add_model_options, add_thread_option, model_source
from llamacy.cli.tables import FORMATS, ColumnChoice, errors_by_row, format_of, read_rows, read_text
from llamacy.errors import StateError
from llamacy.model import Model
from llamacy.runtime.lora import LoRA
from llamacy.tokenizer import vocabulary_of

if TYPE_CHECKING:
    from llamacy.training.trainer import Trainer

_CHECKPOINT_SECONDS = 600


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", help="a text, which is cut into windows; or JSONL or CSV, with an item a row")
    add("-o", "--output", required=True, help="a GGUF file: the adapter, or else the whole model")
    add_model_options(parser)
    add_thread_option(parser)
    add("--full", action="store_true", help="train the weights themselves, not an adapter")
    add("--merge", action="store_true", help="write the model with the adapter merged in")
    add("--targets", nargs="+", metavar="GLOB", help="the weights to train or adapt")
    add("--rank", type=int, default=8, help="the adapter's rank (8)")
    add("--alpha", type=float, default=16, help="the adapter's alpha (16)")
    add("--lr", type=float, help="AdamW's learning rate (2e-4, or 2e-5 with --full)")
    add("--epochs", type=int, default=1, help="default: 1")
    add("--batch-size", type=int, default=1, help="default: 1")
    add("-c", "--n-ctx", type=int, default=512, help="the most tokens of an item (512)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--eval", metavar="FILE", help="held-out data, whose loss is shown after each epoch")
    add("--format", choices=FORMATS, help="default: by the file's suffix")
    add("--column", help="the CSV column or JSON key to learn")


def _read_items(model: Model, path: str, arguments: argparse.Namespace) -> list[Any]:
    """Reads a file's items to train on, and checks rows here so that an error can name the line."""
    from llamacy.training.examples import dataset_examples

    column_applies = arguments.column is not None and path == arguments.data
    if format_of(path, arguments.format) == "text" and not column_applies:
        ids = model.tokenizer.encode(read_text(path), add_special=False).tolist()
        bos = [model.tokenizer.bos_id] if vocabulary_of(model.tokenizer).add_bos else []
        step = arguments.n_ctx - len(bos)
        windows = [bos + ids[at : at + step] for at in range(0, len(ids), step)]
        # A window of one token has no label.
        windows = [window for window in windows if len(window) > 1]
        if not windows:
            raise ValueError(f"{path} has no text to learn")
        return windows
    # "prompt" is not a default column here, since a prompt lacks the reply that is to be learnt.
    rows, unit = read_rows(
        path, arguments.format, ColumnChoice(arguments.column, ("messages", "text"))
    )
    items = [row.value for row in rows]
    with errors_by_row(f"{path}: {unit}", rows):
        dataset_examples(model, arguments.n_ctx, items)
    return items


def _resume(
    trainer: "Trainer", items: list[Any], checkpoint: Path, arguments: argparse.Namespace
) -> None:
    """Loads the checkpoint of an interrupted run, which must have had the same data."""
    from llamacy.training.examples import dataset_examples, epoch_digest
    from llamacy.training.trainer import position_of

    examples = dataset_examples(trainer.model, trainer.n_ctx, items)
    try:
        trainer.load_checkpoint(checkpoint)
        expected = epoch_digest(examples, arguments.batch_size, arguments.seed)
        if position_of(trainer).epoch_digest not in ("", expected):
            raise StateError("the checkpoint has other data, or another --batch-size or --seed")
    except StateError as error:
        raise StateError(f"{error}; delete {checkpoint} to start again") from None
    print(f"llamacy: going on from step {trainer.n_steps}, in {checkpoint}", file=sys.stderr)


def _trainer(model: Model, arguments: argparse.Namespace) -> "Trainer":
    from llamacy.training.optimizers import AdamW
    from llamacy.training.trainer import Trainer

    default_lr = 2e-5 if arguments.full else 2e-4
    lr = default_lr if arguments.lr is None else arguments.lr
    make = partial(
        Trainer,
        model,
        optimizer=AdamW(lr, max_grad_norm=1),
        n_ctx=arguments.n_ctx,
        n_threads=arguments.threads,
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
        print(f"at the start: held-out loss {trainer.evaluate(held_out):.4f}", flush=True)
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
    if arguments.full and (arguments.merge or (arguments.rank, arguments.alpha) != (8, 16)):
        raise ValueError("--full trains no adapter, so it takes no --rank, --alpha or --merge")
    output = writable(checks.path(arguments.output))
    checkpoint = output.with_name(f"{output.name}.checkpoint")
    source, quantize = model_source(arguments.model, arguments.quantize)
    for given in (source, arguments.data, arguments.eval):
        if given and checks.path(given).resolve() == output:
            raise ValueError(f"the output would replace {given}")
    with Model(source, quantize=quantize) as model, _trainer(model, arguments) as trainer:
        items = _read_items(model, arguments.data, arguments)
        held_out = _read_items(model, arguments.eval, arguments) if arguments.eval else []
        if checkpoint.exists():
            _resume(trainer, items, checkpoint, arguments)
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
