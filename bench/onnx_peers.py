"""A sentence-transformers model in ONNX Runtime and OpenVINO, in float32 and in int8."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Embed: TypeAlias = Callable[[list[str]], NDArray[np.float32]]
_Batch: TypeAlias = dict[str, NDArray[np.int64]]

_INPUTS = ("input_ids", "attention_mask")
# Small batches of sorted texts have little padding, and stay in the processor's cache.
_BATCH_SIZE = 8


class _Pipeline(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(dict(zip(_INPUTS, inputs, strict=True)))["sentence_embedding"]


def _batches(model: Any, texts: list[str]) -> Iterator[tuple[NDArray[np.intp], _Batch]]:
    rows = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
    order = np.argsort([len(row) for row in rows])
    for indices in np.split(order, range(_BATCH_SIZE, len(order), _BATCH_SIZE)):
        lengths = np.array([len(rows[index]) for index in indices])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate([rows[index] for index in indices])
        yield indices, dict(zip(_INPUTS, (ids, mask.astype(np.int64)), strict=True))


def _embed(model: Any, run: Callable[[_Batch], Any], texts: list[str]) -> NDArray[np.float32]:
    parts = [(indices, np.array(run(batch)[0])) for indices, batch in _batches(model, texts)]
    indices, vectors = map(np.concatenate, zip(*parts, strict=True))
    result: NDArray[np.float32] = vectors[np.argsort(indices)]
    return result


def onnx_peers(model: Any, samples: list[str], folder: Path, n_threads: int) -> dict[str, Embed]:
    """Exports `model` to `folder`. OpenVINO calibrates its int8 on the `samples`."""
    import nncf
    import onnxruntime
    import openvino
    from onnxruntime.quantization import quantize_dynamic

    batches = [batch for _, batch in _batches(model, samples)]
    paths = {kind: folder / f"{kind}.onnx" for kind in ("float32", "int8")}
    torch.onnx.export(
        _Pipeline(model).eval(),
        tuple(map(torch.from_numpy, batches[-1].values())),
        paths["float32"],
        input_names=list(_INPUTS),
        dynamic_axes={name: {0: "texts", 1: "tokens"} for name in _INPUTS},
        dynamo=False,
    )
    quantize_dynamic(paths["float32"], paths["int8"], per_channel=True)

    runs: dict[str, Callable[[_Batch], Any]] = {}
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = n_threads
    for kind, path in paths.items():
        runs[f"ONNX Runtime {kind}"] = partial(
            onnxruntime.InferenceSession(path, settings).run, None
        )

    core = openvino.Core()
    graph = core.read_model(paths["float32"])
    int8 = nncf.quantize(graph, nncf.Dataset(batches), model_type=nncf.ModelType.TRANSFORMER)
    config = {"INFERENCE_NUM_THREADS": n_threads, "INFERENCE_PRECISION_HINT": "f32"}
    for kind, each in (("float32", graph), ("int8", int8)):
        runs[f"OpenVINO {kind}"] = core.compile_model(each, "CPU", config)
    return {name: partial(_embed, model, run) for name, run in runs.items()}
