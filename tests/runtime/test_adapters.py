import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, LoRA, Model, ModelFileError

from reference import llama, tiny
from support import all_logits, assert_close, assert_same_bits, some_tokens

TOKENS = some_tokens(40)


def fresh_logits(context):
    context.memory.clear()
    return context.decode(Batch(TOKENS, output="all")).logits


def matrices(reference):
    return {
        name: w.shape
        for name, w in reference.weights.items()
        if w.ndim == 2 and name != "token_embd.weight"
    }


def test_several_adapters_add_up_as_if_merged(model, tiny_path, tmp_path):
    context, reference = Context(model, kv_type="f32"), llama.Llama(tiny_path)
    for label, rank, alpha, scale, total in (("x", 3, 6.0, 0.5, 1), ("y", 40, 0.0, -0.1, -0.1)):
        factors = tiny.lora_factors(matrices(reference), rank, label)
        context.set_lora(LoRA.load(model, tiny.write_lora(tmp_path / label, factors, alpha)), scale)
        for name, (a, b) in factors.items():
            reference.weights[name] += total * b @ a
    assert_close(fresh_logits(context), reference.logits(TOKENS), 2e-5)


def test_on_a_quantised_model_it_stays_beside_the_weights(mixed_path, tmp_path):
    model, reference = Model(mixed_path), llama.Llama(mixed_path)
    context, before = Context(model), model.tensor("output.weight")
    plain = context.decode(Batch(TOKENS, output="all"), capture="final_norm")
    factors = tiny.lora_factors({"output.weight": before.shape})
    # So small a change would vanish if it were rounded into the weights.
    context.set_lora(LoRA.load(model, tiny.write_lora(tmp_path / "l", factors, 0.0)), 1e-3)
    a, b = factors["output.weight"]
    assert_close(
        fresh_logits(context) - plain.logits,
        1e-3 * plain.activations["final_norm"] @ a.T @ b.T,
        2e-3,
    )
    assert_same_bits(model.tensor("output.weight"), reference.weights["output.weight"].astype("f4"))


def test_switching_gives_the_same_bits_in_any_order(model, lora, tmp_path):
    other = LoRA.load(
        model,
        tiny.write_lora(
            tmp_path / "o", tiny.lora_factors({"blk.0.attn_k.weight": (40, 72)}, 5, "o")
        ),
    )
    context, plain = Context(model), all_logits(model, TOKENS)
    context.set_lora(lora)
    context.set_lora(other, 2)
    both = fresh_logits(context)
    assert np.abs(both - plain).max() > 0.1
    context.remove_lora(lora)
    context.set_lora(other, 0)
    assert_same_bits(fresh_logits(context), plain)
    context.set_lora(other, 2)
    context.set_lora(lora)
    context.n_threads = 3
    context.memory.clear()
    assert_same_bits(np.concatenate([context.decode([token]).logits for token in TOKENS]), both)
    context.clear_loras()
    assert_same_bits(fresh_logits(context), plain)
    with pytest.raises(ValueError, match="not set"):
        context.remove_lora(lora)


def test_a_context_keeps_a_snapshot_and_then_frees_it(model, lora):
    context = Context(model)
    context.set_lora(lora)
    expected = fresh_logits(context)
    with_it = llamacy.live_objects()["tensor"]
    lora.close()
    assert_same_bits(fresh_logits(context), expected)
    assert context.memory_usage()["adapters"]["cpu"] > 0
    context.remove_lora(lora)
    assert llamacy.live_objects()["tensor"] <= with_it - 4
    with pytest.raises(llamacy.ClosedError):
        context.set_lora(lora)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda context, lora: context.set_lora(lora, 3),
        lambda context, lora: context.set_control_vector(np.ones((2, 72))),
        lambda context, lora: context.memory.shift(0, 5, None, -1),
        lambda context, lora: context.memory.remove(0, 3, 4),
        lambda context, lora: (
            context.memory.remove(0, 9),
            context.decode(TOKENS[9:], patch={"embed": {0: np.ones(72)}}),
        ),
        lambda context, lora: (
            context.memory.shift(0, 0, None, 900),
            context.memory.shift(0, 0, None, -900),
        ),
        lambda context, lora: (
            context.set_lora(lora),
            context.memory.remove(0, 9),
            context.decode(TOKENS[9:]),
            context.clear_loras(),
        ),
    ],
)
def test_tasks_recompute_a_prefix_that_is_no_longer_what_they_would_compute(model, lora, spoil):
    def scores(context):
        return llamacy.generate(context, TOKENS, max_tokens=2, logprobs=3).top_logprobs

    context = Context(model)
    scores(context)
    spoil(context, lora)
    context.set_state(context.get_state())
    served = scores(context)
    context.memory.clear()
    assert_same_bits(served, scores(context))


