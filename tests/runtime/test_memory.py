import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model

from reference import llama, tiny
from support import all_logits, assert_close, assert_same_bits, some_tokens


@pytest.mark.parametrize("length", [5, 32, 70])
def test_copies_share_their_tokens_and_then_go_their_own_ways(model, length):
    context, prefix = Context(model, n_ctx=length + 6), some_tokens(length)
    context.decode(prefix)
    for seq_id in (1, 2):
        context.memory.copy(0, seq_id)
    assert context.memory.n_used == length
    for step in range(2):
        logits = context.decode(Batch([10, 11, 12], seq_id=[0, 1, 2])).logits
        for seq_id in range(3):
            assert_same_bits(
                logits[seq_id], all_logits(model, [*prefix, *[10 + seq_id] * (step + 1)])[-1]
            )
    context.memory.keep(1)
    assert context.memory.n_used == length + 2
    assert context.memory.tokens(0).size == 0
    context.memory.clear()
    assert context.memory.n_used == 0


@pytest.mark.parametrize(("start", "stop"), [(0, 7), (20, 53), (64, 96)])
def test_removal_from_the_middle_hides_those_tokens_from_later_ones(model, tiny_path, start, stop):
    context, tokens = Context(model, kv_type="f32"), some_tokens(110)
    context.decode(tokens[:100])
    context.memory.copy(0, 1)
    context.memory.remove(0, start, stop)
    assert context.memory.positions(0).tolist() == [*range(start), *range(stop, 100)]
    assert context.memory.tokens(0).tolist() == [*tokens[:start], *tokens[stop:100]]

    hidden = np.zeros((110, 110), bool)
    hidden[100:, start:stop] = True
    expected = llama.Llama(tiny_path).logits(tokens, hidden=hidden)
    assert_close(context.decode(Batch(tokens[100:], output="all")).logits, expected[100:], 2e-5)
    untouched = context.decode(Batch(tokens[100:], seq_id=1)).logits[0]
    assert_same_bits(untouched, all_logits(model, tokens, kv_type="f32")[-1])
    context.memory.remove(1)
    assert context.memory.n_used == 110 - (stop - start)


def test_edges_of_ranges_and_ids(model):
    context = Context(model)
    memory = context.memory
    context.decode([1, 2, 3])
    memory.remove(0, 1, 1)
    memory.remove(0, 99)
    memory.remove(5)
    memory.copy(0, 0)
    assert memory.tokens(0).tolist() == [1, 2, 3]
    for call in (
        lambda: memory.remove(0, 2, 1),
        lambda: memory.remove(-1),
        lambda: memory.keep(-1),
    ):
        with pytest.raises(ValueError, match="must be from"):
            call()
    memory.copy(5, 0)
    assert memory.n_used == 0


