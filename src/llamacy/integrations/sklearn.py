"""Embeddings as a step of a scikit-learn pipeline."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamacy._support.arguments import Floats, PathLike
from llamacy._support.extras import optional_module
from llamacy.context import Context
from llamacy.model import Model, open_shared
from llamacy.tasks import inputs
from llamacy.tasks.embedding import embed, embedding_size

_base = optional_module("sklearn.base", "sklearn")


class Embedder(_base.TransformerMixin, _base.BaseEstimator):  # type: ignore[misc,name-defined]
    """A scikit-learn transformer that turns a column of texts into their embeddings.

    It pickles without the weights, which are loaded again on first use.

    Args:
        model: A Model, or a source that `Model` takes.
        quantize: The type to convert a source's weights to, as in `Model`.
        normalize: Whether to scale each vector to length 1.
        truncate: Whether to cut a text that is too long, as in `embed`, and not raise an error.
        n_threads: The number of threads; by default `cpu_info().n_threads`.
    """

    def __init__(
        self,
        model: Model | PathLike = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        quantize: str | None = None,
        normalize: bool = True,
        truncate: bool = False,
        n_threads: int | None = None,
    ) -> None:
        self.model = model
        self.quantize = quantize
        self.normalize = normalize
        self.truncate = truncate
        self.n_threads = n_threads

    def _opened(self) -> Model:
        """Returns the model, and opens it on first use or when `set_params` has chosen another."""
        if isinstance(self.model, Model):
            return self.model
        key = self.model, self.quantize
        loaded = self._models()
        if (model := loaded.get(key)) is None:
            model = open_shared(self.model, quantize=self.quantize)
            loaded.clear()
            loaded[key] = model
        return model

    def _models(self) -> dict[Any, Model]:
        """Returns the latest model by its source. Clones share this, so that they load it once."""
        models: dict[Any, Model] = self.__dict__.setdefault("_loaded", {})
        return models

    def __sklearn_clone__(self) -> "Embedder":
        clone: Embedder = super().__sklearn_clone__()
        clone.__dict__["_loaded"] = self._models()
        return clone

    def fit(self, X: Any, y: Any = None) -> "Embedder":
        """Opens the model and returns `self`. Nothing is learnt, so `X` and `y` are ignored."""
        self.n_features_out_ = embedding_size(self._opened())
        return self

    def transform(self, X: Any) -> Floats:
        """Returns float32 `[n_texts, size]` for the texts `X`, `[n_texts]` or `[n_texts, 1]`."""
        if inputs.is_single(X):
            raise ValueError(f"expected a column of texts, not a {type(X).__name__} like this")
        values = np.asarray(X, object) if hasattr(X, "__len__") else np.fromiter(X, object)
        if values.ndim != 1 and values.shape[1:] != (1,):
            raise ValueError(f"expected one column of texts, not shape {values.shape}")
        with Context(self._opened(), n_threads=self.n_threads) as context:
            return embed(
                context, values.reshape(-1), normalize=self.normalize, truncate=self.truncate
            )

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        """Returns "embedding0", "embedding1" and so on, `[size]`. It ignores `input_features`."""
        return np.array([f"embedding{i}" for i in range(embedding_size(self._opened()))], object)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_loaded"}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.input_tags.string, tags.input_tags.two_d_array = False, True, False
        return tags