@pytest.mark.parametrize(
    "task",
    [
        lambda context: llamacy.chat(context, "a b c", max_tokens=2, logprobs=3).top_logprobs,
        lambda context: llamacy.score(context, "a b c", [" d", " e f"]),
    ],
    ids=["chat", "score"],
)
def test_every_task_follows_a_change_of_adapters(model, lora, task):
    used, changes, seen = Context(model), [], set()
    for change in (
        lambda context: None,
        lambda context: context.set_lora(lora),
        lambda context: context.set_lora(lora, 2),
        lambda context: context.set_control_vector(np.ones((2, 72))),
        lambda context: context.clear_loras(),
    ):
        changes.append(change)
        change(used)
        fresh = Context(model)
        for each in changes:
            each(fresh)
        seen.add(expected := task(fresh).tobytes())
        assert task(used).tobytes() == expected
    assert len(seen) == len(changes)


def test_a_control_vector_is_added_to_its_layers_outputs(model, tmp_path):
    rows, context = tiny.floats("control", 2, 72), Context(model)

    def outputs():
        context.memory.clear()
        return context.decode(TOKENS, capture="layer.*.out").activations

    plain = outputs()
    path = tiny.write(
        tmp_path / "c.gguf", {"general.architecture": "controlvector"}, {"direction.1": rows[1]}
    )
    for vector, layers in ((rows, [1]), (path, None)):
        context.set_control_vector(vector, strength=-2, layers=layers)
        assert_same_bits(outputs()["layer.0.out"], plain["layer.0.out"])
        assert_same_bits(outputs()["layer.1.out"], plain["layer.1.out"] - 2 * rows[1])
    for vector, options in (
        (rows[0], {}),
        (rows * np.inf, {}),
        (rows, {"layers": [2]}),
        (rows, {"strength": np.nan}),
    ):
        with pytest.raises(ValueError, match="must"):
            context.set_control_vector(vector, **options)
    assert_same_bits(outputs()["layer.1.out"], plain["layer.1.out"] - 2 * rows[1])


GOOD = tiny.lora_factors({"blk.0.attn_k.weight": (40, 72)})


@pytest.mark.parametrize(
    ("factors", "metadata", "message"),
    [
        (GOOD, {"general.architecture": "gemma"}, "gemma"),
        (GOOD, {"general.type": "model"}, "not a LoRA"),
        ({}, {}, "no tensors"),
        (tiny.lora_factors({"blk.9.attn_k.weight": (40, 72)}), {}, r"blk\.9"),
        (tiny.lora_factors({"blk.0.attn_k.weight": (72, 40)}), {}, "do not fit"),
        ({name: (a, None) for name, (a, b) in GOOD.items()}, {}, "two matrices"),
        ({name: (a, b * np.nan) for name, (a, b) in GOOD.items()}, {}, "NaN"),
    ],
)
def test_a_bad_adapter_file_is_named(model, tmp_path, factors, metadata, message):
    with pytest.raises(ModelFileError, match=rf"bad\.gguf.*{message}"):
        LoRA.load(model, tiny.write_lora(tmp_path / "bad.gguf", factors, metadata=metadata))


def test_the_wrong_file_or_model(model, lora, mixed_path, tmp_path):
    with pytest.raises(FileNotFoundError):
        LoRA.load(model, tmp_path / "none")
    with pytest.raises(ModelFileError, match="adapter_config"):
        LoRA.load(model, tmp_path)
    with pytest.raises(ModelFileError, match="not a control vector"):
        Context(model).set_control_vector(mixed_path)
    with pytest.raises(ValueError, match="another model"):
        Context(Model(mixed_path)).set_lora(lora)
