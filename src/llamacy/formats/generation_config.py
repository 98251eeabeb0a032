"""A folder's generation_config.json, as GGUF metadata."""

from typing import Any

import numpy as np

from llamacy._support.settings import Settings
from llamacy.formats.accounting import Ledger

# These say how transformers runs, what it returns and for how long, and not which token comes next.
_INERT = (
    r"_from_model_config|transformers_version|(pad|bos|decoder_start)_token_id|max_(length|time)"
    r"|max_new_tokens|num_return_sequences|output_\w+|return_dict_in_generate|use_(cache|mtp)"
    r"|\w*cache\w*|\w*(assistant|lookbehind|compile)\w*|prompt_lookup_num_tokens|speculation_type"
    r"|max_matching_ngram_size|continuous_batching_config|low_memory|prefill_chunk_size"
    r"|renormalize_logits|remove_invalid_values|early_stopping|length_penalty"
)
# We have none of these, which are off at these values.
_OFF = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"), 0),
    "encoder_repetition_penalty": 1,
    "diversity_penalty": 0,
}


def read_generation_config(ledger: Ledger) -> Settings:
    return ledger.read("generation_config.json", _INERT)


def sampling_metadata(ledger: Ledger) -> dict[str, Any]:
    """Returns the publisher's advice on sampling, under llama.cpp's keys."""
    config = read_generation_config(ledger)
    config.raw("eos_token_id")  # The tokenizer takes it, if there is one.
    config.ignore_values(_OFF)
    names = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    advice = {ours: config.raw(theirs) for theirs, ours in names.items() if theirs in config}
    if config.raw("do_sample") is False:
        advice = {}
    elif config.raw("do_sample"):
        advice.setdefault("temp", 1.0)
    if "repetition_penalty" in config:
        # In transformers the penalty falls on every earlier token.
        advice |= {"penalty_repeat": config.raw("repetition_penalty"), "penalty_last_n": -1}
    metadata: dict[str, Any] = {}
    for key, value in advice.items():
        if type(value) in (int, float) and abs(value) < 2**31:
            kind = np.int32 if key in ("top_k", "penalty_last_n") else np.float32
            metadata[f"general.sampling.{key}"] = kind(value)
        else:
            ledger.note(f"the sampling setting {key} = {value!r:.40} in generation_config.json")
    if config.raw("suppress_tokens"):
        metadata["tokenizer.ggml.suppress_tokens"] = config.integers("suppress_tokens")
    return metadata
