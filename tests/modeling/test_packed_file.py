"""`Model(mmap=True)`, and its file."""

import hashlib
import pickle
from pathlib import Path

import pytest

import llamacy
from llamacy import Model
from llamacy.cli import main
from llamacy.modeling import packed_file

from reference import families, tiny
from support import all_logits, assert_same_bits, some_tokens

GOLDEN = Path(__file__).parents[1] / "golden" / "packed-1.bin"
TOKENS = some_tokens(20)


@pytest.fixture
def packed_files(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMACY_CACHE", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache").iterdir())


def assert_same_model(ours, expected):
    assert ours.fingerprint == expected.fingerprint
    assert_same_bits(all_logits(ours, TOKENS), all_logits(expected, TOKENS))


@pytest.mark.parametrize("name", ["every type", "qwen3moe", "qwen35"])
def test_a_mapped_model_is_the_loaded_one(name, mixed_path, tmp_path, packed_files):
    path = mixed_path if name == "every type" else families.write_family(tmp_path / "m.gguf", name)
    loaded, first = Model(path), Model(path, mmap=True)
    (file,) = packed_files()
    written = file.stat()
    second = Model(path, mmap=True)
    assert (packed_files(), file.stat().st_ino) == ([file], written.st_ino)
    assert not written.st_mode & 0o222
    file.unlink()
    for model in (first, second, pickle.loads(pickle.dumps(first))):
        assert_same_model(model, loaded)
    first.save(tmp_path / "saved.gguf")
    assert_same_model(Model(tmp_path / "saved.gguf"), loaded)


def test_the_golden_file_is_written_and_read(tmp_path, packed_files):
    path = tiny.write_llama(tmp_path / "m.gguf", n_embd=8)
    Model(path, mmap=True).close()
    (file,) = packed_files()
    assert file.read_bytes() == GOLDEN.read_bytes()
    assert_same_model(Model(path, mmap=True), Model(path))


def test_the_layout_of_every_type_is_that_of_the_version(mixed_path, packed_files):
    Model(mixed_path, mmap=True).close()
    assert hashlib.sha256(packed_files()[0].read_bytes()).hexdigest()[:16] == "d34fb11f3d9318ea"


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_file_that_was_cut_is_written_again(model, tiny_path, packed_files, kept):
    Model(tiny_path, mmap=True).close()
    (file,) = packed_files()
    whole = file.read_bytes()
    file.chmod(0o644)
    file.write_bytes(whole[:kept])
    assert_same_model(Model(tiny_path, mmap=True), model)
    assert file.read_bytes() == whole


def test_an_interrupted_write_leaves_nothing(tiny_path, packed_files):
    def stop(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Model(tiny_path, mmap=True, progress=stop)
    assert packed_files() == []


def test_training_leaves_the_mapped_weights_alone(model, tiny_path, packed_files):
    mapped = Model(tiny_path, mmap=True)
    losses = [
        llamacy.Trainer(each, trainable="*", n_ctx=32).step(TOKENS) for each in (mapped, model)
    ]
    assert losses[0] == losses[1]
    assert_same_model(mapped, model)


def test_the_commands(tiny_path, packed_files, capsys):
    assert main(["run", "-m", str(tiny_path), "--mmap", "-n", "1", "Hi"]) == main(["list"]) == 0
    assert packed_files()[0].name in capsys.readouterr().out
    assert main(["rm", str(tiny_path)]) == 0
    assert (packed_files(), tiny_path.exists()) == ([], True)


def test_a_device_maps_nothing(tiny_path):
    with pytest.raises(ValueError, match="mmap is for the CPU"):
        Model(tiny_path, device="vulkan", mmap=True)


def test_a_file_that_is_deleted_before_it_is_mapped(model, tiny_path, packed_files, monkeypatch):
    cached = packed_file.cached

    def deleting_once(*arguments):
        monkeypatch.setattr(packed_file, "cached", cached)
        (path := cached(*arguments)).unlink()
        return path

    monkeypatch.setattr(packed_file, "cached", deleting_once)
    assert_same_model(Model(tiny_path, mmap=True), model)
