"""Compare llamacy, llama-cpp-python and batched transformers on prompts with a shared prefix.

It also measures how llamacy's time and memory grow with the prompts, and what a JSON schema costs.
Each measurement is a process of its own, which runs this file with --worker.
"""

import argparse
import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from in_python import peak_bytes
from programs import program_path, run
from report import OURS, Result, interleave, save, table

N_SHARED, N_OWN, N_NEW = 200, 12, 64
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "year": {"type": "integer"}},
        "required": ["name", "year"],
        "additionalProperties": False,
    },
}

Generate = Callable[[list[list[int]]], int]


def open_llamacy(library: Any, source: str, threads: int, **options: Any) -> Generate:
    model = library.Model(source)
    never_eos = library.Sampling(logit_bias=dict.fromkeys(model.tokenizer.eos_ids, -np.inf))

    def generate(prompts: list[list[int]]) -> int:
        context = library.Context(model, n_ctx=32768, n_threads=threads)
        replies = library.generate(
            context, prompts, max_tokens=N_NEW, sampling=never_eos, **options
        )
        return sum(len(reply.tokens) for reply in replies)

    return generate


def open_llama_cpp(library: Any, source: str, threads: int) -> Generate:
    """Loops over the prompts. `Llama.generate` reuses the prefix shared with the previous one."""
    model = library.Llama(
        source, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
    )

    def generate(prompts: list[list[int]]) -> int:
        model.reset()
        return sum(len(list(islice(model.generate(p, temp=0), N_NEW))) for p in prompts)

    return generate


def open_transformers(library: Any, source: str, threads: int) -> Generate:
    torch = importlib.import_module("torch")
    torch.set_num_threads(threads)
    model = library.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    def generate(prompts: list[list[int]]) -> int:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": N_NEW, "max_new_tokens": N_NEW}
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return int(whole.numel() - ids.numel())

    return generate


OPENERS: dict[str, Callable[..., Generate]] = {
    "llamacy": open_llamacy,
    "llama_cpp": open_llama_cpp,
    "transformers": open_transformers,
}


def run_worker(
    library: str, source: str, threads: int, n_prompts: int, options: dict[str, Any]
) -> None:
    """Times one library on `n_prompts` prompts, and prints its rate and peak memory as JSON."""
    random = np.random.default_rng(0)
    shared = random.integers(100, 30000, N_SHARED).tolist()
    prompts = [shared + random.integers(100, 30000, N_OWN).tolist() for _ in range(n_prompts)]
    generate = OPENERS[library](importlib.import_module(library), source, threads, **options)
    if options:
        # A constraint's first use prepares the vocabulary, which is not to be timed.
        generate([shared[:1]])
    start = time.perf_counter()
    n_tokens = generate(prompts)
    seconds = time.perf_counter() - start
    if n_tokens != N_NEW * n_prompts:
        raise SystemExit(f"{library} wrote {n_tokens} tokens, not {N_NEW * n_prompts}")
    print(json.dumps({"rate": n_tokens / seconds, "peak": peak_bytes() / 1e6}))


def main() -> None:
    if sys.argv[1:2] == ["--worker"]:
        run_worker(*json.loads(sys.argv[2]))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--python", type=program_path, help="an interpreter with llama-cpp-python")
    parser.add_argument("--transformers", metavar="REPO", help="the same model, for transformers")
    parser.add_argument("--growth", action="store_true", help="also run ten times the prompts")
    parser.add_argument("--schema", action="store_true", help="also run with a JSON schema")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    def measure(
        python: object, library: str, source: object, count: int, **more: Any
    ) -> dict[str, float]:
        job = json.dumps([library, str(source), options.threads, count, more])
        figures: dict[str, float] = json.loads(run([python, __file__, "--worker", job]).stdout)
        return figures

    def rate(*arguments: Any, **more: Any) -> Callable[[], float]:
        return lambda: measure(*arguments, **more)["rate"]

    ours = (sys.executable, "llamacy", options.model)
    result = partial(Result, options.model.stem, n_threads=options.threads)
    measures = {OURS: rate(*ours, 64)}
    if options.python:
        measures["llama-cpp-python"] = rate(options.python, "llama_cpp", options.model, 64)
    if options.transformers:
        measures["transformers"] = rate(sys.executable, "transformers", options.transformers, 64)
    results = [interleave(result("64 prompts"), measures, options.rounds)]
    for count in (64, 640) if options.growth else ():
        figures = measure(*ours, count)
        results.append(result(f"{count} prompts, alone", values={OURS: [figures["rate"]]}))
        results.append(
            result(
                f"{count} prompts, peak MB", values={OURS: [figures["peak"]]}, less_is_better=True
            )
        )
    for count in (1, 64) if options.schema else ():
        both = {
            OURS: rate(*ours, count, json_schema=SCHEMA),
            "unconstrained": rate(*ours, count, json_schema=None),
        }
        results.append(interleave(result(f"{count} with a schema"), both, options.rounds))
    save(results, options.out)
    print(table(results), end="")


if __name__ == "__main__":
    main()
