import json
import os
import signal
import subprocess
import sys
import time

import pytest

import llamacy
from llamacy.cli import main

CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Nobody."}]


@pytest.fixture
def command(tiny_path, tmp_path):
    rows = [{"text": f"Line {index} of the data."} for index in range(5)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHAT}))
    (tmp_path / "book.txt").write_text("A book.\r\n" * 30, "utf-16")
    return lambda data, output, *flags: [
        "finetune",
        str(tmp_path / data),
        "-m",
        str(tiny_path),
        "-o",
        str(tmp_path / output),
        *map(str, flags),
    ]


@pytest.mark.parametrize("data", ["data.jsonl", "chats.jsonl", "book.txt"])
def test_it_writes_an_adapter(command, model, tmp_path, capsys, data):
    assert (
        main(
            command(
                data, "out.gguf", "--epochs", 2, "-c", 64, "--lr", 0.01, "--eval", tmp_path / data
            )
        )
        == 0
    )
    first, *_, last = lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["at the start", "epoch 1", "epoch 2"]
    assert float(last.split()[-1]) < float(first.split()[-1])
    context = llamacy.Context(model)
    context.set_lora(llamacy.LoRA.load(model, tmp_path / "out.gguf"))
    assert (
        main(
            [
                "run",
                "-m",
                str(model._handle.path),
                "--lora",
                str(tmp_path / "out.gguf"),
                "-n",
                "20",
                "Who?",
            ]
        )
        == 0
    )
    adapted, plain = (llamacy.chat(each, "Who?", max_tokens=20).text for each in (context, model))
    assert capsys.readouterr().out == f"{adapted}\n" != f"{plain}\n"


@pytest.mark.parametrize("flag", ["--full", "--merge"])
def test_it_writes_a_model(command, model, tmp_path, flag):
    assert main(command("data.jsonl", "out.gguf", flag)) == 0
    assert llamacy.Model(tmp_path / "out.gguf").fingerprint != model.fingerprint


def test_a_bad_record_is_named_by_its_line(command, tmp_path, capsys):
    (tmp_path / "bad.jsonl").write_text(f'"fine"\n\n"{"long " * 200}"\n')
    assert main(command("bad.jsonl", "out.gguf")) == 1
    assert "bad.jsonl: line 3: it has 1001 tokens, and --n-ctx is 512" in capsys.readouterr().err
    assert main(command("data.jsonl", "data.jsonl")) == 1
    assert main(command("data.jsonl", "out.gguf", "--lr", 1e30, "--full")) == 1
    assert "not finite" in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))


def test_a_prompt_is_never_taken_for_what_is_to_be_learnt(command, tmp_path, capsys):
    (tmp_path / "pairs.jsonl").write_text('{"prompt": "2+2?", "solution": "Four"}')
    assert main(command("pairs.jsonl", "out.gguf")) == 1
    assert "'prompt', 'solution'; choose one" in capsys.readouterr().err
    (tmp_path / "both.jsonl").write_text(json.dumps({"prompt": "Who?", "messages": CHAT}))
    assert main(command("both.jsonl", "both.gguf")) == main(command("chats.jsonl", "out.gguf")) == 0
    assert (tmp_path / "both.gguf").read_bytes() == (tmp_path / "out.gguf").read_bytes()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_after_a_stop_only_the_same_command_goes_on(command, tmp_path, stop, capsys):
    assert main(command("data.jsonl", "unbroken.gguf", "--epochs", 100)) == 0
    arguments = command("data.jsonl", "out.gguf", "--epochs", 100)
    with subprocess.Popen(
        [sys.executable, "-m", "llamacy", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        job.stdout.readline()
        os.kill(job.pid, stop)
        assert "run this again" in job.communicate()[1]
    assert (job.returncode, [path.name for path in tmp_path.glob("out*")]) == (
        128 + stop,
        ["out.gguf.checkpoint"],
    )
    for other in (command("chats.jsonl", "out.gguf"), [*arguments, "--seed", "1"]):
        assert main(other) == 1
        assert "other data" in capsys.readouterr().err
    assert main(arguments) == 0
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "unbroken.gguf").read_bytes()
    assert not (tmp_path / "out.gguf.checkpoint").exists()


def test_the_bar_shows_the_loss(model, capsys):
    llamacy.Trainer(model).epoch(["one", "two"], progress=True, on_step=lambda *_: time.sleep(0.11))
    assert ", loss " in capsys.readouterr().err


@pytest.mark.parametrize("decay", ["none", "linear", "cosine"])
def test_warm_up_decay_and_a_validation_share(command, monkeypatch, capsys, decay):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    rates, sizes, epoch = [], [], llamacy.Trainer.epoch

    def watched(trainer, items, **options):
        rates[:] = map(trainer.optimizer.lr, range(8))
        sizes.append(len(items))
        return epoch(trainer, items, **options)

    monkeypatch.setattr(llamacy.Trainer, "epoch", watched)
    flags = ["--warmup", 0.3, "--decay", decay, "--validation", 0.2, "--lr", 0.01, "--epochs", 2]
    assert main(command("data.jsonl", "out.gguf", *flags)) == 0
    assert capsys.readouterr().out.count("held-out loss") == 3
    assert sizes == [4, 4]
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    name = "constant_with_warmup" if decay == "none" else decay
    (share,) = transformers.get_scheduler(name, optimizer, 3, 8).lr_lambdas
    assert rates == pytest.approx([0.01 * share(step) for step in range(8)], abs=1e-15)
    assert main(command("data.jsonl", "out.gguf", "--validation", 1)) == 1
    assert "leaves none of the 5 items" in capsys.readouterr().err
    assert main(command("data.jsonl", "out.gguf", "--warmup", 0.05, "--batch-size", 16)) == 1
    assert "one step learns nothing" in capsys.readouterr().err
