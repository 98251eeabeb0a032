"""The sampling that a model's publisher advises."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.tasks.sampling import Sampling

_FILTERS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_PENALTIES = {"penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"}


def advised_sampling(metadata: Mapping[str, Any]) -> Sampling:
    settings = Settings(metadata)
    given = settings.under("general.sampling")
    options: dict[str, Any] = {"temperature": 1.0} if any(key in given for key in _FILTERS) else {}
    for key, name in (_FILTERS | _PENALTIES).items():
        if key in given:
            value = given.raw(key)
            # A float32 is read as the short decimal that was meant.
            options[name] = float(str(np.float32(value))) if isinstance(value, float) else value
    if options.get("top_k") == -1:
        del options["top_k"]
    if (key := "tokenizer.ggml.suppress_tokens") in settings:
        options["logit_bias"] = dict.fromkeys(settings.integers(key).tolist(), -math.inf)
    try:
        return Sampling(**options)
    except (TypeError, ValueError) as error:
        raise ModelFileError(f"the model's advice on sampling is wrong: {error}") from None
