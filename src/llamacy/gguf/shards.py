"""A GGUF file that may be split into shards."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.gguf.array import QuantizedArray
from llamacy.gguf.file import GGUFFile, naming, typed_metadata
from llamacy.gguf.header import TensorEntry

MAX_SHARDS = 512
SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


def shard_names(name: str) -> list[str]:
    """Returns the file names of all the shards, given any one; `[name]` for an unsplit file."""
    if not (match := SHARD_NAME.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{i + 1:05}-of-{match[2]}.gguf" for i in range(int(match[2]))]


def _index_and_count(file: GGUFFile) -> tuple[int, int]:
    """Returns a shard's index from 0, and the number of shards; zeros for an unsplit file."""
    with naming(file.path):
        split = Settings(file.metadata).under("split")
        return split.integer("no", 0, least=0), split.integer("count", 0, least=0, most=MAX_SHARDS)


class Shards(ExitStack):
    """All the shards of a GGUF file, opened from the path of any one.

    It has the `metadata` and `tensors` that the unsplit file would have. `holders` gives the file
    that holds each tensor, by the tensor's name.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            self.files = self._open_all(path)
            self.holders = {name: file for file in self.files for name in file.tensors}
            self._check_tensors()
        except BaseException:
            self.close()
            raise
        first = self.files[0]
        self.path = first.path
        self.metadata: Mapping[str, Any] = MappingProxyType(
            {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
        )
        self._typed = {k: v for k, v in typed_metadata(first).items() if k in self.metadata}
        self.tensors: Mapping[str, TensorEntry] = {
            name: file.tensors[name] for name, file in self.holders.items()
        }

    def _open_all(self, path: Path) -> list[GGUFFile]:
        given = self.enter_context(GGUFFile(path))
        number, count = _index_and_count(given)
        if count < 2:
            return [given]
        named = path if SHARD_NAME.fullmatch(path.name) else path.resolve()
        if len(names := shard_names(named.name)) != count:
            raise ModelFileError(
                f"{path} is shard {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf for the others to be found"
            )
        files = []
        for index, shard in enumerate(map(named.with_name, names)):
            if not shard.exists():
                raise ModelFileError(f"the shard {shard} is missing")
            files.append(given if shard == named else self.enter_context(GGUFFile(shard)))
            if _index_and_count(files[-1]) != (index, count):
                raise ModelFileError(f"{shard} is not shard {index + 1} of {count}")
        return files

    def _check_tensors(self) -> None:
        count = sum(len(file.tensors) for file in self.files)
        declared = self.files[0].metadata.get("split.tensors.count") if self.files[1:] else count
        if len(self.holders) != count or type(declared) is not int or declared != count:
            raise ModelFileError(f"the shards of {self.files[0].path} are not all of one model")

    def typed_metadata(self) -> dict[str, Any]:
        """Returns the metadata with each number in the type that the file has."""
        return dict(self._typed)

    def read(self, name: str) -> QuantizedArray:
        return self.holders[name].read(self.tensors[name].name)

    def replace(self, typed: Mapping[str, Any], names: Mapping[str, str]) -> None:
        """Presents the file with other metadata, and with only the tensors in `names`, renamed."""
        self._typed = dict(typed)
        self.metadata = MappingProxyType(
            {key: x.item() if isinstance(x, np.generic) else x for key, x in typed.items()}
        )
        self.holders = {new: self.holders[old] for old, new in names.items()}
        self.tensors = {new: self.tensors[old] for old, new in names.items()}
