"""How an architecture's Hugging Face checkpoints become GGUF, and the parts that several share."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamacy._native import MAX_HEAD_SIZE, MAX_LAYERS
from llamacy._support.exact import exp
from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.gguf.array import QuantizedArray
from llamacy.modeling.blocks import Heads

Metadata: TypeAlias = dict[str, Any]


class LazyTensor(NamedTuple):
    """A tensor that is read only when its turn to be written comes."""

    type: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]
    # For a checkpoint's quantised tensor, its bytes as GGUF has them.
    stored: Callable[[], QuantizedArray] | None = None

    def changed(
        self, change: Callable[[NDArray[Any]], NDArray[Any]], shape: tuple[int, ...] | None = None
    ) -> "LazyTensor":
        return LazyTensor(self.type, shape or self.shape, lambda: change(self.read()))


LazyTensors: TypeAlias = dict[str, LazyTensor]

DECODER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
    "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_CLASSIFIER_NAMES = {"classifier": "cls.output", "score": "cls.output"}
# Checkpoints have each expert's matrices apart, or else stacked as transformers holds them.
EXPERT_NAMES = {
    "model.layers.{}.mlp.gate": "blk.{}.ffn_gate_inp",
    "model.layers.{}.mlp.experts.{}.gate_proj": "blk.{}.ffn_gate_exps.{}",
    "model.layers.{}.mlp.experts.{}.up_proj": "blk.{}.ffn_up_exps.{}",
    "model.layers.{}.mlp.experts.{}.down_proj": "blk.{}.ffn_down_exps.{}",
}
STACKED_EXPERTS = {
    "model.layers.{}.mlp.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps.weight",
    "model.layers.{}.mlp.experts.down_proj": "blk.{}.ffn_down_exps.weight",
}
# What a multimodal checkpoint has before the names of its text model, and beside that model.
TEXT_PART = r"(model\.)?language_model\."
OTHER_PARTS = (
    r"(model\.)?(visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)"
    r"|multi_modal_projector)\..*"
)

# Reorders the values of a tensor, given its GGUF name and the metadata of the architecture.
Reordering: TypeAlias = Callable[[str, NDArray[Any], Settings], NDArray[Any]]


def _renamed(names: Mapping[str, str], name: str) -> str | None:
    for pattern, target in names.items():
        # A checkpoint of the layers alone, as for embeddings, has no "model." in its names.
        expression = re.escape(pattern.removeprefix("model.")).replace(r"\{\}", r"(\d+)")
        if match := re.fullmatch(expression, name.removeprefix("model.")):
            return target.format(*match.groups())
    return None


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """How a family's Hugging Face folders become GGUF files."""

    # The values of `model_type` in config.json that belong to the family.
    model_types: tuple[str, ...]
    # Where two families share a `model_type`, says whether a config.json is this one's.
    accepts: Callable[[Settings], bool] = lambda config: True
    # Turns config.json into the metadata under the architecture's name. An array under a key that
    # ends in ".weight" becomes a tensor.
    settings: Callable[[Settings], Metadata]
    # Each module's GGUF name, with {} for each number. Its weight and bias follow it.
    names: Mapping[str, str] = field(default_factory=DECODER_NAMES.copy)
    # The same, by whole names, for the tensors that are no module's weight or bias.
    parameters: Mapping[str, str] = field(default_factory=dict)
    # Changes a GGUF name that depends on the metadata under the architecture's name.
    rename: Callable[[str, Settings], str] = lambda name, settings: name
    # The values of the settings that config.json may leave out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # For writing adapters: what transformers has before the modules' names, but for the head's, and
    # the `names` that a model with this metadata and these GGUF tensors lacks.
    stem: str = ""
    absent: Callable[[Settings, Collection[str]], Collection[str]] = lambda settings, weights: ()
    # A regular expression for the family's own keys of config.json that change nothing.
    inert: str = ""
    # Regular expressions: a start of tensors' names to strip, and whole names to leave out.
    prefix: str = ""
    ignored: str = ""
    # These put in GGUF's order the rows of a weight, a bias or an adapter's B, and the columns of a
    # weight or an adapter's A.
    order_rows: Reordering = lambda name, values, settings: values
    order_columns: Reordering = lambda name, values, settings: values
    # Makes any other change to the tensors, which have their GGUF names by then, given config.json.
    adjust: Callable[[LazyTensors, Settings], None] = lambda tensors, config: None
    # Last, changes the tensors and the metadata together.
    amend: Callable[[LazyTensors, Metadata], None] = lambda tensors, metadata: None

    @property
    def left_out(self) -> str:
        """The pattern of the tensors to leave out, with RoPE's frequencies, which settings give."""
        return self.ignored + r"|.*rotary_emb\.inv_freq"

    def gguf_name(self, name: str, settings: Settings) -> str:
        """Returns the GGUF name of a checkpoint's tensor, given the architecture's metadata."""
        return self.rename(self._usual_name(name), settings)

    def module_names(self, name: str, settings: Settings, weights: Collection[str]) -> list[str]:
        """Returns transformers' names for the module that has a GGUF weight, the newest last.

        `weights` are the names of the model's tensors. A stack of experts is named as a parameter.
        """
        absent, found = self.absent(settings, weights), []
        modules = {theirs: f"{ours}.weight" for theirs, ours in self.names.items()}
        for theirs, ours in (modules | dict(self.parameters)).items():
            ours = self.rename(ours, settings).replace(".transposed", ".weight")
            if theirs not in absent and (module := _renamed({ours: theirs}, name)):
                found.append(module if name == "output.weight" else self.stem + module)
        return found

    def _usual_name(self, name: str) -> str:
        own_name = re.sub(f"^{self.prefix}", "", name)
        if whole := _renamed(self.parameters, own_name):
            return whole
        module, _, suffix = own_name.rpartition(".")
        if renamed := _renamed(self.names, module) or _renamed(_CLASSIFIER_NAMES, module):
            return renamed + "." + {"gamma": "weight", "beta": "bias"}.get(suffix, suffix)
        raise UnsupportedError(f"the tensor {name} has no place in this architecture")


