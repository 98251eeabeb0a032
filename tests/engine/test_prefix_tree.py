import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from llamacy.engine.prefix_tree import PrefixTree

TOKENS = st.lists(st.integers(0, 2), max_size=7)


def n_shared(a, b):
    return max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 6), TOKENS, TOKENS), max_size=40))
def test_the_tree_finds_what_a_search_of_every_holder_does(actions):
    tree, held = PrefixTree(), {}
    for holder, tokens, query in actions:
        if holder in held:
            tree.remove(holder, np.array(held.pop(holder), "i4"))
        else:
            held[holder] = tokens
            tree.add(holder, np.array(tokens, "i4"))
        assert {holder: ids.tolist() for holder, ids in tree.contents()} == held
        if held:
            lengths = {h: n_shared(ids, query) for h, ids in held.items()}
            newest = max(reversed(held), key=lengths.get)
            assert tree.longest_match(np.array(query, "i4")) == (lengths[newest], newest)
