"""Results keep the bits that they were released with, on every machine and kernel set.

golden/results.json has a hash for each case. After adding a case, run this file to add its hash.
That never replaces one: if a stored hash fails, find out why.
"""

import hashlib
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model, architectures
from llamacy import tensor as lt

from reference import families, tiny
from support import TESTS

STORED = TESTS / "golden" / "results.json"
# Longer than the windows, and than one segment of attention.
TOKENS = tiny.noise("released tokens", 150).astype(np.int32)
# The gguf package lacks these two: a float16 scale and 16 bytes of codes, for so many weights.
NEWEST_TYPES = {"Q1_0": 128, "Q2_0": 64}


def decoded(folder, name, kv_type, kind="Q8_0"):
    """Yields the results of a prefill and then of single tokens, which use other kernels."""
    model = Model(families.write_family(folder / "model.gguf", name, kind))
    context = Context(model, kv_type=kv_type)
    if name in (*families.ENCODERS, "t5"):
        yield context.encode(TOKENS[:60]).embeddings
    if name not in families.ENCODERS:
        yield context.decode(Batch(TOKENS[:147], output="all")).logits
        yield from (context.decode([token]).logits for token in TOKENS[147:])


def adapted(folder, name):
    model = Model(families.write_family(folder / "model.gguf", name))
    shapes = {"blk.0.attn_q.weight": (96, 96), "blk.1.attn_output.weight": (96, 96)}
    metadata = {"general.architecture": model.architecture}
    path = tiny.write_lora(folder / "lora.gguf", tiny.lora_factors(shapes), metadata=metadata)
    context = Context(model)
    context.set_lora(llamacy.LoRA.load(model, path), 0.5)
    context.set_control_vector(tiny.floats("control", model.n_layer, model.n_embd) / 4)
    patch = {"layer.0.ffn": {3: tiny.floats("patch", model.n_embd)}}
    output = context.decode(TOKENS[:90], capture="*", patch=patch)
    return [output.logits, *output.activations.values()]


def moved(folder, name):
    context = Context(Model(families.write_family(folder / "model.gguf", name)))
    context.decode(TOKENS[:140])
    context.memory.remove(0, 4, 50)
    context.memory.shift(0, 50, None, -46)
    context.memory.divide(0, 0, None, 2)
    yield context.decode(TOKENS[140:]).logits


def embedded(folder, name):
    model = Model(families.write_family(folder / "model.gguf", name))
    yield llamacy.embed(model, [TOKENS[:100], TOKENS[100:]])


def trained(folder, name):
    model = Model(families.write_family(folder / "model.gguf", name))
    gradients = llamacy.Trainer(model, n_ctx=128).gradients([TOKENS[:100], TOKENS[100:]])
    return [gradients[key] for key in sorted(gradients)]


def multiplied(folder, kind):
    rows, cols = 70, 512
    if kind in NEWEST_TYPES:
        shape = (rows, cols // NEWEST_TYPES[kind])
        scales = tiny.floats("scales", *shape, 1).astype("<f2").view("u1")
        data = np.concatenate([scales, tiny.noise("codes", *shape, 16)], -1)
    else:
        data = tiny.weight_bytes("weights", kind, rows, cols)
    weight = lt.QuantizedArray(kind, (rows, cols), data)
    yield lt.take_rows(weight, [69, 0, 33])
    yield from (lt.matmul(tiny.floats("x", count, cols), weight) for count in (1, 5, 40))


CASES = {
    **{
        f"{name}, {kv_type} cache": partial(decoded, name=name, kv_type=kv_type)
        for name in families.NAMES
        for kv_type in (["f32"] if name in families.ENCODERS else ["f32", "f16", "q8_0"])
    },
    **{
        f"qwen3moe in {kind}": partial(decoded, name="qwen3moe", kv_type="f16", kind=kind)
        for kind in ("F32", "F16", "Q4_0", "MXFP4")
    },
    **{
        f"{name}, {run.__name__}": partial(run, name=name)
        for run, names in {
            adapted: ("llama", "gemma3", "qwen3moe"),
            moved: ("llama", "gemma3", "phi3", "smollm3"),
            embedded: ("qwen3", "gemma3"),
            trained: (
                *("qwen2", "qwen3", "gemma2", "gemma3", "phi3", "granite", "gpt2", "qwen3moe"),
                *("qwen35", "gemma4", "gpt-oss", "lfm2", "nemotron_h"),
            ),
        }.items()
        for name in names
    },
    **{f"type {kind}": partial(multiplied, kind=kind) for kind in (*tiny.TYPES, *NEWEST_TYPES)},
}


def digest(case, folder):
    arrays = list(CASES[case](folder))
    assert all(np.isfinite(array).all() and array.any() for array in arrays[:1])
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:24]


@pytest.mark.parametrize("case", CASES)
def test_the_stored_hash(isa, case, tmp_path):
    assert digest(case, tmp_path) == json.loads(STORED.read_text())[case]


def test_every_stored_hash_has_its_case():
    assert json.loads(STORED.read_text()).keys() == CASES.keys()


def test_every_architecture_has_a_case():
    have = {architecture for architecture, _, _ in families.FAMILIES.values()} | set(families.NAMES)
    assert {family.name for family in architectures.families()} <= have


if __name__ == "__main__":
    hashes = json.loads(STORED.read_text())
    with tempfile.TemporaryDirectory() as temporary:
        hashes |= {case: digest(case, Path(temporary)) for case in CASES if case not in hashes}
    STORED.write_text(json.dumps(hashes, indent=0) + "\n")
