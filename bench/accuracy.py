"""How far llamacy is from transformers in float32 on the same file's dequantised weights, and its
perplexity beside llama-perplexity's. Needs the `oracle` extra and `accelerate`."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from programs import program_path, run

import llamacy

WINDOW = 512


def mean_kl_divergence(path: Path, model: llamacy.Model, windows: Any) -> float:
    reference: Any = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    means = []
    for window in windows:
        with torch.no_grad(), llamacy.Context(model) as context:
            expected = reference(torch.tensor(window, dtype=torch.long)[None]).logits[0]
            ours = torch.tensor(context.decode(llamacy.Batch(window, output="all")).logits)
        p, q = (logits.double().log_softmax(-1) for logits in (expected, ours))
        means.append(float((p.exp() * (p - q)).sum(-1).mean()))
    return float(np.mean(means))


def their_perplexity(program: Path, path: Path, text: Path, n_windows: int) -> float:
    done = run([program, "-m", path, "-f", text, "-c", WINDOW, "-b", WINDOW, "--chunks", n_windows])
    return float(re.findall(r"PPL = (\S+)", done.stdout + done.stderr)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-perplexity", type=program_path, required=True)
    parser.add_argument("--kl-windows", type=int, default=4)
    parser.add_argument("--windows", type=int, default=20)
    options = parser.parse_args()

    print("| Model | KL divergence | Perplexity | llama-perplexity | Difference |")
    print("| --- | --- | --- | --- | --- |")
    for path in options.models:
        with llamacy.Model(path) as model:
            tokens = model.tokenizer.encode(options.text.read_text("utf-8"))
            windows = tokens[: options.kl_windows * WINDOW].reshape(-1, WINDOW)
            kl = mean_kl_divergence(path, model, windows)
            ours = llamacy.perplexity(model, tokens[: options.windows * WINDOW]).value
        theirs = their_perplexity(options.llama_perplexity, path, options.text, options.windows)
        cells = f"{path.stem} | {kl:.4f} | {ours:.3f} | {theirs:.3f} | {ours / theirs - 1:+.2%}"
        print(f"| {cells} |", flush=True)


if __name__ == "__main__":
    main()
