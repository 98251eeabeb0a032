"""Small models on every device, whole and split, against the CPU."""

import contextlib
import pickle

import numpy as np
import pytest

import llamacy
from llamacy import Batch

from reference import families, mixed_layers, tiny
from support import all_logits, assert_close, assert_same_bits, some_tokens

# The tolerance for each KV cache type, as a share of the largest logit. A value on the edge between
# two of the type's codes may be rounded to either.
SHARES = {"f32": 1e-4, "f16": 5e-3, "q8_0": 5e-2}


@pytest.fixture(params=[None, 1], ids=["whole", "split"])
def offloaded(request, device, tiny_path):
    with llamacy.Model(tiny_path, device=device, n_gpu_layers=request.param) as loaded:
        yield loaded


def compare(script, models, share=SHARES["f32"], **options):
    """Checks that `script` yields close arrays when it is given a context of each model."""
    options = {"kv_type": "f32"} | options
    actual, expected = (list(script(llamacy.Context(model, **options))) for model in models)
    assert expected
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, share)


def both(path, device, **options):
    return llamacy.Model(path, device=device, **options), llamacy.Model(path)


def prompt_and_steps(context):
    yield context.decode(Batch(some_tokens(133), output="all")).logits
    for token in range(3):
        yield context.decode([token]).logits
    yield context.decode(Batch(some_tokens(31), seq_id=[0, 1, 2] + [1] * 28, output="all")).logits


@pytest.mark.parametrize(
    ("n_head", "n_kv_head", "head_size", "kv_type", "window"),
    [
        (6, 2, 20, "f32", 0),
        (2, 2, 64, "f16", 0),
        (3, 1, 80, "q8_0", 0),
        (5, 1, 18, "q8_0", 37),
        (1, 1, 128, "f16", 5),
        (1, 1, 256, "f16", 0),
    ],
)
def test_attention(device, tmp_path, n_head, n_kv_head, head_size, kv_type, window):
    path = tiny.write_llama(
        tmp_path / "model.gguf",
        n_layer=1,
        n_embd=24,
        n_ff=8,
        n_head=n_head,
        n_kv_head=n_kv_head,
        head_size=head_size,
        metadata={
            "llama.attention.sliding_window": window or None,
            "llama.rope.dimension_count": head_size - 2,
        },
    )
    compare(prompt_and_steps, both(path, device), SHARES[kv_type], kv_type=kv_type)


@pytest.mark.parametrize("kv_type", ["f32", "f16"])
def test_capped_scores_and_no_causality(device, tmp_path, kv_type):
    sizes = {
        "block_count": 1,
        "context_length": 99,
        "embedding_length": 24,
        "feed_forward_length": 8,
        "attention.head_count": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 9,
        "attn_logit_softcapping": 0.7,
        "final_logit_softcapping": 30.0,
    }
    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (24, 24))
    shapes |= dict.fromkeys(
        ("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"), (24,)
    )
    shapes |= {"ffn_gate": (8, 24), "ffn_up": (8, 24), "ffn_down": (24, 8)}
    shapes = {f"blk.0.{name}": shape for name, shape in shapes.items()} | {
        "token_embd": (261, 24),
        "output_norm": (24,),
    }
    path = tiny.write(
        tmp_path / "model.gguf",
        {"general.architecture": "gemma2"}
        | {f"gemma2.{key}": value for key, value in sizes.items()},
        {f"{name}.weight": tiny.floats(name, *shape) / 2 for name, shape in shapes.items()},
    )
    compare(
        lambda context: [context.decode(Batch(some_tokens(40), output="all")).logits],
        both(path, device),
        SHARES[kv_type],
        kv_type=kv_type,
        causal_attn=False,
    )


@pytest.mark.slow
def test_a_model_of_every_common_type(device, mixed_path, tmp_path):
    with llamacy.Model(mixed_path, device=device) as model, llamacy.Model(mixed_path) as on_cpu:
        assert model.fingerprint == on_cpu.fingerprint
        assert_same_bits(model.tensor("blk.0.ffn_up.weight"), on_cpu.tensor("blk.0.ffn_up.weight"))
        model.save(tmp_path / "saved.gguf")
        assert llamacy.Model(tmp_path / "saved.gguf").fingerprint == model.fingerprint
        exact = llamacy.Model(mixed_path, quantize="f32")
        for count in (3, 26):
            assert_close(
                all_logits(model, some_tokens(count)),
                all_logits(exact, some_tokens(count)),
                SHARES["f16"],
            )


