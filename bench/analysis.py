"""Time token_logprobs, classify and capture over 1,000 sentences, beside transformers."""

import argparse
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from programs import own_peak, run
from report import OURS, Result, alternating, save, table

TASKS = ("token_logprobs", "classify", "capture")
PEER = "transformers"


def our_task(task: str, source: str, n_threads: int) -> Callable[[list[str]], object]:
    import llamacy

    context = llamacy.Context(llamacy.Model(source), n_threads=n_threads)
    if task == "capture":
        return lambda texts: llamacy.capture(context, texts, "layer.*.out", pool="mean")
    return lambda texts: getattr(llamacy, task)(context, texts)


def their_task(
    task: str, source: str, options: argparse.Namespace
) -> Callable[[list[str]], object]:
    """Returns the same work on batches of texts of like length, which waste least on padding."""
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    kind = {"token_logprobs": "ForCausalLM", "classify": "ForSequenceClassification", "capture": ""}
    loader = getattr(transformers, f"AutoModel{kind[task]}")
    model = loader.from_pretrained(source, dtype=torch.float32)
    model.config.use_cache = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="right")

    def of_batch(batch: Any) -> object:
        output = model(**batch, output_hidden_states=task == "capture")
        if task == "classify":
            return output.logits.softmax(-1)
        if task == "capture":
            shares = (batch.attention_mask / batch.attention_mask.sum(1, keepdim=True))[:, None]
            return [shares @ states for states in output.hidden_states[1:]]
        logprobs = output.logits[:, :-1].log_softmax(-1)
        entropy = -torch.linalg.vecdot(logprobs.exp(), logprobs)
        return logprobs.gather(2, batch.input_ids[:, 1:, None]), entropy

    def of_texts(texts: list[str]) -> object:
        ids, size = sorted(tokenizer(texts).input_ids, key=len), options.batch_size
        batches = ({"input_ids": ids[at : at + size]} for at in range(0, len(ids), size))
        with torch.inference_mode():
            return [of_batch(tokenizer.pad(batch, return_tensors="pt")) for batch in batches]

    return of_texts


def source_of(task: str, options: argparse.Namespace) -> str:
    return str(options.classifier if task == "classify" else options.model)


def run_worker(task: str, engine: str, options: argparse.Namespace) -> None:
    """Prints as JSON the texts a second, and the peak megabytes."""
    parts = map(str.strip, re.split(r"(?<=\.) |\n", options.text.read_text("utf-8")))
    texts, source = [part for part in parts if len(part) > 3][:1000], source_of(task, options)
    call = (
        our_task(task, source, options.threads)
        if engine == OURS
        else their_task(task, source, options)
    )
    call(texts[:16])
    start = time.perf_counter()
    call(texts)
    print(json.dumps([len(texts) / (time.perf_counter() - start), own_peak() / 1e6]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, required=True, help="its first 1,000 sentences")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    add("--tasks", nargs="+", choices=TASKS, default=TASKS)
    add("--batch-size", type=int, default=16, help="the peer's")
    add("--out", type=Path, required=True)
    add("-t", "--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return run_worker(options.worker[0], options.worker[1], options)

    results = []
    for task in options.tasks:
        # Converting the model beforehand keeps that out of the peak memory.
        run([sys.executable, "-m", "llamacy", "inspect", source := source_of(task, options)])
        rates = Result(Path(source).name, f"{task}, texts a second", options.threads)
        peaks = Result(rates.model, f"{task}, peak MB", options.threads, less_is_better=True)
        for round_index in range(options.rounds):
            for engine in alternating([OURS, PEER], round_index):
                done = run([sys.executable, *sys.argv, "--worker", task, engine])
                for result, value in zip((rates, peaks), json.loads(done.stdout), strict=True):
                    result.values.setdefault(engine, []).append(value)
        results += [rates, peaks]
    save(results, options.out)
    print(table(results), end="")


if __name__ == "__main__":
    main()
