"""An architecture with one file's settings and weights, and the graphs traced from it."""

from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError, UnsupportedError
from llamacy.gguf.shards import Shards
from llamacy.modeling.architecture import Architecture, Decoder, Encoder
from llamacy.modeling.classifier import read_classifier
from llamacy.modeling.offload import Offload
from llamacy.modeling.tracer import Declarations, Tracer
from llamacy.modeling.variant import GraphCache, Variant
from llamacy.modeling.weights import EMBEDDINGS, Weights
from llamacy.tensor import Backend, Graph, Tensor
from llamacy.tensor.graph import apply
from llamacy.tensor.program import ACTIVATION_OPS

# In the order of GGUF's `pooling_type`.
POOLINGS = ("none", "mean", "cls", "last", "rank")

# The activation of each Dense layer that sentence-transformers puts after the pooling.
DENSE_ACTIVATIONS = "llamacy.embedding.dense_activations"

# Settings that change no result, or none unless another one that is applied says so.
_INERT = {
    *("vocab_size", "tensor_data_layout", "classifier.output_labels", "expert_used_count"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("dense_2_feat_in", "dense_2_feat_out", "dense_3_feat_in", "dense_3_feat_out"),
}

# The shape of one token's part of each activation. An attention pattern has -1 for its keys.
Shapes: TypeAlias = dict[str, tuple[int, ...]]


class MtpHead(NamedTuple):
    """A head for multi-token prediction. Its state is apart from the model's."""

    graph: Graph  # from the input "hidden" to the outputs "own_hidden" and "logits"
    declared: Declarations


def _dense_layers(metadata: Settings, shards: Shards) -> dict[str, str]:
    """Returns the activation of each Dense layer by its name. llama.cpp's have none."""
    if DENSE_ACTIVATIONS in metadata:
        return {f"dense.{i}": each for i, each in enumerate(metadata.texts(DENSE_ACTIVATIONS))}
    return {
        name: "identity" for name in ("dense_2", "dense_3") if f"{name}.weight" in shards.tensors
    }


class Definition:
    """Making one checks every setting and shape. The weights are empty until they are loaded."""

    def __init__(
        self,
        family: type[Architecture],
        shards: Shards,
        backend: Backend,
        n_gpu_layers: int | None,
        long_rope: bool,
    ) -> None:
        if EMBEDDINGS not in shards.tensors:
            raise ModelFileError(f"this is not a whole model: {EMBEDDINGS} is missing")
        metadata = Settings(shards.metadata)
        self.settings = settings = metadata.under(family.name)
        self.architecture = architecture = family(settings)
        if long_rope and "rope_factors_long.weight" not in shards.tensors:
            raise UnsupportedError("long_rope is for a model with two sets of RoPE factors")
        self.weights = Weights(shards, Offload(backend, n_gpu_layers, architecture.n_layer))
        self.declared = Declarations(self.weights, settings, long_rope)
        self.graphs = GraphCache()

        is_decoder = isinstance(architecture, Decoder)
        # A decoder's layers with no head serve only to encode.
        self.decodes = is_decoder and not settings.flag("lacks_head", False)
        self.encodes = isinstance(architecture, Encoder) or not self.decodes
        self.is_encoder_decoder = self.encodes and self.decodes
        self.classifier = read_classifier(metadata, settings, self.weights)
        self.ranks = bool(self.classifier and not self.classifier.per_token)
        self.fills_masks = not is_decoder and "mlm.dense.weight" in shards.tensors
        usual_pooling = POOLINGS.index("rank" if self.ranks else "none")
        pooling = settings.integer("pooling_type", usual_pooling, least=0, most=len(POOLINGS) - 1)
        self.pooling = POOLINGS[pooling]
        self.causal = settings.flag("attention.causal", is_decoder)
        self.decoder_start_id: int | None = None
        if self.is_encoder_decoder:
            bos = metadata.raw("tokenizer.ggml.bos_token_id")
            self.decoder_start_id = settings.integer(
                "decoder_start_token_id", bos, least=0, most=self.declared.n_vocab - 1
            )
        self.dense_layers = _dense_layers(metadata, shards)
        self.n_embedding = architecture.n_embd  # the length of a text's vector, after those
        self.mtp: MtpHead | None = None
        self._activations: dict[bool, Shapes] = {}  # by whether it is encoding
        try:
            self._survey()
        except BaseException:
            self.close()
            raise

    def _survey(self) -> None:
        """Traces each way of running, which declares all the weights and state that there are."""
        self.mtp = self._trace_mtp_head() if self.decodes else None
        variants = [Variant()] if self.decodes else []
        if self.encodes:
            variants.append(Variant(encoding=True, embeddings=True))
        for variant in variants:
            tracer = self._tracer(variant)
            self.graphs.put(variant, tracer.graph)
            self._trace_outputs(tracer)
            self._activations[variant.encoding] = tracer.shapes
        for head, is_there in (("labels", self.classifier), ("logits", self.fills_masks)):
            if is_there:
                self.graphs.get(Variant(head=head), self.trace)
        self.projection = self._trace_projection()
        if unused := self.weights.entries.keys() - self.weights.constants.keys():
            raise UnsupportedError(
                f"the tensor {min(unused)} has no place in a {self.architecture.name} model"
            )
        self._refuse_unapplied_settings()

    def _trace_mtp_head(self) -> MtpHead | None:
        declared = Declarations(self.weights, self.settings, self.declared.long_rope)
        t = Tracer(declared, self.architecture.n_embd, Variant())
        t.start()
        if (outputs := self.decoder().mtp_head(t)) is None:
            t.graph.close()
            return None
        for name, output in zip(("own_hidden", "logits"), outputs, strict=True):
            t.graph.output(name, output)
        return MtpHead(t.graph, declared)

    def _trace_projection(self) -> Graph | None:
        """Returns the graph of any Dense layers, from the input "pooled" to "projected"."""
        if not self.dense_layers:
            return None
        t = self._tracer(Variant())
        x = t.input("pooled", ("tokens", self.architecture.n_embd))
        for name, activation in self.dense_layers.items():
            if activation not in {"identity", *ACTIVATION_OPS}:
                raise UnsupportedError(f"the activation {activation!r:.40} is not supported")
            self.n_embedding = t.rows_of(f"{name}.weight")
            x = t.on_host.linear(name, x, self.n_embedding)
            x = x if activation == "identity" else apply(activation, x=x)
            del self.declared.adaptable[f"{name}.weight"]
        t.graph.output("projected", x)
        return t.graph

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

    def activations(self, encoding: bool) -> Shapes:
        """Returns the names of the activations, in order, each with the shape of a token's part."""
        return self._activations.get(encoding) or self._activations[not encoding]

    def decoder(self) -> Decoder:
        """Returns the architecture, or raises if the model gives no logits."""
        if not self.decodes or not isinstance(self.architecture, Decoder):
            raise UnsupportedError(
                f"this {self.architecture.name} model gives no logits for a next token; "
                "it serves embed(), and with a head rerank(), classify() or fill_mask()"
            )
        return self.architecture

    def _tracer(self, variant: Variant) -> Tracer:
        return Tracer(self.declared, self.architecture.n_embd, variant)

    def trace_hidden(self, t: Tracer) -> Tensor:
        """Traces the way from the engine's inputs to the hidden states."""
        architecture = self.architecture
        t.start()
        if isinstance(architecture, Encoder) and t.variant.encoding:
            return t.mark("final_norm", architecture.encoder(t))
        assert isinstance(architecture, Decoder)
        return t.mark("final_norm", architecture.final_norm(t, architecture.decoder(t)))

    def _trace_outputs(self, t: Tracer) -> None:
        variant, graph, hidden = t.variant, t.graph, self.trace_hidden(t)
        if variant.pooled:
            graph.output("hidden", hidden)
        hidden = t.wanted_rows(hidden)
        if variant.embeddings:
            graph.output("output_embeddings", hidden)
        if not variant.encoding:
            graph.output("logits", self.decoder().head(t, hidden))
        for name in variant.capture:
            graph.output(name, t.activations[name])

    def trace_head(self, t: Tracer) -> None:
        """Traces the way from the input "hidden" to the output of the variant's head.

        That is "labels", the classifier's scores; "logits"; or "scores", which is the
        log-probability of each of the input "targets" and the entropy.
        """
        architecture, head = self.architecture, t.variant.head
        t.on_device = self.weights.offload.device is not None
        x = t.input("hidden", ("tokens", architecture.n_embd))
        if head == "labels":
            x = architecture.classifier(t, x)
        elif self.fills_masks and isinstance(architecture, Encoder):
            x = architecture.mask_head(t, x)
        else:
            x = self.decoder().head(t, x)
        if head == "scores":
            x = apply("token_scores", logits=x, labels=t.indices("targets"))
        t.graph.output(head, x)

    def trace(self, variant: Variant) -> Graph:
        tracer = self._tracer(variant)
        (self.trace_head if variant.head else self._trace_outputs)(tracer)
        return tracer.graph

    @cached_property
    def unembedding(self) -> Graph:
        """The graph from the input "hidden", through the final norm and the head, to "logits"."""
        decoder, t = self.decoder(), self._tracer(Variant())
        hidden = t.input("hidden", ("tokens", decoder.n_embd))
        t.graph.output("logits", decoder.head(t, decoder.final_norm(t, hidden)))
        return t.graph

    def close(self) -> None:
        self.graphs.clear()
        for graph in filter(None, map(vars(self).get, ("unembedding", "projection"))):
            graph.close()
        if self.mtp:
            self.mtp.graph.close()
        self.weights.close()
