"""Saved state and pickles that a release wrote still open whole."""

import pickle

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model, Sampling
from llamacy import tensor as lt

from reference import families, tiny
from support import TESTS, assert_same_bits

GOLDEN = TESTS / "golden"
TOKENS = tiny.noise("stored tokens", 100).astype(np.int32)
SAMPLING = Sampling(temperature=0.8, top_k=40, logit_bias={5: -2.0}, seed=3)


def as_it_was_saved(model, name, **options):
    context = Context(model, kv_type="f16" if name == "t5" else "q8_0", **options)
    if name == "t5":
        context.encode(TOKENS[:40])
    context.decode(TOKENS[: 100 if name == "gemma3" else 36])
    if not context.swa_full:
        context.decode(TOKENS[:50] if name == "gemma3" else [1])
    context.memory.copy(0, 3)
    context.decode(Batch([8, 9], seq_id=[0, 3]))
    return context


@pytest.mark.parametrize("name", ["gemma3", "smollm3", "qwen3moe", "gpt2", "t5"])
def test_state_of_each_kind_of_model(name, tmp_path):
    model = Model(families.write_family(tmp_path / "model.gguf", name))
    fresh = as_it_was_saved(model, name)
    loaded = Context(model, kv_type=fresh.kv_type)
    loaded.load_state(GOLDEN / f"state-1-{name}.bin")
    assert loaded.get_state() == fresh.get_state()
    assert loaded.memory_usage()["cache"] == fresh.memory_usage()["cache"]
    batch = Batch([1, 2], seq_id=[0, 3])
    assert_same_bits(loaded.decode(batch).logits, fresh.decode(batch).logits)


@pytest.mark.parametrize("name", ["gemma3", "smollm3", "t5", "qwen35"])
def test_format_2_is_written_and_read_as_it_was(name, tmp_path):
    model = Model(families.write_family(tmp_path / "model.gguf", name))
    fresh = as_it_was_saved(model, name, swa_full=False)
    golden = (GOLDEN / f"state-2-{name}.bin").read_bytes()
    assert fresh.get_state() == golden
    loaded = Context(model, kv_type=fresh.kv_type)
    loaded.set_state(golden)
    batch = Batch([1, 2], seq_id=[0, 3])
    assert_same_bits(loaded.decode(batch).logits, fresh.decode(batch).logits)


def test_the_empty_state_of_an_encoder(bert_path):
    context = Context(Model(bert_path))
    context.load_state(GOLDEN / "state-1-bert.bin")
    assert context.memory.n_used == 0


@pytest.fixture
def unpickle(tmp_path, monkeypatch):
    """The pickles name their models by paths in the working folder."""
    monkeypatch.chdir(tmp_path)
    tiny.write_llama(tmp_path / "llama.gguf")
    tiny.write_bert(tmp_path / "bert.gguf")
    return lambda name: pickle.loads((GOLDEN / "pickles" / f"{name}.pickle").read_bytes())


def test_a_model_a_sampling_and_their_completion(unpickle):
    model, sampling, stored = map(unpickle, ("model", "sampling", "completion"))
    assert sampling == SAMPLING
    reply = llamacy.generate(model, "Hello", max_tokens=6, sampling=sampling, logprobs=2)
    assert type(stored) is llamacy.Completion
    np.testing.assert_equal(vars(stored), vars(reply))


@pytest.mark.parametrize(("name", "normalize"), [("embedder", False), ("embedder-of-model", True)])
def test_an_embedder(unpickle, name, normalize):
    pytest.importorskip("sklearn")
    expected = llamacy.embed(Model("bert.gguf"), ["one", "two"], normalize=normalize)
    assert_same_bits(unpickle(name).transform(["one", "two"]), expected)


def test_everything_else_that_pickles(unpickle):
    stored, model = unpickle("others"), Model("llama.gguf")
    context = Context(model, **vars(stored["params"]))
    assert context.params == stored["params"]
    output = context.decode(stored["batch"], capture="embed")
    assert context.memory.positions(0).tolist() == [2, 5]
    assert_same_bits(stored["output"].logits_at(-1), output.logits[2])
    assert_same_bits(stored["output"].activations["embed"], output.activations["embed"])
    assert_same_bits(
        Context(model).decode(stored["vector_batch"]).logits,
        Context(model).decode(Batch(embeddings=tiny.floats("rows", 2, 72))).logits,
    )
    assert stored["tokenizer"].encode("Hi").tolist() == [72, 105]
    assert stored["perplexity"] == llamacy.perplexity(model, TOKENS, n_ctx=32)
    assert stored["optimizers"] == [llamacy.AdamW(lr=0.5), llamacy.SGD(momentum=0.9)]
    assert (type(stored["perf"]), stored["perf"].n_p_eval) == (type(context.perf), 3)
    assert stored["profile"]["matmul"] > 0
    assert type(stored["cpu_info"]) is type(llamacy.cpu_info())
    assert [getattr(error, "needed", None) for error in stored["errors"]] == [99, 99, None]
    assert (stored["array"].data == lt.quantize(tiny.floats("w", 2, 32), "q4_0").data).all()
    assert stored["entry"] == lt.GGUFFile("llama.gguf").tensors["output_norm.weight"]
    assert stored["split"].backend == "cpu"
