"""A model whose layers differ in head size, KV heads, RoPE and window, and share keys."""

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Decoder
from llamacy.modeling.rope import Rope

from reference import tiny
from support import all_logits, assert_close, assert_same_bits, some_tokens

N_EMBD, N_HEAD = 40, 4
# Head size, KV heads, RoPE's base and window; or the earlier layer whose keys it reads.
LAYERS = [(12, 2, 100, 40), (36, 1, 5000, 0), (12, 2, 100, 40), (20, 4, None, 0), 2, 1]
TOKENS = some_tokens(200)


def shape_of(index):
    return LAYERS[LAYERS[index]] if isinstance(LAYERS[index], int) else LAYERS[index]


class Motley(Decoder):
    name = "motley"

    def __init__(self, settings):
        super().__init__(settings)
        self.ropes = {
            base: Rope.read(settings, size, unscaled_base=base) for size, _, base, _ in LAYERS[:2]
        }

    def decoder(self, t):
        tables = {base: t.rope_table(rope) for base, rope in self.ropes.items()}
        x = t.mark("embed", t.token_embeddings())
        for layer in t.layers(self.n_layer):
            size, n_kv, base, window = shape_of(layer.index)
            normed = layer.rms_norm("attn_norm", x, 1e-5)
            if isinstance(owner := LAYERS[layer.index], int):
                heads = layer.shared_attention(layer.linear("attn_q", normed, N_HEAD * size), owner)
            else:
                q, k, v = blocks.qkv(layer, normed, blocks.Heads(N_HEAD, n_kv, size))
                heads = layer.attention(q, k, v, size, rope=tables.get(base), window=window)
            x = layer.output(x + layer.linear("attn_output", heads, N_EMBD))
        return x

    def final_norm(self, t, x):
        return t.rms_norm("output_norm", x, 1e-5)


def make_weights():
    weights = {"token_embd": tiny.floats("embd", 261, N_EMBD), "output_norm": np.ones(N_EMBD, "f4")}
    for index in range(len(LAYERS)):
        size, n_kv, _, _ = shape_of(index)
        shapes = {"q": (N_HEAD * size, N_EMBD), "output": (N_EMBD, N_HEAD * size)}
        if not isinstance(LAYERS[index], int):
            shapes["k"] = shapes["v"] = (n_kv * size, N_EMBD)
        for part, shape in shapes.items():
            weights[f"blk.{index}.attn_{part}"] = tiny.floats(f"{index} {part}", *shape) / 6
        weights[f"blk.{index}.attn_norm"] = 1 + tiny.floats(f"{index} norm", N_EMBD) / 8
    return weights


WEIGHTS = make_weights()


def rms(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)


def rotated(heads, base):
    if base is None:
        return heads
    half = heads.shape[-1] // 2
    angles = np.arange(len(heads))[:, None, None] * float(base) ** (-np.arange(half) / half)
    a, b, cos, sin = heads[..., :half], heads[..., half:], np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def numpy_logits(tokens, weights=WEIGHTS):
    x, kept = weights["token_embd"][tokens].astype(float), {}
    distance = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
    for index, own in enumerate(LAYERS):
        size, n_kv, base, window = shape_of(index)
        normed = rms(x) * weights[f"blk.{index}.attn_norm"]
        q, *kv = (
            (normed @ weights[name].T).reshape(len(x), -1, size)
            for part in "qkv"
            if (name := f"blk.{index}.attn_{part}") in weights
        )
        kept[index] = kv or kept[own]
        k, v = (np.repeat(each, N_HEAD // n_kv, 1) for each in kept[index])
        scores = np.einsum("qhd,khd->hqk", rotated(q, base), rotated(k, base)) / np.sqrt(size)
        odds = np.exp(scores) * ((distance >= 0) & (distance < (window or len(x))))
        heads = np.einsum("hqk,khd->qhd", odds / odds.sum(-1, keepdims=True), v)
        x = x + heads.reshape(len(x), -1) @ weights[f"blk.{index}.attn_output"].T
    return rms(x) @ weights["token_embd"].T


@pytest.fixture
def open_motley(tmp_path, monkeypatch):
    monkeypatch.setattr("llamacy.model.family_named", lambda name: Motley)
    settings = {"block_count": len(LAYERS), "embedding_length": N_EMBD, "context_length": 512}
    metadata = {"general.architecture": "motley"} | {f"motley.{k}": v for k, v in settings.items()}
    tensors = {f"{name}.weight": values for name, values in WEIGHTS.items()}
    path = tiny.write(tmp_path / "m.gguf", metadata | tiny.vocabulary(), tensors)
    return lambda **options: Model(path, **options)


def test_it_matches_numpy_with_the_same_bits_however_it_runs(open_motley, isa):
    model = open_motley()
    logits = all_logits(model, TOKENS, kv_type="f32")
    assert_close(logits, numpy_logits(TOKENS), 1e-5)
    for n_ubatch in (1, 7):
        options = {"n_ubatch": n_ubatch, "swa_full": False, "n_threads": 3}
        assert_same_bits(all_logits(model, TOKENS, kv_type="f32", **options), logits)


def test_only_the_layers_that_own_keys_take_memory(open_motley):
    context = Context(open_motley(), kv_type="f32")
    context.decode(TOKENS[:100])
    stored = 100 * 2 * 4 * sum(size * n_kv for size, n_kv, _, _ in LAYERS[:4])
    assert stored < context.state_size() < stored + 2000
    assert str(context.graph).count("attention(") == 6
    assert str(context.graph).count("k=") == 4


def test_state_and_shifts_follow_each_group(open_motley):
    model = open_motley()
    moved, fresh, loaded = (Context(model, kv_type="f32", swa_full=False) for _ in range(3))
    moved.decode(TOKENS)
    moved.memory.shift(0, 0, None, 100)
    loaded.set_state(moved.get_state())
    fresh.decode(Batch(TOKENS, pos=np.arange(100, 300)))
    assert_same_bits(logits := loaded.decode([5]).logits, moved.decode([5]).logits)
    assert_close(logits, fresh.decode([5]).logits, 1e-4)


def test_with_no_cache_shared_keys_give_the_same_states_and_get_gradients(open_motley):
    model = open_motley()
    context = Context(model, kv_type="f32", output_embeddings=True, pooling="mean")
    assert_same_bits(
        llamacy.embed(model, TOKENS, normalize=False), context.decode(TOKENS).pooled[0]
    )

    def loss(change):
        logits = numpy_logits(TOKENS[:59], WEIGHTS | {name: WEIGHTS[name] + change})
        return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(59), TOKENS[1:60]])

    name = "blk.1.attn_k"
    direction = 1e-5 * tiny.floats("direction", *WEIGHTS[name].shape).astype(float)
    gradient = llamacy.Trainer(model).gradients(TOKENS[:60])[f"{name}.weight"]
    expected = (loss(direction) - loss(-direction)) / 2
    assert (gradient * direction).sum() == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("n_gpu_layers", [None, 4, 2])
def test_on_a_device(open_motley, n_gpu_layers):
    for device in llamacy.devices()[1:] or pytest.skip("there is no device"):
        model = open_motley(device=device, n_gpu_layers=n_gpu_layers)
        logits = all_logits(model, TOKENS, kv_type="f32", swa_full=False, n_ubatch=50)
        assert_close(logits, numpy_logits(TOKENS), 1e-4)
