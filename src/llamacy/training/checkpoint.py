"""A trainer's state as a GGUF file, which is a stored format.

Its settings are one JSON string. It has a float32 tensor for each parameter, then for each of their
first moments, and so on, named "NAME/0", "NAME/1"... A CRC-32 covers the string and the tensors.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llamacy._support.parameters import Parameters
from llamacy._support.resource import handle_of
from llamacy.errors import ModelFileError, StateError, UnsupportedError
from llamacy.gguf.writer import PendingTensor, write_gguf
from llamacy.tensor import GGUFFile, QuantizedArray

_KIND, _VERSION = "llamacy-checkpoint", 1


class Position(NamedTuple):
    """How far training has got. The last four are of the latest epoch; its counts end with it."""

    n_steps: int = 0
    n_epochs: int = 0
    epoch_digest: str = ""
    n_batches: int = 0
    n_targets: int = 0
    total_loss: float = 0.0


class Checkpoint(NamedTuple):
    """`setup` holds what a trainer must have in common with it, under names for users."""

    setup: Mapping[str, Any]
    position: Position
    arrays: Sequence[Parameters]


def _checksum(settings: str, arrays: Sequence[Parameters]) -> int:
    checksum = zlib.crc32(settings.encode())
    for each in arrays:
        checksum = zlib.crc32(each.flat.data, checksum)
    return checksum


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    settings = json.dumps({"setup": checkpoint.setup, "position": checkpoint.position._asdict()})
    metadata = {
        "general.architecture": _KIND,
        f"{_KIND}.version": _VERSION,
        f"{_KIND}.settings": settings,
        f"{_KIND}.checksum": _checksum(settings, checkpoint.arrays),
    }
    tensors = [
        PendingTensor(
            f"{name}/{index}",
            "f32",
            array.shape,
            partial(QuantizedArray, "f32", array.shape, array.view(np.uint8)),
        )
        for index, each in enumerate(checkpoint.arrays)
        for name, array in each.items()
    ]
    write_gguf(path, metadata, tensors, lambda done, total: None)


def _position(stored: Any) -> Position:
    position = Position(**stored)
    for value, default in zip(position, Position(), strict=True):
        if type(value) is not type(default) or (isinstance(value, int) and not 0 <= value < 2**62):
            raise ValueError
    return position


def _read(file: GGUFFile, like: Checkpoint) -> Checkpoint:
    metadata = file.metadata
    if str(metadata.get("general.architecture")) != _KIND:
        raise StateError("this is not a training checkpoint")
    if (version := str(metadata.get(f"{_KIND}.version"))) != str(_VERSION):
        raise StateError(
            f"the checkpoint has format {version:.20}, and this llamacy reads {_VERSION}"
        )
    settings = metadata[f"{_KIND}.settings"]
    stored = json.loads(settings)
    for name, value in like.setup.items():
        if stored["setup"][name] != value:
            raise StateError(f"the checkpoint has another {name} than this trainer")
    arrays = [each.zeros() for each in like.arrays]
    for index, each in enumerate(arrays):
        for name, array in each.items():
            entry = file.tensors[f"{name}/{index}"]
            if (entry.kind.name, entry.shape) != ("f32", array.shape):
                raise ValueError
            handle_of(file).read(entry.offset, array)
    if _checksum(settings, arrays) != metadata[f"{_KIND}.checksum"]:
        raise ValueError
    return Checkpoint(like.setup, _position(stored["position"]), arrays)


def read_checkpoint(path: Path, like: Checkpoint) -> Checkpoint:
    """One with the setup and the shapes of `like`."""
    try:
        with GGUFFile(path) as file:
            return _read(file, like)
    except StateError:
        raise
    except (ModelFileError, UnsupportedError) as error:
        raise StateError(f"this is not a whole checkpoint: {error}") from None
    except (KeyError, TypeError, ValueError, RecursionError):
        raise StateError(f"the checkpoint {path} is damaged") from None
