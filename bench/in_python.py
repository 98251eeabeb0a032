"""Time a fresh process's first token, and then its rate of generation.

Usage: `in_python.py llamacy|llama_cpp MODEL THREADS TOKENS`. It runs under either library's own
interpreter, and prints its measurements as JSON.
"""

import importlib
import json
import resource
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

PROMPT = "Once upon a time"


def open_llamacy(library: Any, path: str, threads: int) -> Callable[[int], Iterable[object]]:
    context = library.Context(library.Model(path), n_threads=threads)
    never_eos = dict.fromkeys(context.model.tokenizer.eos_ids, float("-inf"))
    sampling = library.Sampling(temperature=0.8, top_p=0.95, logit_bias=never_eos, seed=1)
    return lambda n: library.generate(context, PROMPT, max_tokens=n, sampling=sampling, stream=True)


def open_llama_cpp(library: Any, path: str, threads: int) -> Callable[[int], Iterable[object]]:
    options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    model = library.Llama(path, verbose=False, **options)
    never_eos = dict.fromkeys((0, model.token_eos()), float("-inf"))
    sampling = {"temperature": 0.8, "top_p": 0.95, "logit_bias": never_eos, "seed": 1}
    return lambda n: model(PROMPT, max_tokens=n, stream=True, **sampling)


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would count the parent's peak too.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    name, path, threads, n_tokens = sys.argv[1:]
    library = importlib.import_module(name)
    stream = (open_llamacy if name == "llamacy" else open_llama_cpp)(library, path, int(threads))
    list(stream(1))
    first_token = time.time()
    list(stream(int(n_tokens)))
    rate = int(n_tokens) / (time.time() - first_token)
    print(json.dumps({"first_token": first_token, "rate": rate, "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main()