def test_the_layers_are_where_they_were_put(device, tiny_path, tmp_path):
    def places(path, n_gpu_layers):
        context = llamacy.Context(llamacy.Model(path, device=device, n_gpu_layers=n_gpu_layers))
        context.decode([1])
        splits = context.scheduler.splits(context.graph)
        return [
            (split.backend, split.ops.count("attention")) for split in splits
        ], context.memory_usage()["cache"]

    page = 2 * 32 * 2 * (20 + 32)
    assert places(tiny_path, 0) == ([("cpu", 2)], {"cpu": 2 * page})
    assert places(tiny_path, 1) == ([("cpu", 1), (device, 1)], {"cpu": page, device: page})
    for count in (None, -1, 2, 99):
        assert places(tiny_path, count) == ([(device, 2)], {"cpu": 0, device: 2 * page})
    rare = {"blk.0.ffn_down.weight": (tiny.weight_bytes("rare", "MXFP4", 72, 96), "MXFP4")}
    path = tiny.write_llama(tmp_path / "rare.gguf", n_ff=96, tensors=rare)
    assert places(path, None)[0] == [(device, 1), ("cpu", 0), (device, 1)]


@pytest.mark.parametrize("kv_type", ["f32", "q8_0"])
def test_memory_operations(offloaded, model, kv_type):
    def script(context):
        memory, step = context.memory, Batch([5, 6], seq_id=[0, 1])
        context.decode(some_tokens(70))
        memory.copy(0, 1)
        for change in (
            lambda: None,
            lambda: memory.remove(1, 10, 45),
            lambda: memory.shift(1, 45, None, -35),
            lambda: memory.divide(0, 0, None, 2),
            lambda: (memory.keep(0), memory.copy(0, 1), memory.remove(1, 20), memory.defrag()),
        ):
            change()
            yield context.decode(step).logits

    compare(script, (offloaded, model), SHARES[kv_type], kv_type=kv_type)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_state_moves_between_a_device_and_the_cpu(offloaded, model, kv_type):
    for models in ((offloaded, model), (model, offloaded)):
        first, second = (llamacy.Context(each, kv_type=kv_type) for each in models)
        first.decode(some_tokens(40))
        first.memory.copy(0, 1)
        first.decode([1, 2])
        second.set_state(state := first.get_state())
        assert second.get_state() == state
        step = Batch([5, 6], seq_id=[0, 1])
        assert_close(second.decode(step).logits, first.decode(step).logits, SHARES[kv_type])


def test_adapters_and_activations(offloaded, model, tmp_path):
    shapes = {
        "blk.0.attn_k.weight": (40, 72),
        "blk.1.ffn_up.weight": (100, 72),
        "output.weight": (261, 72),
    }
    path = tiny.write_lora(tmp_path / "lora.gguf", tiny.lora_factors(shapes))

    def script(context):
        context.set_lora(llamacy.LoRA.load(context.model, path), 0.5)
        context.set_control_vector(tiny.floats("control", 2, 72))
        out = context.decode(some_tokens(5), capture="*", patch={"layer.0.ffn": {1: np.ones(72)}})
        yield from (out.logits, out.embeddings, out.pooled[0], *out.activations.values())
        yield context.model.unembed(out.activations["layer.0.out"])
        with context.profile() as profile:
            yield context.decode(Batch(embeddings=tiny.floats("given", 2, 72))).logits
        assert profile._nanoseconds["attention"] > 0
        context.decode(Batch([1], output="none"))
        yield context.decode([2]).logits

    compare(script, (offloaded, model), output_embeddings=True, pooling="mean")


