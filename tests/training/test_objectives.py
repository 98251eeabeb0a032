"""Weighted losses, the targets of adapters, and training the models with experts or recurrences."""

import numpy as np
import pytest

from llamacy import Batch, Context, LoRA, Model, Trainer

from fuzz.requests import random_lora
from reference import families
from support import assert_close, assert_same_bits, some_tokens

ITEMS = [some_tokens(n, seed=n) for n in (30, 9, 61)]
NEW = ["mixtral", "qwen35moe", "gpt-oss", "gemma4 experts", "nemotron_h_moe", "lfm2moe"]


def flat(gradients):
    return np.concatenate([each.ravel() for each in gradients.values()])


def test_weights_scale_each_items_or_labels_loss(model):
    trainer = Trainer(model, lora=random_lora(model, 1), n_ctx=64)
    counts = np.array([len(item) - 1 for item in ITEMS])
    each = [
        flat(trainer.gradients(item)) * n / counts.sum()
        for item, n in zip(ITEMS, counts, strict=True)
    ]
    assert_close(
        flat(trainer.gradients(ITEMS, weights=[2, -1, 0])),
        (2 * each[0] - each[1]).astype("f4"),
        1e-5,
    )
    assert_same_bits(
        flat(trainer.gradients(ITEMS, weights=[1, 1, np.ones(60)])), flat(trainer.gradients(ITEMS))
    )

    by_token = np.arange(30) % 3 == 1
    masked = flat(trainer.gradients(ITEMS[0], np.where(by_token, ITEMS[0], -100))) * 10 / 29
    for weights in (by_token * 1.0, by_token[1:] * 1.0, by_token):
        assert_close(flat(trainer.gradients(ITEMS[0], weights=weights)), masked, 1e-5)

    logprobs = trainer.logprobs(ITEMS)
    for item, own in zip(ITEMS, logprobs, strict=True):
        assert_same_bits(trainer.logprobs(item), own)
    expected = (logprobs[1].sum() - 2 * logprobs[0].sum()) / counts.sum()
    assert trainer.step(ITEMS, weights=[2, -1, 0]) == pytest.approx(expected, 1e-6)
    for weights, message in (
        ([1, 2], "each of the 3 items"),
        (np.array(1), "each of the 3 items"),
        ({0: 1, 1: 1, 2: 1}, "must be a list"),
        ([1, [1, 2], 1], "item 1 must be one number, or one for each of its 8 labels or 9 tokens"),
        ([1, np.nan, 1], "finite"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer.step(ITEMS, weights=weights)
    assert trainer.n_steps == 1


def test_targets_by_transformers_names(tmp_path):
    model = Model(families.write_family(tmp_path / "m.gguf", "qwen3"))

    def adapted(targets):
        return [name[:-14] for name in LoRA.new(model, targets=targets).weights if name[-1] == "a"]

    assert adapted("q_proj") == adapted("self_attn.q_proj") == ["blk.0.attn_q", "blk.1.attn_q"]
    assert adapted(["model.layers.1.mlp.up_proj", "*0.ffn_down.weight"]) == [
        "blk.0.ffn_down",
        "blk.1.ffn_up",
    ]
    assert adapted("layers.0.*_proj") == [name for name in adapted(None) if ".0." in name]
    assert adapted("all-linear") == adapted(None)
    # The head is tied to the embeddings.
    assert adapted("lm_head") == adapted("output.weight") == ["output"]
    assert "output" not in adapted("*")
    with pytest.raises(ValueError, match=r"'proj' matches nothing.*down_proj"):
        adapted("proj")
    lora = LoRA.new(model)
    next(iter(lora.weights.values()))[:] = 7
    assert next(iter(lora.weights.values())).max() < 1


@pytest.mark.parametrize("name", NEW)
def test_the_same_bits_with_any_threads_kernels_and_recomputation(tmp_path, name, monkeypatch):
    path = families.write_family(tmp_path / "m.gguf", name)

    def gradients(**options):
        model = Model(path)
        lora = random_lora(model, 1, targets="blk.*")
        trainers = Trainer(model, lora=lora, **options), Trainer(model, **options)
        return np.concatenate([flat(trainer.gradients(ITEMS)) for trainer in trainers])

    expected = gradients(n_threads=1)
    assert_same_bits(gradients(n_threads=5, recompute=True), expected)
    monkeypatch.setenv("LLAMACY_ISA", "scalar")
    assert_same_bits(gradients(), expected)


@pytest.mark.parametrize("name", NEW)
def test_sequences_in_a_step_stay_apart_and_a_merged_model_is_the_adapted_one(tmp_path, name):
    model = Model(families.write_family(tmp_path / "m.gguf", name, "F32"))
    trainer = Trainer(model, lora=(lora := random_lora(model, 1, targets="blk.*")))
    apart = sum(flat(trainer.gradients(item)) * (len(item) - 1) / 97 for item in ITEMS)
    assert_close(flat(trainer.gradients(ITEMS)), apart, 1e-4)

    trainer.save(tmp_path / "merged.gguf")
    adapted, merged = (Context(m, kv_type="f32") for m in (model, Model(tmp_path / "merged.gguf")))
    adapted.set_lora(lora)
    batch = Batch(ITEMS[0], output="all")
    assert_close(merged.decode(batch).logits, adapted.decode(batch).logits, 1e-4)