def convert_dimensions(config: Settings, norm: str = "rms_norm_eps") -> Metadata:
    """Returns the sizes that every family has. `norm` is the config's key for the epsilon."""
    n_embd, n_head = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_size = config.integer("head_dim", n_embd // n_head, most=MAX_HEAD_SIZE)
    epsilon = "layer_norm_rms_epsilon" if norm == "rms_norm_eps" else "layer_norm_epsilon"
    return {
        "vocab_size": config.integer("vocab_size"),
        "embedding_length": n_embd,
        "block_count": config.integer("num_hidden_layers", most=MAX_LAYERS),
        "feed_forward_length": config.integer("intermediate_size"),
        "context_length": config.integer("max_position_embeddings"),
        "attention.head_count": n_head,
        "attention.head_count_kv": config.integer("num_key_value_heads", n_head),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        f"attention.{epsilon}": config.number(norm, 1e-6, zero=True),
    }


def respelled(config: Settings, **old_names: str) -> Settings:
    """Returns the config with each usual key taken from its other spelling, where it has that."""
    found = {key: config.raw(old) for key, old in old_names.items() if old in config}
    return config.changed(**found)


def layer_types(
    config: Settings, kinds: Sequence[str], by_default: Callable[[int], str]
) -> list[str]:
    """Returns which of the `kinds` each layer is, by `by_default` if the config does not say."""
    layers = range(config.integer("num_hidden_layers", most=MAX_LAYERS))
    listed = config.raw("layer_types") or list(map(by_default, layers))
    if not isinstance(listed, Sequence) or len(listed) != len(layers):
        raise ModelFileError("layer_types must have an entry for each layer")
    old_names = {"mamba": "linear_attention", "attention": "full_attention"}
    listed = [old_names.get(str(kind), kind) for kind in listed]
    if others := [kind for kind in listed if kind not in kinds]:
        raise UnsupportedError(f"the layer type {others[0]!r} is not supported")
    return listed


def only_where(size: int, layers: Iterable[bool]) -> NDArray[np.int32]:
    """Returns the metadata for a size that some layers have, with 0 for the others."""
    return np.array([size if has_it else 0 for has_it in layers], np.int32)


def convert_windows(config: Settings, by_default: Callable[[int], object]) -> Metadata:
    """Returns the sliding window's metadata.

    `by_default` says whether a layer has the window, if `layer_types` does not.
    """
    if "sliding_window" not in config:
        return {}
    kinds = ("full_attention", "sliding_attention")
    listed = layer_types(config, kinds, lambda layer: kinds[bool(by_default(layer))])
    return {
        "attention.sliding_window": config.integer("sliding_window"),
        "attention.sliding_window_pattern": [kind == kinds[1] for kind in listed],
    }


def pair_neighbours(name: str, values: NDArray[Any], settings: Settings) -> NDArray[Any]:
    """Makes neighbours of the two rows of Q and K that rotate together."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return values
    head_size = Heads.read(settings).size
    if head_size % 2 or len(values) % head_size:
        raise ModelFileError(f"{name} has {len(values)} rows, which are not heads of {head_size}")
    halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
    return halves.swapaxes(1, 2).reshape(values.shape)


def _read_stack(parts: list[LazyTensor]) -> NDArray[Any]:
    return np.stack([part.read() for part in parts])


def stack_experts(tensors: LazyTensors) -> None:
    """Joins `NAME_exps.0.weight`, `NAME_exps.1.weight` and so on into `NAME_exps.weight`."""
    for stem in [name.removesuffix(".0.weight") for name in tensors if "_exps.0.weight" in name]:
        parts: list[LazyTensor] = []
        while part := tensors.pop(f"{stem}.{len(parts)}.weight", None):
            parts.append(part)
        if len({(part.type, part.shape) for part in parts}) > 1:
            raise ModelFileError(f"the experts of {stem} differ in shape or type")
        shape = (len(parts), *parts[0].shape)
        tensors[f"{stem}.weight"] = LazyTensor(parts[0].type, shape, partial(_read_stack, parts))


def gate_and_up(name: str) -> tuple[str, ...]:
    """Names the halves of a tensor that is a gate's rows and then up's, or else returns ()."""
    if "ffn_gate_up" not in name:
        return ()
    return name.replace("gate_up", "gate"), name.replace("gate_up", "up")


def take_half(values: NDArray[Any], half: int) -> NDArray[Any]:
    """Returns the first or the second half of the rows of a matrix, or of each in a stack."""
    if values.ndim < 2 or values.shape[-2] % 2:
        raise ModelFileError(f"a gate and its up cannot together have shape {values.shape}")
    return np.split(values, 2, axis=-2)[half]


def halve_gates(tensors: LazyTensors) -> None:
    """Splits each tensor that is a gate's rows and then up's in two."""
    for name in [name for name in tensors if gate_and_up(name)]:
        both = tensors.pop(name)
        shape = take_half(np.broadcast_to(0, both.shape), 0).shape
        for half, half_name in enumerate(gate_and_up(name)):
            tensors[half_name] = both.changed(partial(take_half, half=half), shape)


def reshape(tensors: LazyTensors, suffix: str, *shape: int) -> None:
    """Reshapes the tensors whose names end in `suffix`. One size may be -1."""
    for name, tensor in tensors.items():
        if name.endswith(suffix):
            try:
                new = np.broadcast_to(0, tensor.shape).reshape(shape).shape
            except ValueError:
                raise ModelFileError(f"{name} cannot have shape {tensor.shape}") from None
            tensors[name] = tensor.changed(methodcaller("reshape", new), new)


def _negated_exponentials(logs: NDArray[Any]) -> NDArray[Any]:
    if not (np.abs(logs := logs.astype(np.float64)) < 80).all():
        raise ModelFileError("a recurrent layer's A_log is out of range")
    return np.array([-exp(each) for each in logs.ravel().tolist()], np.float32).reshape(logs.shape)


def convert_state_space(tensors: LazyTensors, n_taps: int) -> None:
    """Gives the convolution and the decay of each delta net or Mamba-2 layer their GGUF forms."""
    reshape(tensors, "ssm_conv1d.weight", -1, n_taps)
    for name, tensor in tensors.items():
        if name.endswith(".ssm_a"):
            tensors[name] = tensor.changed(_negated_exponentials)


def convert_mamba(tensors: LazyTensors, metadata: Metadata) -> None:
    convert_state_space(tensors, metadata["ssm.conv_kernel"])
    for suffix in (".ssm_a", ".ssm_d"):
        reshape(tensors, suffix, -1, 1)
    reshape(tensors, ".ssm_norm.weight", metadata["ssm.group_count"], -1)


def require_unclamped_steps(config: Settings) -> None:
    """Refuses a Mamba-2 that limits its time steps. transformers spells infinity in two ways."""
    config.require("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
