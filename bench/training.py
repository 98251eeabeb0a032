"""Time a training step of 512 tokens, and its peak memory, beside PyTorch and llama-finetune."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from programs import own_peak, program_path, run, time_and_peak
from report import OURS, Result, alternating, save, table

N_TOKENS, RANK, ALPHA, LEARNING_RATE = 512, 8, 16, 1e-4
TOKENS = [(17 * index) % 5000 + 100 for index in range(N_TOKENS)]


def save_random_qwen35(folder: Path) -> None:
    """Saves 4 of Qwen3.5 0.8B's 24 layers with random weights, and the same share of its head."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    config = AutoConfig.for_model(
        "qwen3_5_text", **sizes, **heads, vocab_size=248320 // 6, tie_word_embeddings=True
    )
    AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)


def llamacy_step(model: str, quantize: str, lora: bool, n_threads: int) -> Callable[[], object]:
    import llamacy

    base = llamacy.Model(model, quantize=None if quantize == "exact" else quantize)
    adapter = llamacy.LoRA.new(base, rank=RANK, alpha=ALPHA, targets="all-linear") if lora else None
    trainer = llamacy.Trainer(
        base, lora=adapter, optimizer=llamacy.AdamW(LEARNING_RATE), n_threads=n_threads
    )
    return lambda: trainer.step(TOKENS)


def torch_step(model: str, lora: bool, n_threads: int) -> Callable[[], object]:
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(n_threads)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    if lora:
        network = peft.get_peft_model(
            network, peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        )
    trained = [each for each in network.parameters() if each.requires_grad]
    optimizer, tokens = (
        torch.optim.AdamW(trained, LEARNING_RATE, fused=True),
        torch.tensor([TOKENS]),
    )

    def step() -> None:
        network(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def run_worker(engine: str, options: argparse.Namespace) -> None:
    """Prints as JSON the median seconds of the steps after the first, and the peak bytes."""
    model, lora, threads = options.model, not options.full, options.threads
    step = (
        torch_step(model, lora, threads)
        if engine == "PyTorch"
        else llamacy_step(model, engine, lora, threads)
    )
    seconds = []
    for _ in range(1 + options.steps):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    print(json.dumps([statistics.median(seconds[1:]), own_peak()]))


def llama_finetune(options: argparse.Namespace) -> tuple[float, float]:
    """Returns the seconds of one step of llama-finetune, and its peak bytes.

    The time is what each further epoch of one window adds to a run. It trains only float32 files.
    """
    from llamacy.formats.sources import resolve

    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text")).write_text(" the" * (N_TOKENS * 3 // 2 + 8))
        command = [
            options.llama_finetune,
            "-m",
            resolve(options.model, None, "f32", False),
            "-f",
            text,
        ]
        command += [
            "-c",
            N_TOKENS,
            "-b",
            N_TOKENS,
            "-ub",
            N_TOKENS,
            "-t",
            options.threads,
            "-fa",
            "off",
        ]
        command += ["-val-split", 0, "-o", Path(folder, "out.gguf"), "-epochs"]
        (short, _), (long, peak) = (time_and_peak([*command, n]) for n in (1, 1 + options.steps))
    return (long - short) / options.steps, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", help="a Hugging Face folder or owner/repo; or qwen35, for that shape"
    )
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--full", action="store_true", help="train every weight, not an adapter")
    parser.add_argument("--types", nargs="+", default=["exact"], help="of our base, such as q4_0")
    parser.add_argument("--llama-finetune", type=program_path, help="a peer too, with --full")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model == "qwen35":
        options.model = str(options.out / "qwen35")
        if not options.engine:
            save_random_qwen35(Path(options.model))
    if options.engine:
        return run_worker(options.engine, options)

    peers = ["PyTorch"]
    if options.full and options.llama_finetune:
        peers.append("llama-finetune")
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in options.types + peers}
    # Converting each model beforehand keeps that out of training's peak memory.
    for kind in options.types:
        quantize = [] if kind == "exact" else ["-q", kind]
        run([sys.executable, "-m", "llamacy", "inspect", options.model, *quantize])
    for round_index in range(options.rounds):
        for name in alternating(samples, round_index):
            samples[name].append(
                llama_finetune(options)
                if name == "llama-finetune"
                else json.loads(run([sys.executable, *sys.argv, "--engine", name]).stdout)
            )
    results, what = [], "full" if options.full else "LoRA"
    for kind in options.types:
        for index, (test, unit) in enumerate(
            ((f"{what} step, ms", 1e-3), (f"{what} peak, MB", 1e6))
        ):
            values = {
                OURS if name == kind else name: [each[index] / unit for each in samples[name]]
                for name in (kind, *peers)
            }
            results.append(
                Result(
                    f"{Path(options.model).name} {kind}",
                    test,
                    options.threads,
                    values,
                    less_is_better=True,
                    decimals=0,
                )
            )
    save(results, options.out)
    print(table(results), end="")


if __name__ == "__main__":
    main()
