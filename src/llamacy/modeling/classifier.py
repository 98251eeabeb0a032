"""What a model's file says of its classifier."""

from typing import NamedTuple

from llamacy._support.settings import Settings
from llamacy.errors import ModelFileError
from llamacy.modeling.weights import Weights

# The keys under this are `per_token`, `problem` and `padding_id`. llama.cpp has none of them.
CLASSIFIER = "llamacy.classifier"
LABELS = "classifier.output_labels"
PROBLEMS = ("single_label_classification", "multi_label_classification", "regression")


class Classifier(NamedTuple):
    labels: tuple[str, ...]
    per_token: bool
    problem: str  # one of PROBLEMS
    padding_id: int  # a decoder's classifier reads the last token that is not this one


def read_classifier(metadata: Settings, own: Settings, weights: Weights) -> Classifier | None:
    """Returns the classifier, if there is one. `own` is the architecture's part of the metadata."""
    # Some rerankers have only a first layer. With a norm after it, that belongs to another head.
    names = ["cls.output.weight"] + ["cls.weight"] * ("cls.norm.weight" not in weights.entries)
    if not (last := next((name for name in names if name in weights.entries), None)):
        return None
    n_labels = weights.shape(last)[0] if len(weights.shape(last)) > 1 else 1
    labels = tuple(map(str, own.texts(LABELS))) if LABELS in own else ()
    if len(labels) != n_labels:
        labels = tuple(f"LABEL_{index}" for index in range(n_labels))
    settings = metadata.under(CLASSIFIER)
    if (problem := settings.text("problem", PROBLEMS[n_labels == 1])) not in PROBLEMS:
        raise ModelFileError(f"the classifier's problem type {problem!r:.60} is unknown")
    padding_id = settings.integer("padding_id", -1, least=-1)
    return Classifier(labels, settings.flag("per_token", False), problem, padding_id)
