import numpy as np
import pytest

import llamacy

from reference import llama, tiny
from support import some_tokens


@pytest.mark.parametrize(("n_ctx", "add_bos"), [(16, False), (33, True), (600, False)])
def test_perplexity_is_that_of_numpy(tmp_path, n_ctx, add_bos):
    path = tiny.write_llama(tmp_path / "m.gguf", metadata={"tokenizer.ggml.add_bos_token": add_bos})
    tokens, reference, losses = some_tokens(2 * n_ctx + 7), llama.Llama(path), []
    for window in tokens[:-7].reshape(2, -1).copy():
        window[0] = tiny.BOS if add_bos else window[0]
        scores = llama.log_softmax(reference.logits(window))
        losses += [-scores[i - 1, window[i]] for i in range(n_ctx // 2 + 1, n_ctx)]
    context = llamacy.Context(llamacy.Model(path), kv_type="f32")
    result = llamacy.perplexity(context, tokens, n_ctx=n_ctx)
    assert result.n_tokens == len(losses)
    assert result.value == pytest.approx(np.exp(np.mean(losses)), 1e-5)
    assert result.stderr == pytest.approx(
        result.value * np.sqrt(np.var(losses) / (len(losses) - 1)), 1e-4
    )


def test_a_text_or_context_that_is_too_short_is_refused(model):
    with pytest.raises(ValueError, match=r"3 tokens.*512"):
        llamacy.perplexity(model, "abc")
    with pytest.raises(llamacy.ContextFullError):
        llamacy.perplexity(llamacy.Context(model, n_ctx=100), "a" * 600)


def test_an_abort_between_two_windows_is_not_lost(model):
    context = llamacy.Context(model)
    with pytest.raises(llamacy.AbortedError):
        llamacy.perplexity(context, "a" * 64, n_ctx=16, progress=lambda *_: context.abort())
