"""EmbeddingGemma: Gemma 3's layers, in which tokens see each other both ways."""

from dataclasses import replace

from llamacy._support.settings import Settings
from llamacy.architectures import gemma3
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Encoder
from llamacy.modeling.conversion import Metadata
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor


def convert_settings(config: Settings) -> Metadata:
    return gemma3.convert_settings(config.changed(use_bidirectional_attention=False))


class GemmaEmbedding(Encoder):
    name = "gemma-embedding"
    conversion = replace(
        gemma3.Gemma3.conversion, accepts=gemma3.looks_both_ways, settings=convert_settings
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.layers = gemma3.Gemma3(settings)
        self.layers.windows = list(map(blocks.each_way, self.layers.windows))

    def encoder(self, t: Tracer) -> Tensor:
        return self.layers.final_norm(t, self.layers.decoder(t))
