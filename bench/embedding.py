"""Measure embedding speed, in sentences a second, and its cosine with float32, beside the peers."""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import sentence_transformers
import torch
from onnx_peers import Embed, onnx_peers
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
    parser.add_argument("--llama-embedding", type=program_path)
    parser.add_argument("--types", nargs="+", default=["exact", "q8_0", "q5_0"])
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
    name, expected = Path(options.model).name, theirs.encode(sentences, normalize_embeddings=True)
    peers = onnx_peers(theirs, sentences[::4], options.out, options.threads)
    peers["sentence-transformers float32"] = theirs.encode

    def cosine(embed: Embed) -> list[float]:
        vectors = embed(sentences)
        return [float(np.mean(np.sum(vectors * expected, 1) / np.linalg.norm(vectors, axis=1)))]

    cosines, results = {peer: cosine(embed) for peer, embed in peers.items()}, []
    for kind in options.types:
        model = llamacy.Model(options.model, quantize=None if kind == "exact" else kind)
        context = llamacy.Context(model, n_threads=options.threads)
        ours: Embed = partial(llamacy.embed, context, progress=False)
        # Exact weights meet the peers' float32, and quantised ones their int8.
        rivals = [peer for peer in peers if peer.endswith("float32") == (kind == "exact")]
        measures = {OURS: rate_of(ours, sentences)}
        measures |= {peer: rate_of(peers[peer], sentences) for peer in rivals}
        if options.llama_embedding:
            measures["llama.cpp"] = llama_cpp_rate(options, handle_of(model).path, len(sentences))
        line = partial(Result, f"{name} {kind}", n_threads=options.threads)
        results.append(interleave(line(test=f"embed {len(sentences)}"), measures, options.rounds))
        values = {OURS: cosine(ours)} | {peer: cosines[peer] for peer in rivals}
        results.append(line(test="cosine", values=values, decimals=4))
    save(results, options.out)
    print(table(results), end="")


if __name__ == "__main__":
    main()
