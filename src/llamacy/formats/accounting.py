"""Accounting for every field of the files that we read.

A field is applied, known to change nothing, or named in a warning. One that is known to make the
result wrong is refused where it is read. The lists say what is allowed, so a new field is named.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamacy._support.settings import Settings
from llamacy._support.warn import listing, warn
from llamacy.formats.hf_folder import read_json

# A converted file keeps the names of what was not applied, since a conversion is cached.
UNAPPLIED_KEY = "llamacy.unapplied"


class Ledger:
    """The settings files of one folder, and what has been read of them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, tuple[Settings, str]] = {}
        self._notes: list[str] = []

    def track(self, name: str, settings: Settings, inert: str = "") -> Settings:
        """Follows a file's settings. `inert` matches the keys that are known to change nothing."""
        return self._files.setdefault(name, (settings, inert))[0]

    def read(self, name: str, inert: str = "", *, required: bool = False) -> Settings:
        """Returns the settings of a JSON file, which are empty if it is missing."""
        if name in self._files:
            return self._files[name][0]
        return self.track(name, Settings(read_json(self.folder / name, required=required)), inert)

    def note(self, what: str) -> None:
        """Records something else that is not applied."""
        self._notes.append(what)

    def unapplied(self) -> list[str]:
        return self._notes + [
            f"{key} in {name}"
            for name, (settings, inert) in self._files.items()
            for key in settings.unread(inert)
        ]


def warn_of(source: object, unapplied: list[str]) -> None:
    if unapplied:
        warn(f"{source}: llamacy does not apply {listing(unapplied)}")


# Keys that say where a GGUF file came from.
_DESCRIPTIONS = (
    r"general\.(architecture|type|name|author|version|organization|finetune|basename|description"
    r"|quantized_by|quantization_version|alignment|file_type|size_label|parameter_count|url|doi"
    r"|uuid|repo_url|tags|languages|datasets|(license|source|base_model|dataset)(\..*)?)"
    r"|(quantize|mradermacher|llamacy|tokenizer\.llamacy)\..*"
)
# The keys of a tokenizer and of sampling, which are read only when those are first used.
_READ_LATER = (
    r"tokenizer\.(chat_templates?(\..*)?|ggml\.(model|pre|tokens|token_type|scores|merges"
    r"|add_((bos|eos)_token|space_prefix)|precompiled_charsmap|suppress_tokens|\w+_token_ids?"
    r"|normalizer\.(nfc|lowercase|strip_accents)|metaspace\.prepend_scheme))"
    r"|general\.sampling\.(temp|top_k|top_p|min_p|penalty_(repeat|last_n))"
)
# These repeat what other keys say, or concern padding and the tidying of decoded text.
_INERT_FOR_TOKENIZERS = (
    r"tokenizer\.(huggingface\.json|ggml\.(token_type_count|remove_extra_whitespaces|clean_spaces"
    r"|add_(sep|cls|mask|padding|unknown)_token))"
)


def unknown_gguf_keys(metadata: Mapping[str, Any], own: str) -> list[str]:
    """Lists the keys of a GGUF file that nothing knows. `own` matches those of its kind of file."""
    known = re.compile("|".join((_DESCRIPTIONS, _READ_LATER, _INERT_FOR_TOKENIZERS, own)))
    return [key for key in metadata if not known.fullmatch(key)]


def warn_of_model_file(source: object, metadata: Mapping[str, Any]) -> None:
    """Names what a model's file has and we do not apply, and likewise for its original folder."""
    settings = Settings(metadata)
    # An unknown setting under the architecture's name is refused when the model is traced.
    own = re.escape(settings.text("general.architecture", "")) + r"\..*"
    earlier = settings.texts(UNAPPLIED_KEY) if UNAPPLIED_KEY in settings else ()
    warn_of(source, [*map(str, earlier), *unknown_gguf_keys(metadata, own)])
