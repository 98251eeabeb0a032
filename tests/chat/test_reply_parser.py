"""Replies as each family's real template writes them, parsed back and held to their grammars."""

import functools
import os
import re
from itertools import zip_longest
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamacy
from llamacy._support.settings import Settings
from llamacy.chat.options import ChatOptions
from llamacy.chat.reply_formats import FORMATS, PLAIN, format_of
from llamacy.chat.reply_parser import ReplyParser
from llamacy.chat.templates import ChatTemplates
from llamacy.chat.tool_schemas import parameters_by_name
from llamacy.tasks.guide import Grammars, Guide, chat_rules

from reference import tiny

# Each template has its format, the text that ends a turn, and what else it can write.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": ("Qwen's JSON", "<|im_end|>", "several"),
    "Qwen-Qwen3-0.6B": ("Qwen's JSON", "<|im_end|>", "several reasoning"),
    "ibm-granite-granite-4.0": ("Qwen's JSON", "<|end_of_text|>", "several"),
    "Qwen3-Coder": ("Qwen's XML", "<|im_end|>", "several"),
    "Qwen3.5-4B": ("Qwen's XML", "<|im_end|>", "several reasoning"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("Qwen's XML", "<|im_end|>", "several reasoning"),
    "meta-llama-Llama-3.1-8B-Instruct": ("Llama 3", "<|eot_id|>", ""),
    "meta-llama-Llama-3.2-3B-Instruct": ("Llama 3", "<|eot_id|>", ""),
    "mistralai-Mistral-Nemo-Instruct-2407": ("Mistral Nemo", "</s>", "several"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("Mistral Small 3.2", "</s>", "several"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("Mistral 3", "</s>", "several reasoning"),
    "google-gemma-4-31B-it": ("Gemma 4", "<|tool_response>|<turn|>", "several reasoning"),
    "openai-gpt-oss-120b": ("gpt-oss", "<|call|>|<|return|>", "reasoning"),
    "ibm-granite-granite-3.3-2B-Instruct": ("Granite 3", "<|end_of_text|>", "several"),
    "NVIDIA-Nemotron-Nano-v2": ("Nemotron Nano 2", "\n<SPECIAL_12>|<SPECIAL_12>", "several"),
    "LFM2-8B-A1B": ("LFM2", "<|im_end|>", "several"),
    "LFM2.5-8B-A1B": ("LFM2", "<|im_end|>", "several reasoning"),
}


def tool(name, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    described = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": described}


def described(kind, **others):
    return {"type": kind, "description": "A value.", **others}


PLACE = {"lat": described("number"), "name": described("string")}
TOOLS = [
    tool(
        "book",
        ["city"],
        city=described("string"),
        guests=described("array", items={"type": "string"}),
        late=described("boolean"),
        nights=described("integer"),
        place=described("object", properties=PLACE, required=["lat"]),
        unit=described("string", enum=["m", "ft"]),
    ),
    tool("get_time", []),
]

# Spaces at either end of a text are no part of any format, and LFM's template escapes nothing.
WORDS = st.lists(
    st.sampled_from([*'ab é漢🙂\n"{}[]()<>,:=', "12", "true", "null"]), min_size=1, max_size=8
)
TEXT = WORDS.map(lambda words: "".join(words).strip()).filter(bool)
NUMBER = st.integers(-999, 999).map(lambda n: n / 8)
BOOKING = st.fixed_dictionaries(
    {"city": TEXT},
    optional={
        "guests": st.lists(TEXT, max_size=2),
        "late": st.booleans(),
        "nights": st.integers(-(10**12), 10**12),
        "place": st.fixed_dictionaries({"lat": NUMBER}, optional={"name": TEXT}),
        "unit": st.sampled_from(["m", "ft"]),
    },
)


def in_order(value):
    return {k: in_order(value[k]) for k in sorted(value)} if isinstance(value, dict) else value


CALL = st.tuples(st.just("book"), BOOKING.map(in_order)) | st.just(("get_time", {}))


@functools.cache
def source(name):
    folder = Path(os.environ.get("LLAMACY_TEST_CONVERTER", "")).parent / "models" / "templates"
    if not folder.exists():
        pytest.skip("LLAMACY_TEST_CONVERTER is not set")
    return (folder / f"{name}.jinja").read_text("utf-8")


def render(name, messages, **options):
    variables = {"enable_thinking": "reasoning" in TEMPLATES[name][2]}
    options = ChatOptions(chat_template=source(name), template_args=variables, **options)
    templates = ChatTemplates(Settings({}), {"bos_token": "<s>", "eos_token": "</s>"}, [])
    return templates.render(messages, options._replace(tools=TOOLS)).text


def written_reply(name, reasoning, content, calls):
    """Returns what follows the prompt in the template's text, and whether reasoning is open."""
    message = {"role": "assistant", "content": content}
    if reasoning and "Ministral" in name:
        thought = {"type": "thinking", "thinking": reasoning}
        message["content"] = [thought, {"type": "text", "text": content}]
    elif reasoning:
        message["reasoning_content"] = reasoning
    for index, (tool_name, arguments) in enumerate(calls):
        function = {"name": tool_name, "arguments": arguments}
        call = {"id": f"abcdefgh{index}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    question = [{"role": "user", "content": "Hello." + " /no_think" * ("Nano-v2" in name)}]
    prompt = render(name, question)
    whole = render(name, [*question, message], add_generation_prompt=False)
    start = next(at for at, pair in enumerate(zip_longest(prompt, whole)) if len(set(pair)) > 1)
    start -= whole[:start].endswith("<")  # The two may go on with different markers.
    ends = re.split(r"(?<=>)\|", TEMPLATES[name][1])
    text = whole[start:].partition(next(end for end in ends if end in whole[start:]))[0]
    return text, prompt[:start].rstrip().endswith(format_of(source(name)).opens)


def parsed(parser, pieces):
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    reasoning, content, calls = (
        [value for kind, value in parts if kind == wanted]
        for wanted in ("reasoning", "content", "call")
    )
    return "".join(reasoning), "".join(content), [(call.name, call.arguments) for call in calls]


def some_message(name, data):
    can = TEMPLATES[name][2]
    calls = data.draw(st.lists(CALL, max_size=3 if "several" in can else 1))
    reasoning = data.draw(TEXT | st.just("")) if "reasoning" in can else ""
    # Gemma's template keeps reasoning only before calls, and most keep no content beside them.
    reasoning = reasoning if calls or "gemma" not in name else ""
    return reasoning, "" if calls else data.draw(TEXT), calls


def test_every_format_has_a_real_template():
    assert {format for format, _, _ in TEMPLATES.values()} == set(FORMATS)
    for name, (format, _, _) in TEMPLATES.items():
        assert format_of(source(name)) is FORMATS[format], name


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=40)
@given(data=st.data())
def test_a_reply_cut_anywhere_parses_back(name, data):
    message = some_message(name, data)
    text, is_open = written_reply(name, *message)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=8)))
    some_pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    for pieces in ([text], some_pieces, text):
        parser = ReplyParser(format_of(source(name)), parameters_by_name(TOOLS), is_open)
        assert parsed(parser, pieces) == message, text


