"""ModernBERT: norms before each part, RoPE, gated feed-forward layers, and mostly windows."""

from llamacy._support.settings import Settings
from llamacy.errors import UnsupportedError
from llamacy.modeling import blocks
from llamacy.modeling.architecture import Encoder
from llamacy.modeling.conversion import (
    Conversion,
    LazyTensors,
    Metadata,
    convert_dimensions,
    layer_types,
    respelled,
)
from llamacy.modeling.rope import Rope
from llamacy.modeling.rope_conversion import convert_two_ropes
from llamacy.modeling.scope import Scope, split
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor
from llamacy.tensor.graph import apply

# Our name for each of transformers' activations, and GGUF's number for each pooling.
_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu"}
_POOLINGS = {"mean": 1, "cls": 2}


def _period(config: Settings) -> int:
    """Returns how often a layer sees everything. The first one does."""
    kinds, usual = (
        ("full_attention", "sliding_attention"),
        config.integer("global_attn_every_n_layers", 3),
    )
    listed = layer_types(config, kinds, lambda layer: kinds[bool(layer % usual)])
    period = [*listed, kinds[0]].index(kinds[0], 1)
    if listed != [kinds[bool(layer % period)] for layer in range(len(listed))]:
        raise UnsupportedError("layer_types must have full_attention first, and then at even steps")
    return period


def convert_settings(config: Settings) -> Metadata:
    config.require("hidden_activation", *_ACTIVATIONS)
    config.require("classifier_activation", *_ACTIVATIONS)
    config.require("classifier_pooling", *_POOLINGS)
    config = respelled(config, rope_theta="global_rope_theta")
    metadata = convert_dimensions(config, "norm_eps")
    local_base = config.number("local_rope_theta", config.number("rope_theta"))
    metadata |= convert_two_ropes(config, metadata["attention.key_length"], local_base)
    return metadata | {
        "attention.causal": False,
        "attention.sliding_window": config.integer("local_attention", 128),
        "attention.sliding_window_pattern": _period(config),
        "hidden_activation": config.text("hidden_activation", "gelu"),
        "classifier.activation": config.text("classifier_activation", "gelu"),
        "classifier.pooling_type": _POOLINGS[config.text("classifier_pooling", "cls")],
    }


def adjust(tensors: LazyTensors, config: Settings) -> None:
    """Every head starts with the same two modules, whose GGUF names depend on what follows."""
    if "cls.output.weight" not in tensors:
        for name in [name for name in tensors if name.startswith("cls.")]:
            new = name.replace("cls.", "mlm." if ".norm." in name else "mlm.dense.")
            tensors[new] = tensors.pop(name)


_NAMES = {
    "model.embeddings.tok_embeddings": "token_embd",
    "model.embeddings.norm": "token_embd_norm",
    "model.layers.{}.attn_norm": "blk.{}.attn_norm",
    "model.layers.{}.attn.Wqkv": "blk.{}.attn_qkv",
    "model.layers.{}.attn.Wo": "blk.{}.attn_output",
    "model.layers.{}.mlp_norm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.Wi": "blk.{}.ffn_up",
    "model.layers.{}.mlp.Wo": "blk.{}.ffn_down",
    "model.final_norm": "output_norm",
    "head.dense": "cls",
    "head.norm": "cls.norm",
    "decoder": "output",
}
_DEFAULTS = {"norm_eps": 1e-5, "rope_theta": 160000.0, "local_rope_theta": 10000.0}


def _activation(settings: Settings, key: str) -> str:
    settings.require(key, *_ACTIVATIONS)
    return _ACTIVATIONS[settings.text(key, "gelu")]


class ModernBert(Encoder):
    name = "modern-bert"
    conversion = Conversion(
        model_types=("modernbert",),
        inert=(
            r"(classifier|decoder|norm)_bias|deterministic_flash_attn|layer_norm_eps|sparse_pred\w+"
            r"|position_embedding_type|reference_compile|repad_logits_with_grad"
        ),
        settings=convert_settings,
        names=_NAMES,
        defaults=_DEFAULTS | {"tie_word_embeddings": True},
        adjust=adjust,
    )
    n_separators = 1

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.heads = blocks.Heads.read(settings)
        self.n_ff = settings.integer("feed_forward_length")
        self.eps = blocks.layer_norm_epsilon(settings)
        self.global_rope = Rope.read(settings, self.heads.size)
        local_base = settings.number("rope.freq_base_swa", 10000)
        self.local_rope = Rope.read(settings, self.heads.size, unscaled_base=local_base)
        self.window = blocks.each_way(settings.integer("attention.sliding_window", 0, least=0))
        self.period = settings.integer("attention.sliding_window_pattern", 3)
        self.activation = _activation(settings, "hidden_activation")
        self.head_activation = _activation(settings, "classifier.activation")
        pooling = settings.integer("classifier.pooling_type", 1, most=2)
        self.classifier_pooling = "mean" if pooling == _POOLINGS["mean"] else "cls"

    def _norm(self, scope: Scope, name: str, x: Tensor) -> Tensor:
        return scope.layer_norm(name, x, self.eps, biased=False)

    def encoder(self, t: Tracer) -> Tensor:
        global_rope, local_rope = t.rope_table(self.global_rope), t.rope_table(self.local_rope)
        x = t.mark("embed", self._norm(t, "token_embd_norm", t.token_embeddings()))
        for layer in t.layers(self.n_layer):
            normed = self._norm(layer, "attn_norm", x) if layer.index else x
            q, k, v = blocks.qkv(layer, normed, self.heads)  # [n_tokens, n_q * head size]
            window = self.window if layer.index % self.period else 0
            rope = local_rope if window else global_rope
            heads = layer.attention(q, k, v, self.heads.size, rope=rope, window=window)
            x, heads = layer.wanted(x), layer.wanted(heads)
            x = x + layer.mark("attn", layer.linear("attn_output", heads, self.n_embd))

            both = layer.linear("ffn_up", self._norm(layer, "ffn_norm", x), 2 * self.n_ff)
            gate, up = split(both, self.n_ff, self.n_ff)
            fed = blocks.ffn_down(layer, apply(self.activation, x=gate) * up, self.n_embd)
            x = layer.output(x + layer.mark("ffn", fed))
        if not t.has("cls.output.weight"):
            # llama.cpp's converter keeps the start of the head for masks, without its end.
            for name in ("cls.weight", "cls.bias", "cls.norm.weight", "cls.norm.bias"):
                t.ignore(name)
        return self._norm(t, "output_norm", x)

    def _start_of_head(self, t: Tracer, x: Tensor, dense: str, norm: str) -> Tensor:
        return self._norm(t, norm, apply(self.head_activation, x=t.linear(dense, x, self.n_embd)))

    def classifier(self, t: Tracer, x: Tensor) -> Tensor:
        return super().classifier(t, self._start_of_head(t, x, "cls", "cls.norm"))

    def mask_head(self, t: Tracer, x: Tensor) -> Tensor:
        return t.logits(self._start_of_head(t, x, "mlm.dense", "mlm.norm"))
