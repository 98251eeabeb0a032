"""Putting the library's messages in the command's words."""

import argparse
import re

# What the library advises, and what does the same here.
_ADVICE = {
    "open the model with long_rope=True": "pass --long-rope",
    'kv_type="f32"': "--kv-type f32",
    "pass one, or use generate()": "give a prompt with --raw",
    "for rerank(); to embed with it, give a Context with another pooling": "so give --pooling",
    "a stride would": "--stride would",
    "token_logprobs needs a decoder-only model; score() takes this one": (
        "this model scores only replies, so give --choices"
    ),
    "LoRA.load": "--lora",
    "save_peft": "LoRA.save_peft in Python",
}
_OTHER_NAMES = {"threads": "n_threads"}


def in_flags(message: str, parser: argparse.ArgumentParser) -> str:
    """Replaces the Python arguments that a message names with the command's flags."""
    for theirs, ours in _ADVICE.items():
        message = message.replace(theirs, ours)
    for flag in set(re.findall(r"--[a-z][a-z-]+", parser.format_help())):
        name = flag[2:].replace("-", "_")
        name = _OTHER_NAMES.get(name, name)
        # A plain word is an argument's name only where it is set, or starts a complaint.
        ending = r"(=True|(?![\w./=-]))" if "_" in name else r"(=True|(?= must | is for ))"
        message = re.sub(rf"(?<![^ ]){name}{ending}", flag, message)
    return message
