"""What a server serves."""

from dataclasses import dataclass

from llamacy.runtime.lora import LoRA
from llamacy.tasks.drafting import Draft
from llamacy.tasks.engine import Engine
from llamacy.tasks.sampling import Sampling


@dataclass(frozen=True)
class Served:
    engine: Engine
    name: str
    sampling: Sampling  # for whatever a request leaves out
    lora: LoRA | None = None
    parse_special: bool = False
    draft: Draft = "auto"
