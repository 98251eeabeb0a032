"""Measure what drafts gain: over our own plain decoding, and over each peer's best speculation."""

import argparse
import json
import statistics
import time
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from draft_prompts import PROMPTS
from programs import program_path
from report import OURS, Result, interleave, save
from serving import server

import llamacy
from llamacy.tasks.drafting import Draft

N_NEW = 128
PLAIN, WITH_MODEL = f"{OURS} with no drafts", f"{OURS} with the draft model"
_LISTED = [(kind, prompt) for kind, prompts in PROMPTS.items() for prompt in prompts]


def our_rate(engine: llamacy.Engine, prompt: str, draft: Draft) -> float:
    """Returns the tokens a second of a greedy reply, from its first token on."""
    marks: list[tuple[int, float]] = []
    llamacy.chat(
        engine,
        prompt,
        max_tokens=N_NEW,
        draft=draft,
        progress=lambda done, _: marks.append((done, time.perf_counter())),
    )
    (n_first, started), *_, (n_last, ended) = [mark for mark in marks if mark[0]]
    return (n_last - n_first) / (ended - started)


def peer_rate(url: str, prompt: str) -> float:
    """Returns the same by the server's own timer."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": N_NEW}
    data, headers = json.dumps(body | {"temperature": 0}), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", data.encode(), headers)
    with urllib.request.urlopen(request) as response:
        return float(json.load(response)["timings"]["predicted_per_second"])


def peer_commands(options: argparse.Namespace) -> dict[str, list[object]]:
    """Returns a command for each way in which a peer can speculate, by name."""
    flag_sets: dict[str, list[object]] = {}
    draft = ["-md", options.draft]
    if program := options.llama_server:
        ngrams = ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 7]
        by_model = [*draft, "--spec-draft-n-max", 7, "--spec-draft-p-min", 0.6]
        flag_sets |= {
            "llama.cpp, n-grams": [program, "--spec-type", "ngram-simple", *ngrams],
            "llama.cpp, 3 by model": [program, "--spec-type", "draft-simple", *draft],
            "llama.cpp, both": [program, "--spec-type", "ngram-simple,draft-simple", *by_model],
        }
        flag_sets["llama.cpp, both"] += ngrams
    if program := options.ik_server:
        ik: list[object] = [program, "-rtr", "--spec-type"]
        flag_sets |= {
            "ik, n-grams": [*ik, "ngram-simple:n_max=7,ngram_size_n=3,ngram_size_m=7"],
            "ik, 3 by model": [*ik, "draft:n_max=3,p_min=0", *draft],
            "ik, sure ones by model": [*ik, "draft:n_max=7,p_min=0.6", *draft],
        }
    common = ["-m", options.model, "-t", options.threads, "-np", 1, "-c", 1024]
    return {name: [*flags, *common] for name, flags in flag_sets.items()}


def mean_gain(results: Sequence[Result], name: str, over: str) -> float:
    return statistics.geometric_mean(each.median(name) / each.median(over) for each in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--draft", type=Path, required=True, help="a small one of its family")
    parser.add_argument("--llama-server", type=program_path)
    parser.add_argument("--ik-server", type=program_path)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    engine = llamacy.Engine(llamacy.Model(options.model), n_threads=options.threads)
    drafts: dict[str, Draft] = {PLAIN: None, OURS: "auto", WITH_MODEL: llamacy.Model(options.draft)}
    results = []
    with ExitStack() as stack:
        urls = {name: stack.enter_context(server(c)) for name, c in peer_commands(options).items()}
        for kind, prompt in _LISTED:
            measures = {name: partial(our_rate, engine, prompt, d) for name, d in drafts.items()}
            measures |= {name: partial(peer_rate, url, prompt) for name, url in urls.items()}
            result = Result(options.model.stem, f"{kind}: {prompt[:24]}", options.threads)
            results.append(interleave(result, measures, options.rounds))
    save(results, options.out)

    others = [name for name in results[0].values if name != PLAIN]
    print("Geometric means, over no drafts:", *others, sep=" | ")
    for kind in (*PROMPTS, ""):
        some = [result for result in results if result.test.startswith(kind)]
        print(kind or "all", *(f"{mean_gain(some, name, PLAIN):.2f}" for name in others), sep=" | ")
    least = min(each.median(OURS) / each.median(PLAIN) for each in results)
    print(f"The default's least gain on a prompt is {least:.2f}.")
    if urls:
        lead = statistics.geometric_mean(
            each.median(WITH_MODEL) / max(map(each.median, urls)) for each in results
        )
        print(f"With the draft model, the gain over the best peer on each prompt is {lead:.2f}.")


if __name__ == "__main__":
    main()
