"""Time prompts and generation, as llama-bench does under the same flags."""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from llamacy._support.cpu import cpu_info, default_threads
from llamacy._support.resource import handle_of
from llamacy.cli.options import add_device_options, add_model_options, open_model
from llamacy.context import Context
from llamacy.model import Model
from llamacy.runtime.batch import Batch

_CALL_TOKENS = 2048


def _counts(text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected counts with commas between, not {text!r}")
    return [int(part) for part in text.split(",")]


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_device_options(parser)
    for flags, default, meaning in (
        (("-p", "--n-prompt"), "512", "prompt lengths"),
        (("-n", "--n-gen"), "128", "tokens to generate"),
        (("-d", "--n-depth"), "0", "tokens already in the cache"),
        (("-s", "--n-seq"), "1", "sequences at once"),
        (("-t", "--threads"), str(default_threads()), "thread counts"),
    ):
        parser.add_argument(*flags, type=_counts, default=default, help=f"{meaning} ({default})")
    parser.add_argument("-r", "--repetitions", type=int, default=5, help="default: 5")
    parser.add_argument("--no-warmup", action="store_true")
    parser.add_argument("--kv-type", default="f16", help="the cache's type (f16)")
    parser.add_argument("-o", "--output", choices=("md", "json", "jsonl"), default="md")


class _Test(NamedTuple):
    """One combination of the flags. It times prefill if `n_prompt` is above 0, or else decode."""

    n_threads: int
    n_depth: int
    n_seq: int
    n_prompt: int
    n_gen: int


def _rates(context: Context, test: _Test, repetitions: int, warm_up: bool) -> list[float]:
    """Returns the tokens a second, over all sequences, of each repetition of a test."""
    random = np.random.default_rng(0)

    def time_decoding(n_tokens: int, call_size: int) -> float:
        """Appends `n_tokens` random tokens to each sequence, and returns the seconds taken."""
        tokens = random.integers(context.model.n_vocab, size=(n_tokens, test.n_seq))
        batches = [
            Batch.from_sequences(tokens[at : at + call_size].T)
            for at in range(0, n_tokens, call_size)
        ]
        start = time.perf_counter()
        for batch in batches:
            context.decode(batch)
        return time.perf_counter() - start

    count, call_size = (test.n_prompt, _CALL_TOKENS) if test.n_prompt else (test.n_gen, 1)
    if warm_up:
        time_decoding(test.n_prompt or 1, call_size)
        context.memory.clear()
    time_decoding(test.n_depth, _CALL_TOKENS)
    rates = []
    for _ in range(repetitions):
        for seq_id in range(test.n_seq):
            context.memory.remove(seq_id, test.n_depth)
        rates.append(count * test.n_seq / time_decoding(count, call_size))
    return rates


def _records(model: Model, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Runs each test, and yields its result under the keys that llama-bench uses."""
    sizes = [(n, 0) for n in arguments.n_prompt if n] + [(0, n) for n in arguments.n_gen if n]
    for n_threads, n_depth, n_seq, (n_prompt, n_gen) in itertools.product(
        arguments.threads, arguments.n_depth, arguments.n_seq, sizes
    ):
        test = _Test(n_threads, n_depth, n_seq, n_prompt, n_gen)
        n_ctx = (test.n_prompt + test.n_gen + test.n_depth) * test.n_seq
        with Context(
            model, n_ctx=n_ctx, n_threads=test.n_threads, kv_type=arguments.kv_type
        ) as context:
            rates = _rates(context, test, arguments.repetitions, not arguments.no_warmup)
        yield {
            "model_filename": str(handle_of(model).path),
            "isa": cpu_info().isa,
            "device": handle_of(model).backend.name,
            "n_gpu_layers": handle_of(model).weights.offload.n_device_layers,
            "kv_type": arguments.kv_type,
            **test._asdict(),
            "avg_ts": statistics.fmean(rates),
            "stddev_ts": statistics.stdev(rates) if len(rates) > 1 else 0.0,
            "samples_ts": rates,
        }


def _table_row(record: dict[str, Any]) -> str:
    test = f"pp{record['n_prompt']}" if record["n_prompt"] else f"tg{record['n_gen']}"
    test += f" @ d{record['n_depth']}" if record["n_depth"] else ""
    test += f" x{record['n_seq']}" if record["n_seq"] > 1 else ""
    rate = f"{record['avg_ts']:.2f} +/- {record['stddev_ts']:.2f}"
    kernels = record["device"].split(":")[0] if record["n_gpu_layers"] else record["isa"]
    return f"| {test:16} | {kernels:7} | {record['n_threads']:7} | {rate:>20} |"


def execute(arguments: argparse.Namespace) -> None:
    if arguments.repetitions < 1:
        raise ValueError("there must be at least one repetition")
    if not any(arguments.n_prompt + arguments.n_gen):
        raise ValueError("there is nothing to time: -p and -n are both 0")
    with open_model(arguments) as model:
        records = _records(model, arguments)
        if arguments.output == "json":
            print(json.dumps(list(records), indent=2))
            return
        if arguments.output == "md":
            print(f"| {'test':16} | kernels | threads | {'tokens a second':>20} |")
            print(f"| {'-' * 16} | ------- | ------: | {'-' * 19}: |")
        for record in records:
            print(
                _table_row(record) if arguments.output == "md" else json.dumps(record), flush=True
            )
