"""Model.save, split files, and a hub's GGUF files."""

import os

import gguf
import numpy as np
import pytest

import llamacy
from llamacy import Model, ModelFileError
from llamacy.cli import main
from llamacy.formats import hub
from llamacy.gguf import types

from fuzz import damage
from reference import tiny
from support import run_python


def contents(path):
    reader = gguf.GGUFReader(path)
    fields = {key: (field.types, field.contents()) for key, field in reader.fields.items()}
    return fields, {
        t.name: (t.tensor_type, t.shape.tolist(), t.data.tobytes()) for t in reader.tensors
    }


def test_every_type_is_saved_as_it_was_loaded_even_once_its_file_is_gone(tmp_path):
    sizes = tiny.MIXED | {"types": tiny.TYPES, "n_layer": 4}
    vector = {"output_norm.weight": tiny.floats("n", 256).astype("f2")}
    source = tiny.write_llama(
        tmp_path / "source.gguf", **sizes, metadata={"a.b": -3}, tensors=vector
    )
    model, expected = Model(source), contents(source)
    source.write_bytes(b"")
    model.save(source)
    assert contents(source) == expected
    assert Model(source).fingerprint == model.fingerprint


def test_convert(mixed_path, tmp_path, capsys):
    assert main(["convert", str(mixed_path), str(tmp_path / "k.gguf"), "-q", "Q5_K_M"]) == 0
    assert (
        Model(tmp_path / "k.gguf").fingerprint == Model(mixed_path, quantize="q5_k_m").fingerprint
    )
    assert main(["convert", str(mixed_path), str(tmp_path / "same.gguf")]) == 0
    assert contents(tmp_path / "same.gguf")[1] == contents(mixed_path)[1]
    assert main(["convert", str(mixed_path), str(mixed_path), "-q", "q8_0"]) == 1
    assert "replace the source" in capsys.readouterr().err


def split(source, stem):
    """Splits a GGUF file with the gguf package, and returns the paths of the shards."""
    reader = gguf.GGUFReader(source)
    metadata = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    stem.parent.mkdir(parents=True, exist_ok=True)
    tiny.write(
        stem, metadata, {t.name: np.array(t.data) for t in reader.tensors}, split_max_tensors=8
    )
    return sorted(stem.parent.glob(f"{stem.stem}-0*"))


def test_any_shard_opens_the_whole(model, tiny_path, tmp_path):
    shards = split(tiny_path, tmp_path / "m.gguf")
    (tmp_path / "link.gguf").symlink_to(shards[1])
    for path in (*shards, tmp_path / "link.gguf"):
        assert Model(path).fingerprint == model.fingerprint
    assert llamacy.Tokenizer.from_gguf(shards[1]).bos_id == tiny.BOS
    assert main(["convert", str(shards[1]), str(shards[0])]) == 1
    Model(shards[2]).save(tmp_path / "whole.gguf")
    assert Model(tmp_path / "whole.gguf").fingerprint == model.fingerprint
    assert (
        Model(shards[1], quantize="f16").fingerprint == Model(tiny_path, quantize="f16").fingerprint
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shards: shards[1].unlink(), "00002-of-00003.gguf is missing"),
        (lambda shards: shards[1].write_bytes(shards[2].read_bytes()), "is not shard 2 of 3"),
        (lambda shards: os.truncate(shards[2], 999), "00003-of-00003.*truncated"),
    ],
)
def test_a_bad_shard_is_named(tiny_path, tmp_path, damage, message):
    damage(shards := split(tiny_path, tmp_path / "m.gguf"))
    before = llamacy.live_objects()
    with pytest.raises(ModelFileError, match=message):
        Model(shards[0])
    assert llamacy.live_objects() == before


def test_a_model_that_a_repository_has_whole_and_split_counts_once():
    names = ["m-q4_0.gguf", "m-q4_0-00001-of-00002.gguf", "m-q4_0-00002-of-00002.gguf"]
    assert hub.tagged(names, "Q4_0") == names[:1]


def test_a_hub_repository_of_gguf_files(model, tiny_path, tmp_path, monkeypatch):
    remote, fetched = tmp_path / "remote", []
    split(tiny_path, remote / "Q4_K_M" / "m-Q4_K_M.gguf")
    others = ["m-BF16.gguf", "mmproj-F16.gguf", "m-Q4_K_S.gguf", "a-Q8_0.gguf", "b.q8_0.gguf"]
    names = [*others, *(path.relative_to(remote).as_posix() for path in remote.rglob("*.gguf"))]
    root = tmp_path / "hub" / "models--owner--repo"

    def download(repo, name, **options):
        fetched.append(name)
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text("abc")
        (path := root / "snapshots" / "abc" / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(remote / name)
        return path

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repo, revision: names)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert Model("owner/repo:q4_k_m").fingerprint == model.fingerprint
    assert len(fetched) == 3
    for tag in ("F16", "Q4_K"):
        with pytest.raises(FileNotFoundError, match=f"no {tag} file.*BF16"):
            Model(f"owner/repo:{tag}")
    with pytest.raises(ValueError, match=r"a-Q8_0.*b\.q8_0"):
        Model("owner/repo:Q8_0")
    with pytest.raises(llamacy.UnsupportedError, match="owner/repo:Q4_K_M"):
        Model("owner/repo")
    code = "import llamacy; print(llamacy.Model('owner/repo:Q4_K_M').fingerprint)"
    offline = run_python(code, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1")
    assert offline.stdout.strip() == model.fingerprint, offline.stderr


def test_an_array_of_arrays_loads_but_is_not_saved(tmp_path):
    model = llamacy.Model(tiny.write_llama(tmp_path / "m.gguf", metadata={"own": [[1], [2, 3]]}))
    assert [each.tolist() for each in model.metadata["own"]] == [[1], [2, 3]]
    with pytest.raises(llamacy.UnsupportedError, match="own is an array of arrays"):
        model.save(tmp_path / "saved.gguf")


@pytest.mark.parametrize("kind", types.SUPPORTED.values(), ids=lambda kind: kind.name)
def test_every_type_is_saved_as_it_was(tmp_path, kind):
    metadata, tensors = damage.parts_of(tiny.write_llama(tmp_path / "a.gguf", n_embd=256))
    data = tiny.noise(kind.name, kind.row_bytes(256 * 261)).tobytes()
    changed = tensors | {"output.weight": ([256, 261], kind.id, data)}
    (tmp_path / "b.gguf").write_bytes(b"".join(damage.gguf_bytes(metadata, changed)))
    Model(tmp_path / "b.gguf").save(tmp_path / "c.gguf")
    assert data in (tmp_path / "c.gguf").read_bytes()
    assert Model(tmp_path / "c.gguf").fingerprint == Model(tmp_path / "b.gguf").fingerprint
