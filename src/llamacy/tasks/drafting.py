"""The `draft` option of `generate` and `chat`."""

from typing import Literal, TypeAlias

from llamacy._support.resource import handle_of, open_handle
from llamacy.engine.request import Drafting
from llamacy.model import Model
from llamacy.tokenizer import vocabulary_of

Draft: TypeAlias = Literal["auto"] | Model | None

# Two vocabularies are compared at so many ids. One family's may differ in a few special tokens.
_N_COMPARED = 64


def _check_draft_model(model: Model, draft: Model) -> None:
    definition = open_handle(draft).definition
    if not (definition.decodes and definition.causal) or definition.is_encoder_decoder:
        raise ValueError(f"a draft model must be a decoder, and a {draft.architecture} is not")
    if model.decoder_start_id is not None:
        raise ValueError("an encoder-decoder model takes no draft model")
    own, other = (vocabulary_of(each.tokenizer).tokens for each in (model, draft))
    n_shared = min(len(own), len(other))
    ids = range(0, n_shared, max(1, n_shared // _N_COMPARED))
    if sum(own[i] != other[i] for i in ids) > len(ids) // 8:
        raise ValueError("the draft model has another vocabulary; take one of the same family")


def checked_draft(model: Model, draft: Draft) -> Drafting | None:
    """Checks a user's `draft`, and returns how replies of `model` are then drafted."""
    if isinstance(draft, Model):
        _check_draft_model(model, draft)
    elif draft is not None and not (isinstance(draft, str) and draft == "auto"):
        error = ValueError if isinstance(draft, str) else TypeError
        raise error(f'draft must be "auto", a Model or None, not {draft!r:.60}')
    # A device rounds by the size of a step, so there drafts would change results.
    if draft is None or handle_of(model).weights.offload.device:
        return None
    return Drafting(draft if isinstance(draft, Model) else None)
