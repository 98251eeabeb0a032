"""What an architecture must supply."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from llamacy._arguments import Floats
from llamacy._settings import Settings
from llamacy.errors import UnsupportedError
from llamacy.models.layers import Network
from llamacy.tensor import Tensor


@dataclass(frozen=True)
class Architecture:
    name: str
    # From the network's inputs to the last layer's output.
    forward: Callable[[Network], Tensor]

    # The rest converts a Hugging Face checkpoint.
    model_types: tuple[str, ...]
    # Its modules' GGUF names, with {} for the layer.
    checkpoint_names: Mapping[str, str]
    # From config.json: the metadata under the architecture's name, and any tensors that it implies.
    convert_settings: Callable[[Settings], tuple[dict[str, Any], dict[str, Floats]]]
    # A tensor, given by its GGUF name, in GGUF's order of rows. The last argument is the head size.
    rearrange: Callable[[str, NDArray[Any], int], NDArray[Any]]

    def gguf_name(self, name: str) -> str:
        """For a checkpoint's tensor."""
        module, _, suffix = name.rpartition(".")
        layer = re.search(r"(?<=\.)\d+(?=\.)", module)
        pattern = module.replace(layer[0], "{}", 1) if layer else module
        if pattern not in self.checkpoint_names:
            raise UnsupportedError(f"the tensor {name} has no place in a {self.name} model")
        return f"{self.checkpoint_names[pattern].format(layer and layer[0])}.{suffix}"
