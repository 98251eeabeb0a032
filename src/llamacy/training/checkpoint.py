"""Training checkpoints, which are GGUF files in a stored format that must stay readable.

The setup and the position are one JSON string. Each parameter is a float32 tensor "NAME/0", and its
optimizer's moments are "NAME/1" and "NAME/2". A CRC-32 covers the string and the tensors.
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
    """How far training has progressed. Checkpoints store these fields by name.

    `epoch_digest` identifies the data, batch size and seed of the latest epoch. `n_batches`,
    `n_targets` and `total_loss` are the sums over an unfinished epoch, and are 0 between epochs.
    """

    n_steps: int = 0
    n_epochs: int = 0
    epoch_digest: str = ""
    n_batches: int = 0
    n_targets: int = 0
    total_loss: float = 0.0


class Checkpoint(NamedTuple):
    """A trainer's state, as it is saved.

    `setup` is what a trainer must match to load it; error messages quote its keys. `arrays` has the
    parameters, and then each of the optimizer's moments.
    """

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


def _read(file: GGUFFile, template: Checkpoint) -> Checkpoint:
    metadata = file.metadata
    if str(metadata.get("general.architecture")) != _KIND:
        raise StateError("this is not a training checkpoint")
    if (version := str(metadata.get(f"{_KIND}.version"))) != str(_VERSION):
        raise StateError(
            f"the checkpoint has format {version:.20}, and this llamacy reads {_VERSION}"
        )
    settings = metadata[f"{_KIND}.settings"]
    stored = json.loads(settings)
    for name, value in template.setup.items():
        if stored["setup"][name] != value:
            raise StateError(f"the checkpoint has another {name} than this trainer")
    arrays = [each.zeros() for each in template.arrays]
    for index, each in enumerate(arrays):
        for name, array in each.items():
            entry = file.tensors[f"{name}/{index}"]
            if (entry.kind.name, entry.shape) != ("f32", array.shape):
                raise ValueError
            handle_of(file).read(entry.offset, array)
    if _checksum(settings, arrays) != metadata[f"{_KIND}.checksum"]:
        raise ValueError
    return Checkpoint(template.setup, _position(stored["position"]), arrays)


def read_checkpoint(path: Path, template: Checkpoint) -> Checkpoint:
    """Reads a checkpoint with the setup and the shapes of `template`, or raises StateError."""
    try:
        with GGUFFile(path) as file:
            return _read(file, template)
    except StateError:
        raise
    except (ModelFileError, UnsupportedError) as error:
        raise StateError(f"this is not a whole checkpoint: {error}") from None
    except (KeyError, TypeError, ValueError, RecursionError):
        raise StateError(f"the checkpoint {path} is damaged") from None
