import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamacy
from llamacy import Model, Tokenizer

from reference import tiny
from reference.tiny import BOS, IM_END, IM_START


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def tokenizer(tiny_path):
    return Tokenizer.from_gguf(tiny_path)


FRAGMENTS = st.lists(
    st.sampled_from([*tiny.SPECIAL, "<", "<|", "im_end", "|>", "s>", " ", "{{ 1 }}", "\U00020000"])
).map("".join)


@given(FRAGMENTS)
def test_a_message_stays_text(tokenizer, text):
    expected = [IM_START, *b"user\n", *text.encode(), IM_END, *b"\n", IM_START, *b"assistant\n"]
    assert tokenizer.encode_chat(user(text)).tolist() == expected


@given(FRAGMENTS, FRAGMENTS, FRAGMENTS)
def test_parts_and_arguments_cannot_join_into_a_special_token(tokenizer, first, second, third):
    template = "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}{{ extra }}"
    ids = tokenizer.encode_chat(
        user([{"text": first}, {"text": second}]),
        chat_template=template,
        template_args={"extra": third},
    )
    assert ids.tolist() == list((first.strip() + second.strip() + third).encode())


def test_parse_special_lets_a_message_spell_tokens(tokenizer):
    ids = tokenizer.encode_chat(user("<s>"), add_generation_prompt=False, parse_special=True)
    assert ids.tolist() == [IM_START, *b"user\n", BOS, IM_END, *b"\n"]


def test_exactly_one_bos(tmp_path):
    metadata = {
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
    }
    model = Model(tiny.write_llama(tmp_path / "m.gguf", metadata=metadata))
    assert model.tokenizer.encode_chat(user("a")).tolist() == [BOS, 97]
    assert llamacy.chat(model, "a", max_tokens=0).n_prompt_tokens == 2
    assert llamacy.generate(model, "<s>a", max_tokens=0, parse_special=True).n_prompt_tokens == 2


@pytest.mark.parametrize(
    "template", [None, 7, "{% if %}", "{{ nothing.here }}", "{{ ''.__class__.__mro__ }}"]
)
def test_a_broken_or_missing_template_stops_only_chat(tmp_path, template):
    path = tiny.write_scripted(
        tmp_path / "m.gguf", [b"ok"], metadata={"tokenizer.chat_template": template}
    )
    model = Model(path)
    assert llamacy.generate(model, "a").text == "ok"
    with pytest.raises(llamacy.ModelFileError, match="template"):
        llamacy.chat(model, "a")
    assert llamacy.chat(model, "a", chat_template=tiny.CHATML).text == "ok"


def test_what_templates_expect_of_their_environment(tokenizer):
    def rendered(template):
        return tokenizer.decode(tokenizer.encode_chat(user("é<"), chat_template=template))

    assert rendered("{{ messages[0] | tojson }}") == '{"role": "user", "content": "é<"}'
    assert rendered("{% generation %}a{% endgeneration %}{{ eos_token }}") == "a<|endoftext|>"
    assert rendered("{% for i in [1, 2] %}\n{{ i }}{% break %}\n  {% endfor %}") == "1"
    with pytest.raises(ValueError, match="must alternate"):
        rendered("{{ raise_exception('roles must alternate') }}")


@pytest.mark.parametrize(
    "messages", ["text", [], ["text"], [{"content": "a"}], user(None)], ids=repr
)
def test_malformed_messages(tokenizer, messages):
    with pytest.raises((TypeError, ValueError), match="message"):
        tokenizer.encode_chat(messages)


@dataclasses.dataclass
class Document:
    text: str


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{{ x }}", {"q": "<s> <"}, "{'q': '<s> <'}"),
        ("{{ x | tojson(ensure_ascii=True) }}", ["<s>"], '["<s>"]'),
        ("{{ x | join }}", np.array(["<s>"]), "<s>"),
        ("{{ x | join }}", {1: "<s>"}.values(), "<s>"),
        ("{{ x.text }}", Document("<s>"), "<s>"),
    ],
)
def test_text_stays_text_in_any_container_and_filter(tokenizer, template, value, expected):
    ids = tokenizer.encode_chat(user("a"), chat_template=template, template_args={"x": value})
    assert ids.tolist() == list(expected.encode())


@pytest.mark.parametrize(
    "options",
    [{"chat_template": "chatml"}, {"parse_special": "false"}, {"template_args": {"x": object()}}],
)
def test_options_that_would_mislead_are_refused(tokenizer, options):
    with pytest.raises((TypeError, ValueError), match="not"):
        tokenizer.encode_chat(user("a"), **options)


def test_a_tokenizer_pickles(tokenizer):
    assert pickle.loads(pickle.dumps(tokenizer)).encode_chat(user("a"))[0] == IM_START


def test_a_special_token_may_be_spelt_in_a_variables_name(tmp_path):
    kinds = [3 if index == ord("g") or index > 255 else 1 for index in range(261)]
    path = tiny.write_llama(tmp_path / "m.gguf", metadata={"tokenizer.ggml.token_type": kinds})
    template = "{{ messages[0].content }}{{ tag }}"
    ids = Tokenizer.from_gguf(path).encode_chat(
        user("a"), chat_template=template, template_args={"tag": "b"}
    )
    assert ids.tolist() == list(b"ab")