@pytest.mark.parametrize("n_gpu_layers", [None, 1])
def test_an_encoder_and_a_decoder(device, t5_path, n_gpu_layers):
    def script(context):
        yield context.encode(
            Batch.from_sequences([some_tokens(45), [7, 8]], output="all")
        ).embeddings
        yield context.decode(Batch(some_tokens(30), output="all")).logits
        context.set_state(context.get_state())
        yield context.decode(Batch([1, 2], seq_id=[0, 1])).logits

    model, on_cpu = models = both(t5_path, device, n_gpu_layers=n_gpu_layers)
    compare(script, models)
    # T5 does not scale its scores, so a float16 cache moves these logits by 2% on the CPU too.
    exact, rounded, ours = (
        list(script(llamacy.Context(each, kv_type=kv_type)))[1]
        for each, kv_type in ((on_cpu, "f32"), (on_cpu, "f16"), (model, "f16"))
    )
    assert np.abs(ours - exact).max() <= 2 * np.abs(rounded - exact).max()


def test_tasks(device, bert_path, tiny_path):
    texts = ["one", "and two more"]
    assert_close(
        *(
            llamacy.embed(llamacy.Context(m, pooling="mean"), texts)
            for m in both(bert_path, device)
        ),
        1e-4,
    )
    model, on_cpu = both(tiny_path, device)
    copy = pickle.loads(pickle.dumps(model))
    assert (
        len(
            {
                str([reply.tokens for reply in llamacy.generate(m, texts, max_tokens=4)])
                for m in (copy, on_cpu)
            }
        )
        == 1
    )


def test_an_aborted_call_changes_nothing(offloaded):
    context, answers = llamacy.Context(offloaded, n_ubatch=2), iter([False])
    context.decode([1, 2, 3])
    state = context.get_state()
    context.set_abort_callback(lambda: next(answers, True))
    with contextlib.suppress(llamacy.AbortedError):
        while True:
            context.memory.remove(0, 3)
            context.decode(some_tokens(900))
    assert context.get_state() == state


def test_what_a_device_cannot_take(device, tmp_path):
    before = llamacy.live_objects()
    with pytest.raises(llamacy.UnsupportedError, match="heads of up to 256"):
        llamacy.Model(tiny.write_llama(tmp_path / "wide.gguf", head_size=258), device=device)
    with pytest.raises(MemoryError, match=device):
        llamacy.tensor.Buffer(llamacy.tensor.Backend(device), 2**42)
    for name in (f"{device}99", f"{device}x", "cuda:-1"):
        with pytest.raises(llamacy.BackendError, match="there is no device"):
            llamacy.tensor.Backend(name)
    assert llamacy.live_objects() == before


@pytest.mark.parametrize("n_gpu_layers", [None, 3])
def test_windows_that_free_their_pages(device, tmp_path, n_gpu_layers):
    path = families.write_family(tmp_path / "m.gguf", "gemma3", "F16", attention__sliding_window=40)
    ours = llamacy.Context(
        llamacy.Model(path, device=device, n_gpu_layers=n_gpu_layers), swa_full=False
    )
    theirs, tokens = llamacy.Context(llamacy.Model(path)), some_tokens(260)
    for change in (
        lambda c: c.decode(tokens[:200]),
        lambda c: c.memory.remove(0, 130),
        lambda c: c.decode(tokens[200:]),
        lambda c: c.memory.remove(0, 100, 171),
        lambda c: c.memory.shift(0, 171, None, -71),
        lambda c: c.set_state(c.get_state()),
    ):
        change(ours), change(theirs)
        assert_close(ours.decode([3]).logits, theirs.decode([3]).logits, 5e-3)
    held, full = (sum(c.memory_usage()["cache"].values()) for c in (ours, theirs))
    assert held < full


@pytest.mark.parametrize("name", mixed_layers.MODELS)
def test_layers_that_a_device_lacks_run_on_the_cpu(device, tmp_path, name):
    def script(context):
        yield context.decode(Batch(some_tokens(9), output="all")).logits
        context.memory.remove(0, 5)
        context.set_state(context.get_state())
        yield context.decode([1, 2]).logits

    compare(script, both(families.write_family(tmp_path / "m.gguf", name, "F32"), device))