@pytest.mark.parametrize(
    ("move", "moved"),
    [
        (lambda memory: memory.shift(0, 40, None, 1000), [*range(40), *range(1040, 1070)]),
        (lambda memory: memory.divide(0, 0, 64, 4), [*np.arange(64) // 4, *range(64, 70)]),
        (lambda memory: memory.divide(0, 0, None, 3), [*np.arange(70) // 3]),
    ],
)
@pytest.mark.parametrize(("kv_type", "error"), [("f32", 1e-4), ("f16", 3e-3), ("q8_0", 3e-2)])
def test_moved_tokens_match_numpy_and_leave_their_copies_alone(
    model, tiny_path, move, moved, kv_type, error
):
    context, tokens = Context(model, kv_type=kv_type), some_tokens(80)
    context.decode(tokens[:70])
    context.memory.copy(0, 1)
    move(context.memory)
    assert context.memory.positions(0).tolist() == moved
    positions = [*range(70), *range(moved[-1] + 1, moved[-1] + 11)]
    expected = llama.Llama(tiny_path).logits(tokens, positions, moved=moved)
    assert_close(context.decode(Batch(tokens[70:], output="all")).logits, expected[70:], error)
    untouched = context.decode(Batch(tokens[70:], seq_id=1)).logits[0]
    assert_same_bits(untouched, all_logits(model, tokens, kv_type=kv_type)[-1])


def cached_values(context):
    """The keys and values of a state whose cache is float32."""
    n_tokens, width = context.memory.n_used, 2 * 2 * 40  # of the tiny model's two layers
    records = context.get_state()[-32 - 4 * n_tokens * width : -32]
    return np.frombuffer(records, "f4").reshape(n_tokens, width)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": {"llama.rope.dimension_count": 8}},
        {"metadata": {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}},
        {"tensors": {"rope_freqs.weight": np.linspace(1, 8, 10, dtype="f4")}},
    ],
)
def test_shifted_keys_are_those_of_decoding_there(tmp_path, options):
    model, tokens = Model(tiny.write_llama(tmp_path / "m.gguf", **options)), some_tokens(50)
    shifted, fresh = Context(model, kv_type="f32"), Context(model, kv_type="f32")
    shifted.decode(Batch(tokens, pos=range(700, 750)))
    shifted.memory.shift(0, 0, None, -697)
    fresh.decode(Batch(tokens, pos=range(3, 53)))
    assert_close(cached_values(shifted), cached_values(fresh), 1e-4)


def test_a_move_that_cannot_be_made_changes_nothing(model):
    context = Context(model, n_ctx=12)
    context.decode(some_tokens(10))
    context.memory.copy(0, 1)
    before = context.get_state()
    for start, stop, delta in ((0, None, -1), (5, None, -2), (0, 5, 2), (5, None, 2**31 - 1)):
        with pytest.raises(ValueError, match="keep their order"):
            context.memory.shift(0, start, stop, delta)
    with pytest.raises(ValueError, match="by must be"):
        context.memory.divide(0, 0, None, 0)
    with pytest.raises(llamacy.ContextFullError, match="3 tokens needed, 2 free"):
        context.memory.shift(0, 7, None, 1)
    assert context.get_state() == before


def cache_bytes(context):
    return context.memory_usage()["cache"]["cpu"]


def test_memory_follows_the_tokens_in_use(model):
    context, page = Context(model, n_ctx=2**31 - 1), 2 * 2 * 32 * (20 + 32) * 2
    assert cache_bytes(context) == 0
    context.decode(some_tokens(2000))
    assert cache_bytes(context) == 63 * page
    context.memory.copy(0, 1)
    assert cache_bytes(context) == 63 * page
    expected = context.decode(Batch([1], seq_id=1)).logits
    assert cache_bytes(context) == 64 * page

    context.memory.remove(1, 1995)
    context.memory.defrag()
    assert (cache_bytes(context), context.memory_usage()["compute"]) == (63 * page, {"cpu": 0})
    assert_same_bits(
        context.decode(Batch([*some_tokens(2000)[1995:], 1], seq_id=1)).logits, expected
    )
    context.memory.clear()
    assert cache_bytes(context) == 0


@pytest.mark.parametrize("head_size", [20, 64, 170])
def test_an_8_bit_cache_is_numpys_with_the_same_rounding(tmp_path, head_size):
    path, tokens = (
        tiny.write_llama(tmp_path / "m.gguf", head_size=head_size, n_layer=1),
        some_tokens(150),
    )
    logits = all_logits(Model(path), tokens, kv_type="q8_0")
    errors = np.abs(logits - llama.Llama(path, byte_cache=True).logits(tokens))
    # The median, because float32 tips a few codes over to the next integer.
    assert np.median(errors) < 2e-5
    assert_close(logits, llama.Llama(path).logits(tokens), 2e-2)


def test_thirty_thousand_forks_in_any_order(model):
    context, ids = Context(model), np.random.RandomState(0).permutation(30_000) * 70_001
    context.decode(Batch([1, 2, 3], seq_id=5))
    before = context.memory_usage()["cache"]
    for seq_id in ids:
        context.memory.copy(5, seq_id)
    for seq_id in ids[::2]:
        context.memory.remove(seq_id)
    context.set_state(context.get_state())
    assert [len(context.memory.tokens(seq_id)) for seq_id in ids] == [0, 3] * 15_000
    assert (context.memory.n_used, context.memory_usage()["cache"]) == (3, before)
