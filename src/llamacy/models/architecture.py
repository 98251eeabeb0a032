"""What an architecture must supply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from llamacy._arguments import Floats
from llamacy._settings import Settings
from llamacy.models.layers import Network
from llamacy.tensor import Tensor


@dataclass(frozen=True)
class Architecture:
    name: str
    # From the network's inputs to the last hidden state of the wanted tokens, before the head.
    forward: Callable[[Network], Tensor]

    # The rest converts a Hugging Face checkpoint.
    model_types: tuple[str, ...]
    # Its modules' GGUF names, with {} for the layer.
    checkpoint_names: Mapping[str, str]
    # From config.json: the metadata under the architecture's name, and any tensors that it implies.
    convert_settings: Callable[[Settings], tuple[dict[str, Any], dict[str, Floats]]]
    # A tensor, given by its GGUF name, in GGUF's order.
    rearrange: Callable[[str, NDArray[Any], Settings], NDArray[Any]]
