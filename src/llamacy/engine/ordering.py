"""The order in which a list of requests decodes each shared prefix only once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from llamacy.engine.prefix_tree import common_prefix_length
from llamacy.engine.request import DecodingRequest


def _largest_branch_last(requests: Sequence[DecodingRequest]) -> list[DecodingRequest]:
    """Reorders sorted requests so that, wherever they part, the largest branch goes last.

    A fork needs its checkpoint until its last branch starts. In this order a sequence holds at most
    log2(n_requests) of them, where a long text with many short branches could need one for each.
    """
    n_shared = np.array([common_prefix_length(a.tokens, b.tokens) for a, b in pairwise(requests)])
    ordered: list[DecodingRequest] = []
    branches = [(0, len(requests))]
    while branches:
        first, end = branches.pop()
        if end - first <= 1:
            ordered += requests[first:end]
            continue
        within = n_shared[first : end - 1]
        cuts = first + 1 + np.flatnonzero(within == within.min())
        parts = sorted(pairwise([first, *cuts.tolist(), end]), key=lambda part: part[1] - part[0])
        branches += reversed(parts)
    return ordered


def _note_fork_lengths(requests: Sequence[DecodingRequest]) -> None:
    """Notes where each request needs a checkpoint, for later ones to copy."""
    for request, following in reversed(list(pairwise(requests))):
        n_shared = common_prefix_length(request.tokens, following.tokens[: following.first_wanted])
        inherited = [length for length in following.fork_lengths if length < n_shared]
        request.fork_lengths = (*inherited, n_shared)


def order_for_sharing(
    requests: Sequence[DecodingRequest], needs_checkpoints: bool
) -> list[DecodingRequest]:
    """Makes neighbours of the requests that share a prefix.

    `needs_checkpoints` is for a context that cannot cut a sequence at just any length.
    """
    ordered = sorted(requests, key=lambda r: (r.encoder_input.tobytes(), r.tokens.tobytes()))
    if needs_checkpoints:
        ordered = _largest_branch_last(ordered)
        _note_fork_lengths(ordered)
    return ordered
