"""Capturing and patching: over many texts, by functions, and while generating."""

import asyncio
import pickle

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Engine, Model, Sampling, capture, generate

from reference import families
from support import assert_same_bits, some_tokens

TOKENS = some_tokens(700)
LETTERS = Sampling(logit_bias=dict.fromkeys(range(97, 123), 1e3))
OPTIONS = {"max_tokens": 6, "sampling": LETTERS, "logprobs": 0}


@pytest.fixture(params=["llama", "gemma3", "qwen35", "gemma4"])
def family(request, tmp_path):
    return Model(families.write_family(tmp_path / "m.gguf", request.param, untied=True))


def centred(rows):
    """What a row becomes depends on the others, so a cut in the prompt would show."""
    return rows - rows.mean(0) / 2


def test_a_glob_takes_the_inner_parts_only_by_name(model):
    def names(glob):
        return list(Context(model).decode([1, 2], capture=glob).activations)

    assert names("layer.0.*") == ["layer.0.attn", "layer.0.ffn", "layer.0.out"]
    assert names("*0.attn*") == ["layer.0.attn"]
    assert names("*0*hidden") == ["layer.0.ffn.hidden"]
    assert names("*.0.*heads") == ["layer.0.attn.heads"]
    with pytest.raises(ValueError, match=r"layer\.N\.attn\.pattern"):
        names("layer.0.attn.p*")


def test_capture_is_a_contexts_with_a_float32_cache(family):
    texts, names = [TOKENS[:n] for n in (1, 40, 600, 3)], ["*", "*heads", "*hidden", "*pattern"]
    together = capture(family, texts, names)
    for ids, ours in zip(texts, together, strict=True):
        expected = Context(family, kv_type="f32").decode(ids, capture=names).activations
        assert list(ours) == list(expected)
        for name in ours:
            assert_same_bits(ours[name], expected[name])
    for pool, reduce in (("last", lambda x: x[-1]), ("mean", lambda x: x.mean(0, np.float64))):
        pooled = capture(family, texts, names[:3], pool=pool)
        for name, rows in pooled.items():
            assert_same_bits(rows, np.array([reduce(each[name]) for each in together], np.float32))
        assert_same_bits(capture(family, texts[1], "embed", pool=pool)["embed"], pooled["embed"][1])
    with pytest.raises(ValueError, match="cannot be pooled"):
        capture(family, texts, "*pattern", pool="mean")


def test_capture_stops_after_its_last_layer(model):
    context = Context(model)
    with context.profile() as profile:
        capture(context, TOKENS[:9], "embed")
    assert "matmul" not in str(profile)


def test_a_function_gets_the_whole_batch_once(model):
    name, context = "layer.0.attn.heads", Context(model, n_ubatch=16)
    before = Context(model).decode(TOKENS[:90], capture=name).activations[name]
    expected = Context(model).decode(TOKENS[:90], patch={name: dict(enumerate(centred(before)))})
    assert_same_bits(context.decode(TOKENS[:90], patch={name: centred}).logits, expected.logits)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: 1 / 0, ZeroDivisionError, "division"),
        (lambda x: None, TypeError, "returned None"),
        (lambda x: x[:, 1:], ValueError, "must have shape"),
        (lambda x: x + np.nan, ValueError, "finite"),
    ],
)
def test_a_function_that_fails_changes_nothing(model, function, error, message):
    context = Context(model)
    context.decode([1, 2, 3])
    state = context.get_state()
    with pytest.raises(error, match=message):
        context.decode([4, 5], patch={"layer.1.out": function})
    assert context.get_state() == state
    with pytest.raises(error, match=message):
        generate(model, "abc", patch={"layer.1.out": function})


def test_a_function_cannot_use_what_is_running_it(model):
    context = Context(model)
    with pytest.raises(llamacy.BusyError):
        context.decode([1], patch={"embed": lambda x: context.decode([1])})
    with Engine(model) as engine:
        for m in (model, context, engine):
            with pytest.raises(llamacy.BusyError):
                generate(m, "abc", patch={"embed": lambda x, m=m: generate(m, "a")})
    # Another context, or the model's head, is free.
    other = Context(model)
    generate(model, "abc", max_tokens=1, patch={"embed": lambda x: (other.decode([1]), x)[1]})


