import hashlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamacy
from llamacy import Batch, Context, Model, StateError

from reference import llama, tiny
from support import ISAS, TESTS, assert_close, assert_same_bits, some_tokens


def forked(model, length=5, **options):
    context = Context(model, **options)
    context.decode(some_tokens(length))
    context.memory.copy(0, 3)
    context.decode(Batch([8, 9], seq_id=[0, 3]))
    return context


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0"])
def test_state_goes_on_under_another_id_size_and_kernel_set(
    isa, mixed_path, tmp_path, monkeypatch, kv_type
):
    source = forked(Model(mixed_path), 70, kv_type=kv_type)
    source.save_state(tmp_path / "one", 3)
    monkeypatch.setenv("LLAMACY_ISA", ISAS[ISAS.index(isa) - 1])
    target = Context(Model(mixed_path), n_ctx=75, kv_type=kv_type)
    target.decode([1, 2])
    target.load_state(tmp_path / "one", 12)
    assert target.memory.tokens(12).tolist() == [*some_tokens(70), 9]
    assert target.memory.tokens(0).tolist() == [1, 2]
    expected = source.decode(Batch([4, 5], seq_id=3)).logits
    assert_same_bits(target.decode(Batch([4, 5], seq_id=12)).logits, expected)


def test_shared_tokens_are_stored_once_and_shared_again(model):
    source = forked(model, 100)
    assert source.state_size() < source.state_size(0) * 1.03
    target = Context(model, n_ctx=102)
    target.set_state(source.get_state())
    assert target.memory_usage()["cache"] == source.memory_usage()["cache"]
    assert target.get_state() == source.get_state()


def test_moved_and_gapped_sequences_come_back(model):
    source, target = forked(model, 90), Context(model)
    source.memory.remove(3, 10, 45)
    source.memory.divide(0, 0, 20, 2)
    target.set_state(source.get_state())
    assert target.memory.n_used == source.memory.n_used
    batch = Batch([1, 2], seq_id=[0, 3])
    assert_same_bits(target.decode(batch).logits, source.decode(batch).logits)


def test_the_size_is_that_of_the_tokens(model):
    context = Context(model, n_ctx=8192)
    context.decode(some_tokens(10))
    keys_and_values = 10 * 2 * 2 * 40 * 2
    assert keys_and_values < len(context.get_state()) < keys_and_values + 300


def test_any_truncation_or_flipped_byte_is_refused(model):
    data, context = forked(model).get_state(), forked(model, 3)
    before = context.get_state()
    for at in range(len(data)):
        for bad in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            with pytest.raises(StateError):
                context.set_state(bad)
    with pytest.raises(StateError):
        context.set_state(data + b"\0")
    assert context.get_state() == before


@pytest.fixture(scope="module")
def windowed_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("windowed") / "m.gguf"
    metadata = {"llama.attention.sliding_window": 3, "llama.attention.sliding_window_pattern": 2}
    with Model(tiny.write_llama(path, metadata=metadata)) as loaded:
        yield loaded


@settings(max_examples=600)
@given(seed=st.integers(0, 2**32 - 1), kind=st.sampled_from(["plain", "windowed", "format 1"]))
def test_damage_behind_a_right_checksum_is_harmless(model, windowed_model, seed, kind):
    model = windowed_model if kind == "windowed" else model
    random, context = np.random.RandomState(seed), forked(model, 3, n_ctx=150, swa_full=False)
    whole, before = forked(model, 54, swa_full=False).get_state(), context.get_state()
    end = 1100  # of the headers, the tokens and the first group's flags
    if kind == "format 1":
        whole, end = (TESTS / "golden" / "state-1-f16.bin").read_bytes(), 190
    data = bytearray(whole[:-32])
    for at in random.randint(52, end, size=random.randint(1, 3)):
        data[at] = random.choice([0, 1, 2, 33, 128, 255])
    try:
        context.set_state(data + hashlib.sha256(data).digest())
    except (StateError, llamacy.ContextFullError):
        assert context.get_state() == before
    else:
        context.set_state(context.get_state(0), 7)
        context.memory.clear()
        assert (context.memory.n_used, context.memory_usage()["cache"]) == (0, {"cpu": 0})


def test_state_is_bound_to_the_model_and_its_adapters(model, lora, tmp_path, tiny_path):
    data = forked(model).get_state()
    weights = tiny.dequantize(
        tiny.weight_bytes("blk.1.ffn_up", "F32", 100, 72, 1 / np.sqrt(72)), "F32"
    )
    same = Model(tiny.write_llama(tmp_path / "same.gguf", tensors={"blk.1.ffn_up.weight": weights}))
    Context(same).set_state(data)
    weights[57, 31] *= 1.001
    for change in (
        {"tensors": {"blk.1.ffn_up.weight": weights}},
        {"metadata": {"llama.rope.freq_base": 9.0}},
    ):
        with pytest.raises(StateError, match="another model"):
            Context(Model(tiny.write_llama(tmp_path / "other.gguf", **change))).set_state(data)

    context = Context(model)
    context.set_lora(lora)
    adapted = context.get_state()
    for change in (
        lambda: context.set_lora(lora, 0.5),
        lambda: context.set_control_vector(np.ones((2, 72))),
    ):
        change()
        for saved in (data, adapted):
            with pytest.raises(StateError, match="adapters"):
                context.set_state(saved)
        context.set_lora(lora)
    context.set_control_vector(None)
    context.set_state(adapted)


def test_state_that_does_not_suit_the_context(model, tiny_path):
    data = forked(model).get_state()
    with pytest.raises(StateError, match=r"F16.*F32"):
        Context(model, kv_type="f32").set_state(data)
    with pytest.raises(StateError, match="2 sequences"):
        Context(model).set_state(data, 0)
    with pytest.raises(StateError, match="n_seq_max"):
        Context(model, n_seq_max=3).set_state(data)
    with pytest.raises(llamacy.ContextFullError, match="7 tokens needed, 6 free"):
        Context(model, n_ctx=6).set_state(data)
    with pytest.raises(StateError, match="not llamacy's"):
        Context(model).load_state(tiny_path)
    with pytest.raises(TypeError):
        Context(model).set_state("a path")


@pytest.mark.parametrize(("kv_type", "error"), [("f16", 3e-3), ("q8_0", 3e-2)])
def test_format_1_still_loads(model, tiny_path, kv_type, error):
    context = Context(model, kv_type=kv_type)
    context.load_state(TESTS / "golden" / f"state-1-{kv_type}.bin")
    assert context.memory.n_used == 7
    expected = llama.Llama(tiny_path).logits([*some_tokens(5), 9, 1])[-1]
    assert_close(context.decode(Batch([1], seq_id=3)).logits[0], expected, error)


def test_format_1_with_tokens_that_it_does_not_hold_is_refused_at_once(model):
    header = (TESTS / "golden" / "state-1-f16.bin").read_bytes()[: 52 + 16]
    state = header + struct.pack("<2I", 0, 2**32 - 1)
    with pytest.raises(StateError, match="damaged"):
        Context(model).set_state(state + hashlib.sha256(state).digest())


def test_format_1_still_loads_with_its_adapters(model, lora):
    context = Context(model)
    context.set_lora(lora, 0.5)
    context.set_control_vector(tiny.floats("control", 2, 72))
    context.load_state(TESTS / "golden" / "state-1-adapted.bin")
    assert context.memory.tokens(0).tolist() == [1, 2]
