"""Comparing encoders and T5 with transformers."""

import numpy as np

from llamacy import Batch, Context

from reference.checkpoints import as_batch, their_model
from support import assert_close, some_tokens

TOKENS = some_tokens(300, 211)


def assert_encodes_as_there(model, folder):
    tokens, types = (
        TOKENS[TOKENS != 1],
        (np.arange((TOKENS != 1).sum()) > 90) * int("roberta" not in folder.name),
    )
    expected = their_model(folder, "")(as_batch(tokens), token_type_ids=as_batch(types))
    ours = Context(model, n_ubatch=16).encode(Batch(tokens, token_types=types, output="all"))
    assert_close(ours.embeddings, expected.last_hidden_state[0].numpy(), 1e-4)


def assert_t5_as_there(model, folder):
    source, reply = TOKENS[:170], TOKENS[140:]
    expected = their_model(folder, "ForSeq2SeqLM")(
        as_batch(source), decoder_input_ids=as_batch(reply)
    )
    context = Context(model, kv_type="f32")
    assert_close(
        context.encode(source).embeddings, expected.encoder_last_hidden_state[0].numpy(), 1e-4
    )
    assert_close(
        context.decode(Batch(reply, output="all")).logits, expected.logits[0].numpy(), 1e-4
    )
