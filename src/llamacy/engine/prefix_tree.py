"""A radix tree over token ids, for finding who shares the longest prefix with a prompt."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

import numpy as np

from llamacy._support.arguments import Ids
from llamacy.engine.request import NO_IDS

_Holder = TypeVar("_Holder", bound=Hashable)


def common_prefix_length(a: Ids, b: Ids) -> int:
    """Returns the number of leading ids that are equal in two arrays."""
    count = min(len(a), len(b))
    if count == 0:
        return 0
    differs = a[:count] != b[:count]
    first = int(differs.argmax())
    return first if differs[first] else count


class _Node(Generic[_Holder]):
    __slots__ = ("children", "edge", "holders")

    def __init__(self, edge: Ids, holders: dict[_Holder, None]) -> None:
        self.edge = edge  # the tokens between its parent and it
        self.holders = holders  # all whose tokens reach this far, the newest last
        self.children: dict[int, _Node[_Holder]] = {}  # by the first token of their edges

    def split(self, length: int) -> None:
        """Moves the end of the edge, from `length` on, into a new child."""
        child = _Node(self.edge[length:].copy(), self.holders.copy())
        child.children = self.children
        self.edge, self.children = self.edge[:length].copy(), {int(child.edge[0]): child}


class PrefixTree(Generic[_Holder]):
    """The token ids of some holders. It has a node only where two part or one ends."""

    def __init__(self) -> None:
        self._root: _Node[_Holder] = _Node(NO_IDS, {})

    def __len__(self) -> int:
        return len(self._root.holders)

    def add(self, holder: _Holder, tokens: Ids) -> None:
        node, depth = self._root, 0
        node.holders[holder] = None
        while depth < len(tokens):
            rest = tokens[depth:]
            child = node.children.get(int(rest[0]))
            if child is None:
                child = node.children[int(rest[0])] = _Node(rest.copy(), {})
            elif (n_shared := common_prefix_length(child.edge, rest)) < len(child.edge):
                child.split(n_shared)
            child.holders[holder] = None
            node, depth = child, depth + len(child.edge)

    def remove(self, holder: _Holder, tokens: Ids) -> None:
        """Removes a holder, given the tokens that it was added with."""
        node, depth = self._root, 0
        del node.holders[holder]
        while depth < len(tokens):
            child = node.children[first := int(tokens[depth])]
            if len(child.holders) == 1:
                del node.children[first]
                break
            del child.holders[holder]
            node, depth = child, depth + len(child.edge)
        if node is not self._root and len(node.children) == 1:
            (child,) = node.children.values()
            if len(child.holders) == len(node.holders):
                node.edge = np.concatenate([node.edge, child.edge])
                node.children = child.children

    def longest_match(self, tokens: Ids) -> tuple[int, _Holder]:
        """Returns the length of the longest prefix that is held, and its newest holder.

        The tree must not be empty.
        """
        node, depth = self._root, 0
        while depth < len(tokens) and (child := node.children.get(int(tokens[depth]))):
            n_shared = common_prefix_length(child.edge, tokens[depth:])
            node, depth = child, depth + n_shared
            if n_shared < len(child.edge):
                break
        return depth, next(reversed(node.holders))

    def contents(self) -> Iterator[tuple[_Holder, Ids]]:
        """Yields each holder with its tokens, and asserts on the way that the tree is sound."""
        stack = [(self._root, NO_IDS)]
        while stack:
            node, tokens = stack.pop()
            ending = set(node.holders)
            for first, child in node.children.items():
                assert child.edge[0] == first, "a child is filed under the wrong token"
                assert ending.issuperset(child.holders), "a holder skips a node, or takes two ways"
                ending.difference_update(child.holders)
                stack.append((child, np.concatenate([tokens, child.edge])))
            assert node is self._root or ending or len(node.children) > 1, "a node is needless"
            yield from ((holder, tokens) for holder in ending)
