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
from llamacy.cli.tables import FORMATS, Wanted, format_of, naming_rows, read_rows, read_text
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
    add("--rank", type=int, default=8, help="of the adapter (8)")
    add("--alpha", type=float, default=16, help="of the adapter (16)")
    add("--lr", type=float, help="AdamW's rate (2e-4, or 2e-5 with --full)")
    add("--epochs", type=int, default=1, help="default: 1")
    add("--batch-size", type=int, default=1, help="default: 1")
    add("-c", "--n-ctx", type=int, default=512, help="the most tokens of an item (512)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--eval", metavar="FILE", help="held-out data, whose loss is shown after each epoch")
    add("--format", choices=FORMATS, help="default: by the file's suffix")
    add("--column", help="the CSV column or JSON key to learn")


def _items(model: Model, path: str, arguments: argparse.Namespace) -> list[Any]:
    """Checked now, so that a bad one is named by its line."""
    from llamacy.training.examples import dataset_examples

    column_applies = arguments.column is not None and path == arguments.data
    if format_of(path, arguments.format) == "text" and not column_applies:
        ids = model.tokenizer.encode(read_text(path), add_special=False).tolist()
        start = [model.tokenizer.bos_id] * vocabulary_of(model.tokenizer).add_bos
        step = arguments.n_ctx - len(start)
        windows = [start + ids[at : at + step] for at in range(0, len(ids), step)]
        if not (windows := [window for window in windows if len(window) > 1]):
            raise ValueError(f"{path} has no text to learn")
        return windows
    # A prompt is not among the usual names: without its reply, it is not what is to be learnt.
    rows, unit = read_rows(path, arguments.format, Wanted(arguments.column, ("messages", "text")))
    with naming_rows(f"{path}: {unit}", rows):
        dataset_examples(model, arguments.n_ctx, items := [row.value for row in rows])
    return items


def _resume(
    trainer: "Trainer", items: list[Any], checkpoint: Path, arguments: argparse.Namespace
) -> None:
    from llamacy.training.examples import dataset_examples, digest
    from llamacy.training.trainer import position_of

    examples = dataset_examples(trainer.model, trainer.n_ctx, items)
    try:
        trainer.load_checkpoint(checkpoint)
        ours = digest(examples, arguments.batch_size, arguments.seed)
        if position_of(trainer).epoch_digest not in ("", ours):
            raise StateError("the checkpoint has other data, or another --batch-size or --seed")
    except StateError as error:
        raise StateError(f"{error}; delete {checkpoint} to start again") from None
    print(f"llamacy: going on from step {trainer.n_steps}, in {checkpoint}", file=sys.stderr)


def _trainer(model: Model, arguments: argparse.Namespace) -> "Trainer":
    from llamacy.training.optimizers import AdamW
    from llamacy.training.trainer import Trainer

    lr = arguments.lr if arguments.lr is not None else 2e-5 if arguments.full else 2e-4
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
    saved = time.monotonic()

    def save_now_and_then(step: int, loss: float) -> None:
        nonlocal saved
        if time.monotonic() - saved > _CHECKPOINT_SECONDS:
            trainer.save_checkpoint(checkpoint)
            saved = time.monotonic()

    def measured() -> list[str]:
        return [f"held-out loss {trainer.evaluate(held_out):.4f}"] if held_out else []

    for line in measured():
        print(f"at the start: {line}", flush=True)
    while trainer.n_epochs < arguments.epochs:
        loss = trainer.epoch(
            items, batch_size=arguments.batch_size, seed=arguments.seed, on_step=save_now_and_then
        )
        print(", ".join([f"epoch {trainer.n_epochs}: loss {loss:.4f}", *measured()]), flush=True)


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
        items = _items(model, arguments.data, arguments)
        held_out = _items(model, arguments.eval, arguments) if arguments.eval else []
        if checkpoint.exists():
            _resume(trainer, items, checkpoint, arguments)
        try:
            _train(trainer, items, held_out, checkpoint, arguments)
            (trainer if trainer.lora is None or arguments.merge else trainer.lora).save(output)
        except (KeyboardInterrupt, SystemExit, OSError):
            trainer.save_checkpoint(checkpoint)
            print(
                f"llamacy: step {trainer.n_steps} is in {checkpoint}; run this again to go on",
                file=sys.stderr,
            )
            raise
        checkpoint.unlink(missing_ok=True)
