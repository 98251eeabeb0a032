"""Measure `llamacy serve` beside llama-server, with clients that share a system prompt."""

import argparse
import json
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from programs import program_path
from report import OURS, Result, alternating, interleave, save, table

import llamacy

N_CLIENTS, N_NEW = 16, 64
# With one cache for all its slots, llama-server can copy a prefix; apart, its attention is faster.
PEER_FLAGS = (("-kvu", "-fa", "on"), ("-no-kvu", "-fa", "on"), ("-kvu", "-fa", "off"))
_WORDS = [
    "river",
    "market",
    "winter",
    "engine",
    "garden",
    "letter",
    "island",
    "bridge",
    "forest",
    "music",
    "doctor",
    "stone",
]
SYSTEM = "You write stories. Some words to use: " + " ".join(
    random.Random(0).choices(_WORDS, k=200)
)


class Timing(NamedTuple):
    n_tokens: int
    first_token: float  # seconds
    seconds: float


def messages(seed: int) -> list[dict[str, str]]:
    words = " ".join(random.Random(seed).choices(_WORDS, k=8))
    question = f"{seed}. Write a long story about: {words}"
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]


@contextmanager
def server(command: Sequence[object]) -> Iterator[str]:
    """Starts a server on a free port of loopback, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            else:
                raise SystemExit(f"this failed: {' '.join(words)}")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def ask(url: str, seed: int, banned: Sequence[int], n_new: int = N_NEW) -> Timing:
    """Streams a greedy reply. Its end tokens are `banned`, so that every engine writes as much."""
    body = {
        "messages": messages(seed),
        "max_tokens": n_new,
        "temperature": 0,
        "logit_bias": dict.fromkeys(banned, -100),
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    started, first = time.perf_counter(), 0.0
    with urllib.request.urlopen(request) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if not first and any(each["delta"].get("content") for each in event["choices"]):
                    first = time.perf_counter() - started
    return Timing(event["usage"]["completion_tokens"], first, time.perf_counter() - started)


def many_clients(
    command: Sequence[object], banned: Sequence[int], n_waves: int
) -> list[tuple[float, float]]:
    """Returns the tokens a second and the median milliseconds to a first token, for each wave.

    All clients ask at once. The first wave finds an empty cache.
    """
    waves = []
    with server(command) as url, ThreadPoolExecutor(N_CLIENTS) as pool:
        for wave in range(n_waves):
            started, seeds = time.perf_counter(), range(wave * N_CLIENTS, (wave + 1) * N_CLIENTS)
            timings = list(pool.map(lambda seed: ask(url, seed, banned), seeds))
            rate = sum(each.n_tokens for each in timings) / (time.perf_counter() - started)
            waves.append((rate, 1000 * statistics.median(each.first_token for each in timings)))
    return waves


def against_the_peer(
    options: argparse.Namespace, ours: Sequence[object], banned: Sequence[int]
) -> list[Result]:
    name, threads = options.model.stem, options.threads
    peer = [options.llama_server, "-m", options.model, "-t", threads, "-np", N_CLIENTS]
    peer += ["-c", N_CLIENTS * 512]
    commands = {OURS: ours} | {f"llama-server {' '.join(f)}": [*peer, *f] for f in PEER_FLAGS}
    results = [
        Result(name, f"{N_CLIENTS} clients, {cache} cache, {unit}", threads, less_is_better=is_time)
        for cache in ("cold", "warm")
        for unit, is_time in (("tokens a second", False), ("first token, ms", True))
    ]
    for round_index in range(options.rounds):
        for engine in alternating(commands, round_index):
            cold, warm = many_clients(commands[engine], banned, 2)
            for result, value in zip(results, (*cold, *warm), strict=True):
                result.values.setdefault(engine, []).append(value)
        # Later rounds keep the peer's flags that are the best on any line.
        peers = [engine for engine in commands if engine != OURS]
        best = {(min if r.less_is_better else max)(peers, key=r.median) for r in results}
        commands = {key: value for key, value in commands.items() if key in (OURS, *best)}
    return results


def against_the_library(
    options: argparse.Namespace, ours: Sequence[object], model: llamacy.Model
) -> Result:
    banned, n_new = sorted(model.tokenizer.eos_ids), 2 * N_NEW
    sampling = llamacy.Sampling(logit_bias=dict.fromkeys(banned, -float("inf")))

    def in_process() -> float:
        started = time.perf_counter()
        reply = llamacy.chat(engine, messages(0), max_tokens=n_new, sampling=sampling)
        return len(reply.tokens) / (time.perf_counter() - started)

    def served() -> float:
        timing = ask(url, 0, banned, n_new)
        return timing.n_tokens / timing.seconds

    measures = {OURS: served, "the library": in_process}
    with server(ours) as url, llamacy.Engine(model, n_threads=options.threads) as engine:
        for measure in measures.values():
            measure()  # This caches the prompt.
        result = Result(options.model.stem, "1 client, tokens a second", options.threads)
        return interleave(result, measures, 3 * options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--llama-server", type=program_path)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    ours = [sys.executable, "-m", "llamacy", "serve", "-m", options.model, "-t", options.threads]
    with llamacy.Model(options.model) as model:
        results = [against_the_library(options, ours, model)]
        if options.llama_server:
            results += against_the_peer(options, ours, sorted(model.tokenizer.eos_ids))
    save(results, options.out)
    print(table(results), end="")


if __name__ == "__main__":
    main()
