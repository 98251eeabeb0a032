"""MPNet: RoBERTa's layers, with T5's bias by distance on every layer's attention."""

from dataclasses import replace

from llamacy._support.settings import Settings
from llamacy.architectures import bert
from llamacy.modeling import relative_bias
from llamacy.modeling.conversion import Metadata
from llamacy.modeling.tracer import Tracer
from llamacy.tensor import Tensor

# transformers has these fixed, whatever the config says.
_N_BUCKETS, _REACH, _PADDING_ID = 32, 128, 1


def convert_settings(config: Settings) -> Metadata:
    config.require("relative_attention_num_buckets", _N_BUCKETS)
    config.require("pad_token_id", _PADDING_ID)
    return bert.convert_settings(config)


_NAMES = bert.NAMES | {
    "encoder.relative_attention_bias": "attn_rel_b",
    "encoder.layer.{}.attention.attn.q": "blk.{}.attn_q",
    "encoder.layer.{}.attention.attn.k": "blk.{}.attn_k",
    "encoder.layer.{}.attention.attn.v": "blk.{}.attn_v",
    "encoder.layer.{}.attention.attn.o": "blk.{}.attn_output",
    "encoder.layer.{}.attention.LayerNorm": "blk.{}.attn_output_norm",
}


class MpNet(bert.Bert):
    name = "mpnet"
    conversion = replace(
        bert.Bert.conversion,
        model_types=("mpnet",),
        settings=convert_settings,
        names=_NAMES,
        prefix=r"mpnet\.",
    )
    n_separators = 2

    def position_bias(self, t: Tracer) -> Tensor:
        table = t.weight("attn_rel_b.weight", _N_BUCKETS, self.heads.n_q)
        return relative_bias.by_distance(table, _REACH, both_ways=True)