@pytest.fixture(scope="module")
def byte_model(tmp_path_factory):
    pytest.importorskip("llguidance")
    with llamacy.Model(tiny.write_llama(tmp_path_factory.mktemp("bytes") / "m.gguf")) as model:
        yield model


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_grammar_allows_what_the_template_writes(name, byte_model):
    rules = chat_rules(source(name), TOOLS, "auto", None, None)
    grammars = Grammars(byte_model, rules, None, None)

    @settings(max_examples=12)
    @given(data=st.data())
    def check(data):
        text, is_open = written_reply(name, *some_message(name, data))
        guide = Guide(grammars, ReplyParser(rules.format, rules.tools, is_open))
        for at, token in enumerate([*text.encode(), tiny.END_OF_TEXT]):
            allowed = guide.allowed()
            assert not allowed or allowed[token // 8] >> token % 8 & 1, (text, text.encode()[:at])
            if token == tiny.END_OF_TEXT or guide.advance(token):
                assert not text.encode()[at + 1 :].strip()
                break

    check()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Plain text. ", ("", "  Plain text. ", [])),
        ("Use <think> tags.", ("", "Use <think> tags.", [])),
        ("<think>\nCut short", ("Cut short", "", [])),
        ('<tool_call>\n{"name": "book", "argu', ("", '<tool_call>\n{"name": "book", "argu', [])),
        (
            'Now.\n<tool_call>{"name":"get_time","arguments":{}}</tool_call>\nDone.',
            ("", "Now.\nDone.", [("get_time", {})]),
        ),
        (
            '<tool_call>{"name": "book", "arguments": {"city": "</tool_call>"}}</tool_call>',
            ("", "", [("book", {"city": "</tool_call>"})]),
        ),
    ],
)
def test_odd_replies_lose_no_text(text, expected):
    for pieces in ([text], text):
        parser = ReplyParser(FORMATS["Qwen's JSON"], parameters_by_name(TOOLS))
        assert parsed(parser, pieces) == expected


def test_without_tools_nothing_is_a_call():
    text = '<tool_call>{"name": "book", "arguments": {}}</tool_call>'
    for format in (PLAIN, FORMATS["Qwen's JSON"]):
        assert parsed(ReplyParser(format, {}), text) == ("", text, [])
