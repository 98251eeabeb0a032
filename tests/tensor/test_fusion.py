"""What a layer fuses to, and the barriers that one token passes."""

import pytest

from llamacy import Context, Model

from reference import families
from support import some_tokens

ATTENTION = ["matmul", "attention", "matmul"]
LAYERS = {
    "llama": ([*ATTENTION, "matmul", "matmul"], 5),
    "qwen3": ([*ATTENTION, "matmul", "matmul"], 5),
    "qwen3moe": ([*ATTENTION, "matmul", "route", "expert_ffn"], 8),
    "gemma3": ([*ATTENTION, "rms_norm", "matmul", "matmul", "rms_norm"], 7),
}


def barriers_of_one_token(context):
    with context.profile():
        context.decode([1])
        return context._handle.profiles[0].n_barriers


@pytest.mark.parametrize("name", LAYERS)
def test_the_ops_and_barriers_of_a_layer(tmp_path, name):
    ops, n_barriers = LAYERS[name]
    shallow, deep = (
        Context(Model(families.write_family(tmp_path / f"{n}", name, block_count=n)), n_threads=2)
        for n in (2, 3)
    )
    first = deep.graph.ops.index("matmul")
    assert list(deep.graph.ops[first : first + 2 * len(ops)]) == 2 * ops
    assert barriers_of_one_token(deep) - barriers_of_one_token(shallow) == n_barriers
    # The threads share the segments of a long sequence, and then merge them.
    for context in (shallow, deep):
        context.decode(some_tokens(200))
    assert barriers_of_one_token(deep) - barriers_of_one_token(shallow) == n_barriers + 1
