"""Speculation changes no token and no log-probability, whatever guesses the drafts."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamacy
from llamacy import Context, Engine, Model, Sampling, generate
from llamacy._support.resource import handle_of
from llamacy.cli import main
from llamacy.engine import drafts, guesses, step_costs
from llamacy.tasks import constraint
from llamacy.tasks.workspace import loop_of

from fuzz.requests import bits
from reference import families, tiny
from reference.mixed_layers import RECURRENT

NAMES = ["smollm3", "gemma3", *RECURRENT, "mtp"]
FEW_LETTERS = dict.fromkeys(b"abc", 9.0)
SCHEMA = {
    "properties": {"first name": {"enum": ["Ada", "Alan"]}, "is known": {"type": "boolean"}},
    "required": ["first name", "is known"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True, scope="module")
def rows_cost_little():
    """Real costs would leave a tiny model with few drafts, and the tests to the clock."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step_costs, "_FIRST_INCREMENT", 0.01)
        patch.setattr(drafts.Drafter, "_unit", property(lambda _: 1e3, lambda *_: None), False)
        yield


def write_model(path, name, kind="Q8_0"):
    if name != "mtp":
        return families.write_family(path, name, kind, untied=True)

    def with_head(path, metadata, tensors):
        attending = next(key for key in tensors if key.endswith("attn_q_norm.weight"))[:6]
        head = {"blk.3." + key[6:]: each for key, each in tensors.items() if key[:6] == attending}
        head["blk.3.nextn.eh_proj.weight"] = tiny.floats("eh", 96, 192) / 14
        head |= {f"blk.3.nextn.{each}.weight": np.ones(96, "f4") for each in ("enorm", "hnorm")}
        return write(path, metadata, tensors | head)

    with pytest.MonkeyPatch.context() as patch:
        write = tiny.write
        patch.setattr(tiny, "write", with_head)
        changes = {"block_count": 4, "nextn_predict_layers": 1}
        return families.write_family(path, "qwen35", kind, untied=True, **changes)


@pytest.fixture(scope="module", params=NAMES)
def models(request, tmp_path_factory):
    """A model, then itself as a draft that is always right, and a draft that is often wrong."""
    folder = tmp_path_factory.mktemp("drafts")
    path = write_model(folder / "m.gguf", request.param)
    return Model(path), Model(path), Model(write_model(folder / "d.gguf", request.param, "Q4_0"))


OPTIONS = st.fixed_dictionaries(
    {
        "sampling": st.builds(
            Sampling,
            temperature=st.sampled_from([0, 0, 0.7, 1.5]),
            top_k=st.sampled_from([0, 2]),
            repeat_penalty=st.sampled_from([1, 1.3]),
            frequency_penalty=st.sampled_from([0, 0.2]),
            logit_bias=st.sampled_from([None, FEW_LETTERS]),
            seed=st.integers(0, 99),
        ),
        "max_tokens": st.integers(1, 90),
    }
)
ENDINGS = st.sampled_from([{}, {}, {"stop": "cab"}, {"json_schema": SCHEMA}, {"regex": "(ab|c)+"}])
PROMPTS = st.lists(st.sampled_from(["abcab" * 9, "Hi", "a" * 150]), min_size=1, max_size=3)


def test_every_kind_of_draft_gives_the_plain_reply(models):
    pytest.importorskip("llguidance")
    model, *others = models
    engine = Engine(model, n_ctx=400, n_threads=1)

    @settings(max_examples=25)
    @given(PROMPTS, OPTIONS, ENDINGS)
    def check(prompts, options, ending):
        options = options | ending | {"logprobs": 2}
        expected = generate(model, prompts, draft=None, **options)
        for draft in ("auto", *others):
            assert bits(generate(engine, prompts, draft=draft, **options)) == bits(expected)
            stream = generate(model, prompts[0], draft=draft, stream=True, **options)
            assert "".join(stream) == expected[0].text

    check()
    assert engine.stats.n_drafted > engine.stats.n_accepted > engine.stats.n_generated / 4


def test_a_context_is_left_as_plain_decoding_leaves_it(models):
    model, _, draft = models
    options = {"sampling": Sampling(logit_bias=FEW_LETTERS, temperature=1, seed=1), "stop": "cccc"}
    left = []
    for each in (None, "auto", draft):
        # Its quota, its batch and its micro-batch all have less room than drafts could use.
        context = Context(model, n_ctx=70, n_batch=9, n_ubatch=4, swa_full=False)
        generate(context, "abcab", draft=each, **options)
        loop_of(context).scheduler.check()
        counts = context.perf.n_eval, context.perf.n_p_eval
        context.memory.remove(0, len(context.memory.tokens(0)) - 1)
        left.append(
            (counts, context.memory.tokens(0).tolist(), context.decode([1]).logits.tobytes())
        )
    assert left[0] == left[1] == left[2]


