"""Qwen3: Qwen2 with a norm on each query and key head."""

from functools import partial

from llamacy.models import qwen2
from llamacy.models.architecture import Architecture
from llamacy.models.conversion import Conversion

ARCHITECTURE = Architecture(
    "qwen3",
    Conversion(qwen2.convert_settings, defaults={"sliding_window": 4096, "head_dim": 128}),
    partial(qwen2.decoder, head_norms=True),
)