def by_hand(model, prompt, reply, **options):
    context = Context(model)
    return [context.decode(ids, **options) for ids in (prompt, *([t] for t in reply.tokens[:-1]))]


def test_generating_is_decoding_by_hand(family):
    options = {"capture": ["layer.1.out", "*pattern"], "patch": {"layer.0.out": centred}}
    prompts = [TOKENS[:n] for n in (650, 5, 300, 5, 1, 290)]
    # The cache is too small for them all, so some are dropped and decoded again.
    replies = generate(Context(family, n_ctx=660), prompts, **options, **OPTIONS)
    for prompt, reply in zip(prompts, replies, strict=True):
        outputs = by_hand(family, prompt, reply, **options)
        assert reply.tokens.tolist() == [97 + each.logits[0, 97:123].argmax() for each in outputs]
        for name, rows in pickle.loads(pickle.dumps(reply)).activations.items():
            assert len(rows) == len(prompt) + 5
            parts = [each.activations[name] for each in outputs]
            if name.endswith("pattern"):
                parts = [np.pad(p, ((0, 0), (0, 0), (0, len(rows) - p.shape[2]))) for p in parts]
            assert_same_bits(rows, np.concatenate(parts))


def test_vectors_go_by_the_index_of_a_token(model):
    vector = np.full(model.n_embd, 3.0)
    patch = {"layer.0.out": {-1: vector, 5: -vector}}
    rows = generate(model, [1, 2, 3], capture="layer.0.out", patch=patch, **OPTIONS).activations
    assert np.flatnonzero((np.abs(rows["layer.0.out"]) == 3).all(1)).tolist() == [2, 5]
    with pytest.raises(ValueError, match="before all its 3 tokens"):
        generate(model, [1, 2, 3], patch={"embed": {-4: vector}})
    with pytest.raises(ValueError, match="at most 6 tokens are decoded"):
        generate(model, [1, 2, 3], max_tokens=4, patch={"embed": {6: vector}})
    everywhere = generate(model, [1], capture="*.ffn", patch={"*.ffn": {0: vector}}, **OPTIONS)
    assert [rows[0, 0] for rows in everywhere.activations.values()] == [3, 3]
    with pytest.raises(ValueError, match="two patches"):
        generate(model, [1], patch={"*.ffn": abs, "layer.0.ffn": abs})
    with pytest.raises(ValueError, match="not patched"):
        generate(model, [1], patch={"layer.0.attn.pattern": abs})
    assert generate(model, [1], max_tokens=0, capture="embed").activations["embed"].shape[0] == 0
    assert generate(model, [1], max_tokens=1).activations == {}


def test_neighbours_and_later_requests_keep_their_bits(family):
    def fail(rows):
        raise KeyError("mine")

    prompt = TOKENS[:80]
    calls = [{"patch": {"embed": centred}}, {}, {"capture": "embed"}, {"patch": {"embed": abs}}]
    alone = [generate(family, prompt, **options, **OPTIONS) for options in calls]

    async def together(engine):
        more = [*calls, {"patch": {"embed": fail}}]
        started = (engine.generate(prompt, **options, **OPTIONS) for options in more)
        return await asyncio.gather(*started, return_exceptions=True)

    with Engine(family) as engine:
        for _ in range(2):
            *replies, error = asyncio.run(together(engine))
            assert isinstance(error, KeyError)
            for reply, expected in zip(replies, alone, strict=True):
                assert_same_bits(reply.logprobs, expected.logprobs)
            assert len(replies[2].activations["embed"]) == 85
    assert not np.array_equal(alone[0].logprobs, alone[1].logprobs)


def test_t5_captures_its_encoder_and_generates_with_its_decoder(t5_path):
    model = Model(t5_path)
    expected = Context(model).encode(Batch([5, 6, 7], output="all")).embeddings
    assert_same_bits(capture(model, [5, 6, 7], "final_norm")["final_norm"], expected)
    reply = generate(model, [5, 6, 7], capture="layer.0.cross", patch={"embed": abs}, **OPTIONS)
    assert len(reply.activations["layer.0.cross"]) == 6
