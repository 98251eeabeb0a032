import numpy as np
import pytest

from llamacy import Batch, Context

from reference import llama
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
