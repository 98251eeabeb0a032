"""Every way of saving, on a disk that fills and in a process that is killed at a chosen byte."""

import errno
import json
import signal

import pytest

import llamacy
from llamacy.cli import main

from support import run_python

if not hasattr(signal, "SIGKILL"):
    pytest.skip("needs fork and limits on the size of files", allow_module_level=True)

WAYS = {
    "Context.save_state": "context.save_state(OUT)",
    "Model.save": "model.save(OUT)",
    "LoRA.save": "lora.save(OUT)",
    "Trainer.save_checkpoint": "Trainer(model, lora=lora).save_checkpoint(OUT)",
    "Trainer.save, merged": "Trainer(model, lora=lora).save(OUT)",
    "Trainer.save, trained": "Trainer(model).save(OUT, quantize='f16')",
    "convert": "command('convert', LLAMA, OUT, '-q', 'f16')",
    "finetune": "command('finetune', 'in.txt', '-m', LLAMA, '-o', OUT)",
    "finetune --merge": "command('finetune', 'in.txt', '-m', LLAMA, '-o', OUT, '--merge')",
    "run": "command('run', '-m', LLAMA, '-i', 'in.txt', '-o', OUT, '-n', '2')",
    "embed to JSONL": "command('embed', '-m', BERT, '-i', 'in.txt', '-o', OUT)",
    "embed to .npy": "command('embed', '-m', BERT, '-i', 'in.txt', '-o', OUT)",
}

# This script saves once undisturbed, and then in a fork for each fault, and prints what each left.
SAVER = """
import ctypes, errno, io, json, os, re, resource, signal, sys, warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from llamacy import Context, LoRA, Model, Trainer
from llamacy.cli import main

folder, OUT, LLAMA, BERT, statement = sys.argv[1:]
os.chdir(folder)
warnings.simplefilter("ignore", DeprecationWarning)
Path("in.txt").write_text("one\\ntwo\\nthree\\n")
model, out = Model(LLAMA), Path(OUT)
context, lora = Context(model), LoRA.new(model)
context.decode(range(40))

def command(*arguments):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        status = main(arguments)
    if status:
        number = re.search(r"Errno (\\d+)", errors.getvalue())
        raise OSError(int(number[1]) if number else None, errors.getvalue())

def full(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

die = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: os.kill(os.getpid(), signal.SIGKILL))

def killed(size):
    # Python's own handlers would run only after the write had returned.
    ctypes.CDLL(None).signal(signal.SIGXFSZ, die)
    full(size)

def full_at_sync(size):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")
    os.fsync = fsync

def attempt(fault, size):
    before = set(Path().glob("*.partial"))
    if (child := os.fork()) == 0:
        status = 255
        try:
            fault(size)
            exec(statement)
            status = 0
        except OSError as error:
            status = error.errno or 254
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    partial = [path.stat().st_size for path in set(Path().glob("*.partial")) - before]
    return [fault.__name__, size, status, out.read_bytes() == b"old", partial]

exec(statement)
whole = out.read_bytes()
out.write_bytes(b"old")
# A job's journal is cut short by the first two, and whole after the third.
outcomes = [attempt(full, 20), attempt(killed, 20), attempt(full_at_sync, 0)]
for size in (0, len(whole) // 2, len(whole) - 40, len(whole) - 1):
    outcomes += [attempt(full, size), attempt(killed, size)]
exec(statement)
print(json.dumps([outcomes, out.read_bytes() == whole]))
"""
STATUSES = {"full": errno.EFBIG, "full_at_sync": errno.ENOSPC, "killed": -signal.SIGKILL}


@pytest.mark.parametrize("way", WAYS)
def test_a_full_disk_or_a_kill_leaves_the_old_file(way, tiny_path, bert_path, tmp_path):
    name = "out.npy" if way.endswith(".npy") else "out"
    done = run_python(SAVER, tmp_path, name, tiny_path, bert_path, WAYS[way])
    assert (done.returncode, done.stderr) == (0, "")
    outcomes, saves_the_same_afterwards = json.loads(done.stdout)
    for index, (fault, size, status, is_old, partial_sizes) in enumerate(outcomes):
        assert (status, is_old) == (STATUSES[fault], True), (fault, size)
        if fault != "killed":
            assert partial_sizes == [], (fault, size)
        elif index > 2:
            assert partial_sizes == [size], "the kill must land inside the output"
    assert saves_the_same_afterwards


def test_a_full_disk_caches_no_conversion(tiny_path, tmp_path):
    """A kill during one is in test_convert.py."""
    whole = tmp_path / "whole"
    assert main(["convert", str(tiny_path), str(whole), "-q", "f16"]) == 0
    code = """
        import llamacy, resource, sys
        for short in (10_000, 40, 1):
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]) - short, 1 << 30))
            try:
                llamacy.Model(sys.argv[1], quantize="f16")
            except OSError as error:
                print(error.errno)
    """
    done = run_python(
        code,
        tiny_path,
        whole.stat().st_size,
        LLAMACY_CACHE=str(tmp_path / "cache"),
        PYTHONDONTWRITEBYTECODE="1",
    )
    assert (done.stdout.split(), done.stderr) == ([str(errno.EFBIG)] * 3, "")
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} <= {".lock"}


def test_ctrl_c_leaves_the_old_file(model, tmp_path):
    (path := tmp_path / "old.gguf").write_bytes(b"old")

    def interrupt(done, total):
        raise KeyboardInterrupt

    for save in (model.save, llamacy.Trainer(model).save):
        with pytest.raises(KeyboardInterrupt):
            save(path, progress=interrupt)
        assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
