import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamacy import Sampling, _native
from llamacy._support.cpu import new_pool
from llamacy.tasks.sampling import Chooser, log_sum_exp

from reference.llama import log_softmax


def expected_probs(s, logits, history):
    scores = logits.astype(float)
    for token, bias in (s.logit_bias or {}).items():
        scores[token] += bias
    for token in set(history if s.repeat_last_n < 0 else history[::-1][: s.repeat_last_n]):
        scores[token] *= 1 / s.repeat_penalty if scores[token] > 0 else s.repeat_penalty
    counts = np.bincount(history, minlength=len(scores)) if history else 0
    scores -= counts * s.frequency_penalty + (counts > 0) * s.presence_penalty
    order = np.argsort(-scores, kind="stable")[: s.top_k or None]
    kept = np.exp(log_softmax(scores[order] / s.temperature))
    kept[np.cumsum(kept) - kept >= max(s.top_p, 1e-30)] *= s.top_p == 1
    kept[kept < s.min_p * kept[0]] = 0
    probs = np.zeros(len(logits))
    probs[order] = kept / kept.sum()
    return probs


def draw_all(sampling, logits, seeds_and_steps, allowed=b""):
    """Makes the draws in one native call, on three threads."""
    first = Chooser(sampling, len(logits)).draw(logits, allowed, np.empty(0, np.int32), 0, 0)
    draws = [first._replace(seed=seed, step=step) for seed, step in seeds_and_steps]
    return _native.Sampler(len(logits)).draw(draws, _native.Call(new_pool(), 3))


def test_a_mask_rules_out_its_zero_bits_and_the_tokens_past_its_end():
    allowed = np.packbits(np.isin(np.arange(24), [0, 7, *range(8, 16), 21]), bitorder="little")
    choices = ((seed, 0) for seed in range(999))
    tokens = draw_all(Sampling(temperature=1), np.zeros(35, "f4"), choices, allowed.tobytes())
    assert set(tokens) == {0, 7, *range(8, 16), 21}


@settings(max_examples=300)
@given(
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0.3, 1.0, 2.5]),
        top_k=st.sampled_from([0, 1, 7, 40, 10**6]),
        top_p=st.sampled_from([1.0, 0.0, 0.31, 0.9, 0.97]),
        min_p=st.sampled_from([0.0, 0.02, 0.4, 1.0]),
        repeat_penalty=st.sampled_from([1.0, 1.5, 0.7]),
        repeat_last_n=st.sampled_from([0, 3, 64, -1]),
        presence_penalty=st.sampled_from([0.0, 0.6]),
        frequency_penalty=st.sampled_from([0.0, -0.4]),
        logit_bias=st.sampled_from([None, {0: 3.0, 2: -np.inf}]),
    ),
    n_vocab=st.sampled_from([5, 100, 2051]),
    seed=st.integers(0, 1000),
)
def test_probabilities_are_those_of_sorting_in_numpy(sampling, n_vocab, seed):
    random = np.random.RandomState(seed)
    logits, history = 3 * random.randn(n_vocab).astype("f4"), random.randint(5, size=6).tolist()
    probs = sampling.probs(logits, history=history)
    np.testing.assert_allclose(probs, expected_probs(sampling, logits, history), 3e-5, 1e-20)


def test_ties_go_to_the_lower_id(isa):
    logits = np.zeros(40, np.float32)
    logits[[33, 17, 21]] = 1
    assert np.flatnonzero(Sampling().probs(logits)).tolist() == [17]
    assert np.flatnonzero(Sampling(temperature=1, top_k=4).probs(logits)).tolist() == [
        0,
        17,
        21,
        33,
    ]


@pytest.mark.parametrize("vary", ["seed", "step"])
def test_draws_follow_the_probabilities(vary):
    sampling, logits = (
        Sampling(temperature=1, top_p=0.9),
        np.log([0.3, 0.04, 0.4, 0.25, 0.01], dtype="f4"),
    )
    count = 20000
    choices = ((i, 0) if vary == "seed" else (0, i) for i in range(count))
    draws = draw_all(sampling, logits, choices)
    shares = np.bincount(draws, minlength=5) / count
    assert shares[1] == shares[4] == 0
    np.testing.assert_allclose(shares, np.array([0.3, 0, 0.4, 0.25, 0]) / 0.95, atol=0.012)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "logits", [[0, np.nan], [np.nan] * 40, [0, np.inf], [-np.inf] * 3, []], ids=str
)
def test_logits_that_allow_no_choice_raise(isa, temperature, logits):
    with pytest.raises(ValueError, match="logits"):
        Sampling(temperature=temperature).probs(logits)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": 0.5},
        {"top_p": 2},
        {"repeat_penalty": 0},
        {"seed": -1},
        {"logit_bias": {"a": 1}},
        {"temprature": 1},
    ],
    ids=str,
)
def test_bad_settings_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Sampling(**options)


def test_ids_outside_the_logits_raise():
    with pytest.raises(ValueError, match="id 3"):
        Sampling(logit_bias={3: 1}).probs([0, 0, 0])
    with pytest.raises(ValueError, match="id 3"):
        Sampling().probs([0, 0, 0], history=[3])


def test_log_sum_exp(isa):
    logits = 9 * np.random.RandomState(0).randn(20, 5001).astype(np.float32)
    np.testing.assert_allclose(
        logits[:, 0] - log_sum_exp(logits), log_softmax(logits)[:, 0], 0, 1e-6
    )


def test_a_draw_is_splitmix64_through_the_cumulative_probabilities():
    def scramble(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    sampling, logits = (
        Sampling(temperature=1, top_p=0.9),
        2 * np.random.RandomState(0).randn(999).astype("f4"),
    )
    cumulative = np.cumsum(expected_probs(sampling, logits, []))
    for step, token in enumerate(draw_all(sampling, logits, ((5, step) for step in range(200)))):
        share = scramble((scramble(5) + (step + 1) * 0x9E3779B97F4A7C15) % 2**64) / 2**64
        assert token == np.searchsorted(cumulative, share)
