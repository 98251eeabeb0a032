"""What an architecture must supply."""

from collections.abc import Callable
from dataclasses import dataclass

from llamacy.models.conversion import Conversion
from llamacy.models.network import Network
from llamacy.tensor import Tensor


@dataclass(frozen=True)
class Architecture:
    name: str
    conversion: Conversion
    # Each goes from the network's inputs to its last layer's output.
    decoder: Callable[[Network], Tensor] | None = None
    encoder: Callable[[Network], Tensor] | None = None
    # Whether its norms are layer norms, and not RMS norms.
    centered_norms: bool = False
    # From the decoder's last layer to its hidden states, and from those to logits.
    final_norm: str = "output_norm"
    head: Callable[[Network, Tensor], Tensor] = Network.head
