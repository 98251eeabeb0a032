"""Measure embedding speed, in sentences a second, beside sentence-transformers and llama.cpp."""

import argparse
import re
import time
from collections.abc import Callable
from pathlib import Path

import sentence_transformers
import torch
from programs import program_path, run
from report import OURS, Result, interleave, save, table

import llamacy
from llamacy._support.resource import handle_of


def rate_of(call: Callable[[list[str]], object], sentences: list[str]) -> Callable[[], float]:
    """Returns a function that warms `call` up, and then measures its sentences a second."""

    def measure() -> float:
        call(sentences[:32])
        start = time.perf_counter()
        call(sentences)
        return len(sentences) / (time.perf_counter() - start)

    return measure


def llama_cpp_rate(options: argparse.Namespace, model: Path, count: int) -> Callable[[], float]:
    """Returns a function that measures llama-embedding's sentences a second, with its best flags.

    It uses that program's own timer, which leaves out loading, tokenising and printing.
    """

    def measure(flags: list[object]) -> float:
        texts = ["-f", options.out / "sentences.txt", "--embd-output-format", "array", "-lv", 4]
        done = run([options.llama_embedding, "-m", model, "-t", options.threads, *texts, *flags])
        return 1000 * count / float(re.findall(r"prompt eval time = +(\S+) ms", done.stderr)[0])

    choices: list[list[object]] = [
        ["-fa", fa, "-b", n, "-ub", n, "-c", n] for fa in ("on", "off") for n in (256, 512)
    ]
    best = max(choices, key=measure)
    return lambda: measure(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--text", type=Path, required=True, help="its first 1,000 sentences")
    parser.add_argument("--llama-embedding", type=program_path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    pieces = re.split(r"(?<=[.!?]) |\n", options.text.read_text("utf-8"))
    sentences = [piece.strip() for piece in pieces if piece.strip()][:1000]
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "sentences.txt").write_text("\n".join(sentences), "utf-8")
    torch.set_num_threads(options.threads)
    theirs = sentence_transformers.SentenceTransformer(options.model, device="cpu")
    results = []
    for quantize in ("q8_0", None):
        model = llamacy.Model(options.model, quantize=quantize)
        context = llamacy.Context(model, n_threads=options.threads)
        measures = {
            OURS: rate_of(lambda texts: llamacy.embed(context, texts), sentences),  # noqa: B023
            "sentence-transformers": rate_of(theirs.encode, sentences),
            "llama.cpp": llama_cpp_rate(options, handle_of(model).path, len(sentences)),
        }
        result = Result(
            f"{Path(options.model).name} {quantize or 'exact'}",
            f"embed {len(sentences)}",
            options.threads,
        )
        results.append(interleave(result, measures, options.rounds))
    save(results, options.out)
    print(table(results), end="")


if __name__ == "__main__":
    main()
