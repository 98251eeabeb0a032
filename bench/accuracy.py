"""Measure each engine's perplexity, and its KL divergence from a float32 run of the same weights.

The reference is llama.cpp on a float32 copy of the file, with a float32 KV cache.
"""

import re
import tempfile
from pathlib import Path

import numpy as np
from programs import Engine, run
from report import OURS, Result

import llamacy
from llamacy.tokenizer import vocabulary_of

WINDOW = 512


def our_kl_and_perplexity(model: Path, reference: Path, n_threads: int) -> tuple[float, float]:
    """Returns llamacy's mean KL divergence and perplexity, by llama-perplexity's formulas.

    `reference` is the file of `--kl-divergence-base`. It has the sizes, the tokens, and then for
    each scored token a float32 step, a float32 minimum and its log-probabilities in 16-bit steps.
    """
    n_vocab, n_windows = np.fromfile(reference, "<i4", 2, offset=12).tolist()
    windows = np.fromfile(reference, "<i4", n_windows * WINDOW, offset=20).reshape(-1, WINDOW)
    row = np.dtype([("step", "<f4"), ("minimum", "<f4"), ("steps", "<u2", n_vocab + n_vocab % 2)])
    rows = np.memmap(reference, row, "r", 20 + windows.nbytes).reshape(n_windows, -1)
    kl_values, surprisals, first = [], [], WINDOW // 2
    with llamacy.Model(model) as opened:
        for tokens, stored in zip(windows, rows, strict=True):
            if vocabulary_of(opened.tokenizer).add_bos:
                tokens[0] = opened.tokenizer.bos_id
            batch = llamacy.Batch(tokens[:-1], output=np.arange(WINDOW - 1) >= first)
            ours = llamacy.Context(opened, n_threads=n_threads).decode(batch).logits.astype(float)
            ours -= np.log(np.exp(ours).sum(1, keepdims=True))
            theirs = (
                stored["steps"][:, :n_vocab] * stored["step"][:, None] + stored["minimum"][:, None]
            )
            # llama-perplexity leaves out the tokens whose log-probability is -16 or less.
            kl_values.append((np.exp(theirs) * (theirs - ours) * (theirs > -16)).sum(1))
            surprisals.append(-ours[np.arange(len(ours)), tokens[first + 1 :]])
    return float(np.mean(kl_values)), float(np.exp(np.mean(surprisals)))


def accuracy_results(
    peers: list[Engine], model: Path, text: Path, n_windows: int, n_threads: int
) -> list[Result]:
    """Returns every engine's KL divergence and perplexity on `n_windows` windows of `text`."""
    if not peers or peers[0].name != "llama.cpp":
        raise SystemExit("--text needs --llama-bench, with llama-perplexity beside it")
    programs = {peer.name: Path(peer.command[0]).with_name("llama-perplexity") for peer in peers}
    sizes = ["-c", WINDOW, "-b", WINDOW, "-t", n_threads, "--no-warmup"]
    with tempfile.TemporaryDirectory() as folder:
        exact, reference = Path(folder, "exact.gguf"), Path(folder, "reference")
        run(
            [
                programs["llama.cpp"].with_name("llama-quantize"),
                "--allow-requantize",
                "--pure",
                model.absolute(),
                exact,
                "F32",
            ]
        )
        sizes += ["--kl-divergence-base", reference]
        in_float32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        run(
            [
                programs["llama.cpp"],
                "-m",
                exact,
                "-f",
                text,
                "--chunks",
                n_windows,
                *sizes,
                *in_float32,
            ]
        )
        figures = {OURS: our_kl_and_perplexity(model, reference, n_threads)}
        for name, program in programs.items():
            done = run([program, "-m", model, *sizes, "--kl-divergence"])
            kl, ppl = (
                re.findall(rf"Mean +{what} *: +(\S+)", done.stdout + done.stderr)[0]
                for what in ("KLD", r"PPL\(Q\)")
            )
            figures[name] = float(kl), float(ppl)
    return [
        Result(
            model.stem,
            test,
            n_threads,
            {name: [both[at]] for name, both in figures.items()},
            less_is_better=True,
            decimals=decimals,
        )
        for at, (test, decimals) in enumerate((("KL divergence", 5), ("perplexity", 3)))
    ]
