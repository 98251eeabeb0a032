"""Scores by token and by word, and choices. See also oracles/test_heads.py."""

import math

import numpy as np
import pytest

import llamacy
from llamacy import Batch, Context, Model, choose, score, token_logprobs
from llamacy._support.exact import softmax
from llamacy.tasks.surprisal import TokenLogprobs

from support import assert_same_bits, hub_folder, run_python, some_tokens


def test_they_are_the_logits_reduced(model, lora):
    context, tokens = Context(model, kv_type="f32"), some_tokens(200)
    context.set_lora(lora)
    logits = context.decode(Batch(tokens, output="all")).logits[:-1].astype(float)
    logprobs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    ours = token_logprobs(context, tokens)
    np.testing.assert_allclose(ours.logprobs[1:], logprobs[range(199), tokens[1:]], atol=1e-5)
    np.testing.assert_allclose(ours.entropy[1:], -(np.exp(logprobs) * logprobs).sum(1), atol=1e-5)
    assert ours.offsets is None
    with pytest.raises(ValueError, match="given as a str"):
        ours.words()
    assert np.isnan(token_logprobs(model, [5]).logprobs).tolist() == [True]
    assert token_logprobs(model, []) == []


def test_the_same_bits_with_any_threads_and_kernels(tiny_path, isa):
    texts = [some_tokens(n, seed=n) for n in (2, 150, 33)]
    together = token_logprobs(Context(Model(tiny_path), n_threads=3, n_ubatch=7), texts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMACY_ISA", "scalar")
        for ids, ours in zip(texts, together, strict=True):
            alone = token_logprobs(Context(Model(tiny_path), n_threads=1), ids)
            assert_same_bits(ours.logprobs, alone.logprobs)
            assert_same_bits(ours.entropy, alone.entropy)


def test_words():
    text = " New York,  東 is\n"
    offsets = [
        (0, 0),
        (0, 6),
        (6, 9),
        (9, 10),
        (10, 11),
        (11, 13),
        (12, 13),
        (13, 16),
        (16, 17),
        (0, 0),
    ]
    logprobs = np.array([np.nan, *2.0 ** np.arange(9)], np.float32)
    result = TokenLogprobs(text, np.arange(10), np.array(offsets), logprobs, logprobs)
    assert result.words() == [("New York,", 1, 10, 7), ("東", 12, 13, 56), ("is", 14, 16, 64)]
    assert TokenLogprobs(" ", [1], np.array([(0, 1)]), logprobs[:1], logprobs[:1]).words() == []


def test_a_bos_that_the_text_spells_is_in_no_word():
    model = Model(hub_folder("openai-community/gpt2"))
    result = token_logprobs(model, "<|endoftext|>The cat", parse_special=True)
    the, cat = result.logprobs[1:].tolist()
    assert result.words() == [("The", 13, 16, the), ("cat", 17, 20, cat)]
    assert token_logprobs(model, "<|endoftext|> ", parse_special=True).words() == []


def test_each_window_starts_with_the_bos_of_a_text_or_of_its_ids(sentencepiece_model):
    model, text = sentencepiece_model, "The cat sat on a very big mat."
    ids, context = model.tokenizer.encode(text), Context(model, n_ctx=6)
    assert (ids[0], len(ids)) == (model.tokenizer.bos_id, 10)
    first, second = token_logprobs(model, [ids[:6], [ids[0], *ids[5:]]])
    for given in (text, ids):
        ours = token_logprobs(context, given, stride=4).logprobs
        assert_same_bits(ours, np.concatenate([first.logprobs, second.logprobs[2:]]))


@pytest.mark.parametrize(
    "begun", [{"role": "assistant", "content": "It"}, {"from": "gpt", "value": "It"}]
)
def test_a_reply_that_is_begun_is_not_closed_in_silence(model, begun):
    with pytest.warns(UserWarning, match="continue_final_message"):
        choose(model, [{"role": "user", "content": "Hi"}, begun], [" is", " was"])


def test_a_masked_model_in_windows():
    model = Model(hub_folder("distilbert/distilbert-base-uncased"))
    ids = model.tokenizer.encode("one two three four five six seven eight nine ten eleven")
    ours = token_logprobs(Context(model, n_ctx=8), ids, stride=4).logprobs
    # Windows of six words start at words 0, 4 and 8, and each word takes its most central.
    windows = [
        token_logprobs(model, [ids[0], *ids[1:-1][at : at + 6], ids[-1]]) for at in (0, 4, 8)
    ]
    parts = windows[0].logprobs[:6], windows[1].logprobs[2:6], windows[2].logprobs[2:]
    assert_same_bits(ours, np.concatenate(parts))
    with pytest.raises(ValueError, match=r"spells \[MASK\]"):
        llamacy.fill_mask(model, "No <mask> here.")
    with pytest.warns(UserWarning, match=r"\[SEP\], which stays text"):
        llamacy.fill_mask(model, "A [MASK] and a [SEP].")


def test_models_that_cannot_say_why(model, bert_path, t5_path):
    for task, m, message in (
        (token_logprobs, Model(t5_path), "decoder-only"),
        (token_logprobs, Model(bert_path), "needs a head"),
        (llamacy.fill_mask, model, "needs a head"),
        (llamacy.classify, model, "needs a classifier"),
    ):
        with pytest.raises(llamacy.UnsupportedError, match=message):
            task(m, [1, 2, 3])


def test_choose_is_the_softmax_of_score(model):
    chat = [{"role": "user", "content": "Hi"}]
    prompts, choices = ["ab", chat, model.tokenizer.encode_chat(chat)], ["x", "yz", "w"]
    scores, shares = score(model, prompts, choices), choose(model, prompts, choices)
    np.testing.assert_array_equal(scores[1], scores[2])
    expected = np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True))
    np.testing.assert_allclose(shares, expected, rtol=1e-12)
    for index, row in choose(model, prompts, choices, as_completed=True):
        np.testing.assert_array_equal(row, shares[index])
    assert isinstance(choose(model, ["a", None], choices, errors="return")[1], ValueError)
    for one in ("yes", [1, 2, 3]):
        with pytest.raises(TypeError, match="list of texts"):
            choose(model, "ab", one)
    assert softmax([0, -math.inf, -1000]).tolist() == [1, 0, 0]


def test_a_large_vocabulary_takes_little_memory(tmp_path):
    from reference import tiny

    path = tiny.write_llama(tmp_path / "m.gguf", n_vocab=250_000)
    code = """
        import resource, sys, llamacy
        model = llamacy.Model(sys.argv[1])
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        llamacy.token_logprobs(model, [list(range(200))] * 5)
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
    """
    assert int(run_python(code, path).stdout) < 60  # All the logits would take 1,000 MB.