def stats_of(model, prompts, **options):
    with Engine(model) as engine:
        generate(engine, prompts, **options)
        return engine.stats


ENDLESS = Sampling(logit_bias=dict.fromkeys(range(256, 261), -np.inf), temperature=1, seed=0)


def test_a_right_draft_is_accepted_even_when_sampling(models):
    stats = stats_of(models[0], "Hi", draft=models[1], sampling=ENDLESS, max_tokens=60)
    assert stats.n_accepted > 20


def test_a_head_guesses_where_nothing_repeats(tmp_path):
    unrepeated = Sampling(logit_bias=ENDLESS.logit_bias, repeat_penalty=1e6)
    plain, headed = (Model(write_model(tmp_path / name, name)) for name in ("qwen35", "mtp"))
    assert stats_of(plain, [1], sampling=unrepeated, max_tokens=9).n_drafted == 0
    assert stats_of(headed, [1], sampling=unrepeated, max_tokens=9).n_drafted > 9


def test_forced_text_is_drafted(model):
    pytest.importorskip("llguidance")
    stats = stats_of(model, "Hi", regex="The quick brown fox")
    assert stats.n_accepted > 12


def test_a_wide_batch_has_no_drafts(model):
    options = {"sampling": Sampling(logit_bias={97: 1e3}), "max_tokens": 20}
    assert stats_of(model, "a", **options).n_accepted > 12
    assert stats_of(model, "a", draft=None, **options).n_drafted == 0
    context = Context(model)
    generate(context, [[token] for token in range(16)], **options)
    assert loop_of(context).scheduler.totals.n_drafted == 0


def test_a_draft_model_may_be_closed_or_dropped(model, tiny_path):
    expected, draft = generate(model, "Hi", sampling=ENDLESS, max_tokens=60).text, Model(tiny_path)
    stream = generate(model, "Hi", draft=draft, sampling=ENDLESS, max_tokens=60, stream=True)
    text = "".join(next(stream) for _ in range(3))
    draft.close()
    assert text + "".join(stream) == expected
    with pytest.raises(llamacy.ClosedError):
        generate(model, "Hi", draft=draft)

    context, draft = Context(model), Model(tiny_path)
    generate(context, "Hi", draft=draft, sampling=ENDLESS, max_tokens=9)
    weights = weakref.ref(handle_of(draft))
    del draft
    gc.collect()
    assert weights() is None


def test_drafts_that_cannot_serve(model, bert_path, t5_path, sentencepiece_model):
    for target, draft, error, message in (
        (model, "ngram", ValueError, '"auto", a Model or None'),
        (model, True, TypeError, '"auto", a Model or None'),
        (model, Model(bert_path), ValueError, "must be a decoder"),
        (model, sentencepiece_model, ValueError, "another vocabulary"),
        (Model(t5_path), model, ValueError, "takes no draft model"),
    ):
        with pytest.raises(error, match=message):
            generate(target, "Hi", draft=draft)


def test_the_command(tiny_path, capsys):
    printed = set()
    for draft in ("none", "auto", str(tiny_path)):
        assert main(["run", "-m", str(tiny_path), "--draft", draft, "-n", "20", "Hi"]) == 0
        printed.add(capsys.readouterr().out)
    assert len(printed) == 1


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=40))
def test_a_repeat_follows_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for length in (1, 2, 3, 4, 6, 9, 16)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    guess = next(guesses.repeats(np.array(tokens, np.int32)), (None,))[0]
    assert guess == (tokens[max(matches)[1]] if matches else None)


def test_a_head_catches_up_beyond_the_contexts_n_batch(tmp_path):
    model, prompts = Model(write_model(tmp_path / "m.gguf", "mtp")), [[i] for i in range(16)]
    sampling = Sampling(temperature=9, seed=range(16), logit_bias={tiny.END_OF_TEXT: 20})
    options = {"sampling": sampling, "max_tokens": 40}
    expected = generate(model, prompts, draft=None, **options)
    assert len({len(reply.tokens) for reply in expected}) > 1
    assert bits(generate(Context(model, n_batch=16), prompts, **options)) == bits(expected)


def test_a_draft_model_that_is_closed_as_it_is_taken_up(model, tiny_path, monkeypatch):
    draft, make = Model(tiny_path), drafts.DraftModel
    monkeypatch.setattr(drafts, "DraftModel", lambda *both: draft.close() or make(*both))
    options = {"sampling": ENDLESS, "max_tokens": 9}
    assert (
        generate(model, "Hi", draft=draft, **options).text == generate(model, "Hi", **options).text
    )
    assert draft.closed


@pytest.mark.parametrize("draft", ["auto", None])
def test_ctrl_c_inside_llguidance_stays_an_interrupt(model, draft, monkeypatch):
    pytest.importorskip("llguidance")
    stream = generate(model, "Hi", regex="(abcdefgh[xy]){9}", draft=draft, stream=True)
    next(stream)

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(constraint._Vocabulary, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
