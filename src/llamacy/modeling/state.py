"""The state that a model's layers keep, sorted into groups of layers that are alike."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llamacy._support.arguments import Floats
from llamacy.gguf import types
from llamacy.modeling.rope import Rope
from llamacy.modeling.weights import Weights


class GroupKey(NamedTuple):
    """What the layers of a state group have in common. `kind` is one of `_native.GROUP_KINDS`."""

    kind: str
    n_heads: int = 0
    head_size: int = 0
    window: int = 0
    rope: Rope | None = None
    divisors: str | None = None  # the tensor that divides the RoPE's frequencies
    scratch_on_device: bool = False  # each side has scratch of its own
    slot_size: int = 0  # the floats of a layer's recurrent state


class Slot(NamedTuple):
    """Where one layer's state is. These are attributes of the ops that use it."""

    group: int
    slot: int


class GroupParams(NamedTuple):
    """The fields of the engine's lc_group_params."""

    kind: str
    type: int
    n_slots: int
    n_host_slots: int
    n_heads: int
    head_size: int
    window: int
    frequencies: Floats
    interleaved: bool
    slot_size: int


@dataclass
class Group:
    key: GroupKey
    index: int
    layers: list[int] = field(default_factory=list)  # by slot
    n_host_slots: int = 0

    def params(self, kv_type: int, weights: Weights) -> GroupParams:
        kind, n_heads, head_size, window, rope, divisors, _, slot_size = self.key
        frequencies = rope.frequencies if rope else np.empty(0, np.float32)
        return GroupParams(
            kind=kind,
            type=types.F32.id if kind in ("scratch", "recurrent") else kv_type,
            n_slots=len(self.layers),
            n_host_slots=self.n_host_slots,
            n_heads=n_heads,
            head_size=head_size,
            window=window,
            frequencies=frequencies / weights.read(divisors) if divisors else frequencies,
            interleaved=bool(rope and rope.interleaved),
            slot_size=slot_size,
        )


class StateLayout:
    """Tracing fills it in. Saved state lists the groups in this order, so that must not change."""

    def __init__(self) -> None:
        self._groups: dict[GroupKey, Group] = {}
        self.device_slots: set[tuple[int, int]] = set()

    @property
    def groups(self) -> list[Group]:
        return list(self._groups.values())

    @property
    def lasting_groups(self) -> list[Group]:
        return [group for group in self.groups if group.key.kind != "scratch"]

    def has(self, kind: str) -> bool:
        return any(key.kind == kind for key in self._groups)

    def declare(self, key: GroupKey, layer: int, on_device: bool) -> Slot:
        """Returns the layer's slot, which it adds the first time. The host's layers come first."""
        if key not in self._groups:
            self._groups[key] = Group(key, len(self._groups))
        group = self._groups[key]
        if layer not in group.layers:
            if on_device:
                self.device_slots.add((group.index, len(group.layers)))
            group.layers.append(layer)
            group.n_host_slots += not on_device
        return Slot(group.index, group.layers.index(layer))

    def declare_scratch(self, n_heads: int, head_size: int, on_device: bool) -> Slot:
        """Returns the one slot that serves every such layer in turn, when nothing is cached."""
        key = GroupKey("scratch", n_heads, head_size, scratch_on_device=on_device)
        return self.declare(key, 0, on_device)

    def values_per_token(self) -> int:
        """Counts the numbers that a cached token takes, over all layers."""
        groups = self.lasting_groups
        return sum(2 * len(g.layers) * g.key.n_heads * g.key.head_size for g in groups)

    def recurrent_bytes(self) -> int:
        """Counts the bytes of one sequence's recurrent state, over all layers."""
        return sum(4 * len(group.layers) * group.key.slot_size for group in self.groups)
