"""An architecture with one file's settings and weights, and what tracing it shows."""

import numpy as np

from llamacy._settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.models import architecture_named
from llamacy.models.dimensions import Dimensions
from llamacy.models.network import Network
from llamacy.models.offload import Offload
from llamacy.models.rope import Rotation
from llamacy.models.variant import GraphCache, Variant
from llamacy.models.weights import Weights
from llamacy.tensor import Backend, Graph, Tensor
from llamacy.tensor.gguf_shards import Shards

# In the order of GGUF's `pooling_type`.
POOLINGS = ("none", "mean", "cls", "last", "rank")

# Settings that change no result, or none unless another one that is applied says so.
_INERT = {
    *("vocab_size", "tensor_data_layout", "classifier.output_labels", "expert_used_count"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
}


class Definition:
    """Making one checks every setting and shape. The weights are empty until they are loaded."""

    def __init__(
        self, shards: Shards, backend: Backend, n_gpu_layers: int | None, long_rope: bool
    ) -> None:
        metadata = Settings(shards.metadata)
        self.architecture = architecture = architecture_named(metadata.text("general.architecture"))
        if "token_embd.weight" not in shards.tensors:
            raise ModelFileError("this is not a whole model: token_embd.weight is missing")
        self.settings = settings = metadata.under(architecture.name)
        n_vocab = shards.tensors["token_embd.weight"].shape[0]
        self.size = Dimensions.read(settings, n_vocab, architecture.centered_norms)
        self.long_rope = long_rope
        if long_rope and "rope_factors_long.weight" not in shards.tensors:
            raise UnsupportedError("long_rope is for a model with two sets of RoPE factors")
        # A decoder's layers with no head serve only to encode.
        self.decodes = bool(architecture.decoder) and not settings.flag("lacks_head", False)
        self.encodes = bool(architecture.encoder) or not self.decodes
        self.has_sources = self.encodes and self.decodes
        self.ranks = not architecture.decoder and any(n.startswith("cls.") for n in shards.tensors)
        pooling = settings.integer("pooling_type", 4 * self.ranks, least=0, most=len(POOLINGS) - 1)
        self.pooling = POOLINGS[pooling]
        self.causal = settings.flag("attention.causal", architecture.decoder is not None)
        self.decoder_start_id: int | None = None
        if self.has_sources:
            bos = metadata.raw("tokenizer.ggml.bos_token_id")
            self.decoder_start_id = settings.integer(
                "decoder_start_token_id", bos, least=0, most=n_vocab - 1
            )
        self.graphs = GraphCache()
        tied = self.decodes and "output.weight" not in shards.tensors
        self.weights = Weights(shards, Offload(backend, n_gpu_layers, self.size, tied))
        try:
            self._survey()
        except BaseException:
            self.close()
            raise

    def _survey(self) -> None:
        """Traces each way of running, with all the weights that it can take."""
        variants = [Variant()] if self.decodes else []
        if self.encodes:
            variants.append(Variant(encoding=True, pooled=True, ranked=self.ranks))
        self.activation_names: dict[bool, tuple[str, ...]] = {}  # by whether it is encoding
        self.adaptable: set[str] = set()  # the weights to which a LoRA applies
        unused = set(self.weights.entries)
        for variant in variants:
            net = self._network(variant)
            self.graphs.put(variant, net.graph)
            self.trace_with(net)
            unused -= net.used
            self.adaptable |= net.adaptable
            self.activation_names[variant.encoding] = tuple(net.activations)
        self.n_positions, self.n_token_types = net.n_positions, net.n_token_types
        self._ropes = {layer: rope[1:] for layer, rope in net.ropes.items()}
        if unused:
            raise UnsupportedError(
                f"the tensor {min(unused)} has no place in a {self.architecture.name} model"
            )
        self._refuse_unapplied_settings()

    def _refuse_unapplied_settings(self) -> None:
        settings = self.settings
        for key, value in settings.values.items():
            ours = key.startswith((settings.prefix, "prism.")) and key not in settings.seen
            if (
                ours
                and key.removeprefix(settings.prefix) not in _INERT
                and (isinstance(value, np.ndarray) or value)
            ):
                raise UnsupportedError(f"llamacy does not apply the setting {key} = {value!r:.60}")

    def _network(self, variant: Variant) -> Network:
        return Network(self.weights, self.settings, self.size, variant, self.long_rope)

    def trace_with(self, net: Network) -> Graph:
        architecture = self.architecture

        def body() -> Tensor:
            if architecture.encoder and net.variant.encoding:
                return architecture.encoder(net)
            assert architecture.decoder
            return net.norm(architecture.final_norm, architecture.decoder(net))

        return net.trace(body, architecture.head)

    def trace(self, variant: Variant) -> Graph:
        return self.trace_with(self._network(variant))

    def trace_unembedding(self) -> Graph:
        net, architecture = self._network(Variant()), self.architecture
        hidden = net.graph.input("hidden", (None, self.size.n_embd))
        net.graph.output(
            "logits", architecture.head(net, net.norm(architecture.final_norm, hidden))
        )
        return net.graph

    def rotation(self) -> Rotation | None:
        if not self._ropes:
            return None
        interleaved, frequencies, _ = next(iter(self._ropes.values()))
        rows = np.zeros((self.size.n_layer, len(frequencies)), np.float32)
        for layer, (_, frequencies, divisors) in self._ropes.items():
            rows[layer] = frequencies / self.weights.read(divisors) if divisors else frequencies
        return Rotation(rows, interleaved)

    def close(self) -> None:
        self.graphs.clear()
        self.weights.close()
