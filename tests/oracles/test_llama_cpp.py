"""Against llama.cpp's programs, where LLAMACY_TEST_LLAMA_CPP names their folder."""

import re

import gguf
import numpy as np
import pytest

import llamacy
from llamacy import Model

from reference import llama, tiny
from support import all_logits, assert_same_bits, llama_cpp, shared


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=[slow("Q8_0"), slow("Q4_0"), "Q4_K_M"])
def quantized(request, smol_folder, tmp_path_factory):
    """A file that llama-quantize made from one of ours, which also shows that it reads ours."""
    path = tmp_path_factory.mktemp("quantized") / "model.gguf"
    llama_cpp("llama-quantize", Model(smol_folder)._handle.path, path, request.param)
    yield path
    path.unlink()


def test_a_quantised_file_stays_close_to_its_own_weights_in_float32(quantized):
    model, reference = Model(quantized), llama.Llama(quantized, np.float32)
    for name, expected in reference.weights.items():
        np.testing.assert_array_equal(model.tensor(name), expected)
    tokens = model.tokenizer.encode(shared("wikitext-2-test-head.txt").read_text())[:512]
    assert llama.kl_divergence(reference.logits(tokens), all_logits(model, tokens)) < 0.005


def test_perplexity_is_that_of_llama_perplexity(quantized):
    text = shared("wikitext-2-test-head.txt")
    done = llama_cpp("llama-perplexity", "-m", quantized, "-f", text, "--chunks", 3, "-b", 512)
    value, stderr = re.search(r"PPL = (\S+) \+/- (\S+)", done.stdout + done.stderr).groups()
    model = Model(quantized)
    ours = llamacy.perplexity(model, model.tokenizer.encode(text.read_text())[: 3 * 512])
    assert (ours.value, ours.stderr) == pytest.approx((float(value), float(stderr)), rel=0.01)


@pytest.fixture(scope="module")
def half(smol_folder):
    with Model(smol_folder, quantize="f16") as model:
        yield model


def assert_acts_as_there(context, *flags):
    """Checks that `flags` move llama-perplexity's figure a lot, to the one that `context` gives."""
    text, model = shared("wikitext-2-test-head.txt"), context.model
    done = llama_cpp(
        "llama-perplexity",
        "-m",
        model._handle.path,
        "-f",
        text,
        "--chunks",
        1,
        "-c",
        128,
        "-b",
        128,
        *flags,
    )
    theirs = float(re.search(r"PPL = (\S+)", done.stdout + done.stderr)[1])
    tokens = model.tokenizer.encode(text.read_text())[:128]
    assert llamacy.perplexity(context, tokens, n_ctx=128).value == pytest.approx(theirs, rel=3e-3)
    assert llamacy.perplexity(model, tokens, n_ctx=128).value != pytest.approx(theirs, rel=0.05)


def test_a_gguf_adapter_acts_as_it_does_there(half, tmp_path):
    shapes = {
        f"blk.{i}.{name}.weight": shape
        for i in (2, 15)
        for name, shape in (("attn_k", (192, 576)), ("ffn_down", (576, 1536)))
    }
    path, context = (
        tiny.write_lora(tmp_path / "lora.gguf", tiny.lora_factors(shapes)),
        llamacy.Context(half),
    )
    context.set_lora(llamacy.LoRA.load(half, path), 0.7)
    assert_acts_as_there(context, "--lora-scaled", f"{path}:0.7")


def test_its_control_vector_acts_as_it_does_there(half, tmp_path):
    (tmp_path / "glad").write_text("I am so happy and delighted today\n")
    (tmp_path / "sad").write_text("I am so sad and miserable today\n")
    path, context = tmp_path / "control.gguf", llamacy.Context(half)
    files = ("--positive-file", tmp_path / "glad", "--negative-file", tmp_path / "sad")
    llama_cpp(
        "llama-cvector-generator", "-m", half._handle.path, *files, "--method", "mean", "-o", path
    )
    context.set_control_vector(path, strength=6, layers=range(5, 21))
    assert_acts_as_there(
        context, "--control-vector-scaled", f"{path}:6", "--control-vector-layer-range", 5, 20
    )


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model wide enough for every type, and the importance matrix that the smallest ones need."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"n_embd": 256, "n_ff": 256, "n_head": 4, "n_kv_head": 4, "head_size": 64, "n_layer": 1}
    path = tiny.write_llama(
        folder / "f32.gguf", metadata={"tokenizer.ggml.merges": ["Ġ t"]}, **sizes
    )
    (folder / "text").write_text("Some text, of no importance. " * 9)
    llama_cpp(
        "llama-imatrix",
        "-m",
        path,
        "-f",
        folder / "text",
        "-c",
        64,
        "-o",
        folder / "importance.gguf",
    )
    return path


MIXTURES = """
    Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_M IQ2_XS
    IQ2_XXS TQ1_0 TQ2_0 F16 BF16
"""


@pytest.mark.parametrize("name", [*MIXTURES.split(), *map(slow, ("IQ1_M", "IQ1_S"))])
def test_every_type_of_llama_quantize(wide, name, tmp_path):
    path = tmp_path / "model.gguf"
    llama_cpp("llama-quantize", "--imatrix", wide.with_name("importance.gguf"), wide, path, name)
    model = Model(path)
    for tensor in gguf.GGUFReader(path).tensors:
        assert_same_bits(
            model.tensor(tensor.name), gguf.dequantize(tensor.data, tensor.tensor_type)
        )


@pytest.mark.parametrize("name", ["q4_k_m", "q5_k_m", "q6_k"])
def test_our_k_mixtures_are_those_of_llama_quantize(name, tmp_path):
    sizes = {"n_embd": 256, "n_ff": 96, "n_head": 4, "n_kv_head": 4, "head_size": 64, "n_layer": 9}
    source = tiny.write_llama(tmp_path / "f32.gguf", **sizes)
    llama_cpp("llama-quantize", source, tmp_path / "theirs.gguf", name)
    exact, ours, theirs = (
        Model(source),
        Model(source, quantize=name),
        Model(tmp_path / "theirs.gguf"),
    )
    for key, entry in theirs._handle.weights.entries.items():
        assert ours._handle.weights.entries[key].kind == entry.kind
        our_error, their_error = (
            np.linalg.norm(each.tensor(key) - exact.tensor(key)) for each in (ours, theirs)
        )
        assert our_error <= their_error * 1.001


def test_a_file_split_by_llama_cpp(wide, tmp_path):
    llama_cpp(
        "llama-gguf-split",
        "--split-max-tensors",
        5,
        "--no-tensor-first-split",
        wide,
        tmp_path / "m",
    )
    shards = sorted(tmp_path.glob("m-*"))
    assert len(shards) == 4
    assert {Model(shard).fingerprint for shard in shards} == {Model(wide).fingerprint}
