"""The chat templates that llama.cpp ships, against transformers' rendering of them."""

import copy
import enum
import json
import os
from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import llamacy
from llamacy._support.settings import Settings
from llamacy.chat.options import ChatOptions
from llamacy.chat.templates import ChatTemplates
from llamacy.chat.tools import prepare_tools

utils = pytest.importorskip("transformers.utils.chat_template_utils")

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


class Unit(enum.Enum):
    METRES = "m"
    FEET = "ft"


def tide(port: str, hours: int = 0) -> float:
    """Gives the height of the tide.

    Args:
        port: The name of
            the port.
        hours: How far ahead.

    Returns:
        The height.
    """


def chart(
    a: list[int], b: Unit, c: Literal[1, "x"], d: str | int | None, e: dict[str, bool], f: str
):
    """Draws a chart.

    Args:
        a (list): One: or more.
        b: Two.
        c: Three.
        d: Four.
        e: Five.
        f: Six. (choices: ["x", "y"])
    """


def text_parts(messages):
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


TOOLS = [utils.get_json_schema(tide)]
PLAIN = [
    {"role": "user", "content": "Name a river."},
    {"role": "assistant", "content": "The Nile."},
    {"role": "user", "content": "And a port?"},
]
SYSTEM = [{"role": "system", "content": "Be brief."}, *PLAIN]
CALL = {
    "id": "abcdef123",
    "type": "function",
    "function": {"name": "tide", "arguments": {"port": "Hull"}},
}
RESULT = [
    PLAIN[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdef123", "name": "tide", "content": "4.5"},
]
OPENAI = copy.deepcopy(RESULT)
OPENAI[1] |= {"refusal": None, "audio": None}
OPENAI[1]["tool_calls"][0]["function"]["arguments"] = '{"port":"Hull"}'
del OPENAI[2]["name"]
# Each is what we are given, what transformers is given, and the tools.
CASES = {
    "plain": (PLAIN, PLAIN, None),
    "system": (SYSTEM, SYSTEM, None),
    "tools": (SYSTEM, SYSTEM, TOOLS),
    "tool result": (RESULT, RESULT, TOOLS),
    "OpenAI's tool result": (OPENAI, RESULT, TOOLS),
    "parts": (text_parts(SYSTEM), SYSTEM, None),
    "None": ([m | {"tool_calls": None, "name": None} for m in SYSTEM], SYSTEM, None),
}


def ours(template, messages, tools=None, **options):
    options = ChatOptions(chat_template=template, template_args={"tools": tools}, **options)
    text, unescape, _ = ChatTemplates(Settings({}), TOKENS, ["<s>"]).render(messages, options)
    return unescape(text)


def theirs(template, messages, tools=None, **options):
    try:
        options = {"add_generation_prompt": not options, **options, **TOKENS}
        rendered = utils.render_jinja_template(
            [copy.deepcopy(messages)], tools, None, template, **options
        )
    except Exception:
        return None
    return rendered[0][0]


@pytest.fixture(scope="module")
def templates():
    if not os.environ.get("LLAMACY_TEST_CONVERTER"):
        pytest.skip("LLAMACY_TEST_CONVERTER is not set")
    folder = Path(os.environ["LLAMACY_TEST_CONVERTER"]).parent / "models" / "templates"
    return {path.stem: path.read_text("utf-8") for path in sorted(folder.glob("*.jinja"))}


@pytest.mark.filterwarnings("ignore:the chat template does not show")
@pytest.mark.parametrize("case", CASES)
def test_we_render_what_transformers_does(templates, case):
    (given, plain, tools), counts = CASES[case], Counter()
    for name, template in templates.items():
        if (expected := theirs(template, plain, tools)) is None:
            counts["refused by transformers"] += 1
        elif (rendered := ours(template, given, tools)) == expected:
            counts["equal"] += 1
        else:
            # Such a template drops a call or a text, unless it is given another form.
            other = [m | {"content": None} if "tool_calls" in m else m for m in plain]
            as_text = json.dumps(other).replace('{"port": "Hull"}', json.dumps('{"port": "Hull"}'))
            forms = other, json.loads(as_text), given
            assert rendered in [theirs(template, form, tools) for form in forms], name
            assert "Hull" not in expected, name
            counts["equal to another form"] += 1
    print(case, dict(counts))
    assert counts["equal"] > 60


def test_a_final_message_is_continued_as_there(templates):
    n_equal = 0
    for name, template in templates.items():
        for text in ("The longest is", "The longest is "):
            chat = [PLAIN[0], {"role": "assistant", "content": text}]
            if expected := theirs(template, chat, continue_final_message=True):
                assert ours(template, chat, continue_final_message=True) == expected, name
                n_equal += 1
    assert n_equal > 120


@pytest.mark.filterwarnings("ignore:the chat template does not show")
def test_a_call_from_openais_client_is_shown_wherever_a_call_can_be(templates):
    chat = json.loads(json.dumps(OPENAI).replace("abcdef123", "call_Xy12345678901234"))
    chat[1]["content"] = None
    for name, template in templates.items():
        if "Hull" in (expected := theirs(template, RESULT, TOOLS) or ""):
            rendered = ours(template, chat, TOOLS)
            assert "Hull" in rendered, name
            assert rendered.count("None") <= expected.count("None"), name


def test_functions_are_described_as_there():
    described = prepare_tools([tide, chart])
    assert json.dumps(described) == json.dumps(list(map(utils.get_json_schema, (tide, chart))))
    with pytest.raises(TypeError, match="the argument x of the tool <lambda> needs a type hint"):
        prepare_tools([lambda x: x])


def test_a_chat_and_its_tools_from_a_parquet_file(templates, tmp_path):
    pandas, template = pytest.importorskip("pandas"), templates["Qwen-Qwen2.5-7B-Instruct"]
    other = copy.deepcopy(RESULT)
    other[1]["tool_calls"][0]["function"]["arguments"] = {"hours": 2}
    simple = {"type": "function", "function": {"name": "wait"}}
    table = pandas.DataFrame({"messages": [RESULT, other], "tools": [[simple], TOOLS]})
    table.to_parquet(tmp_path / "a.parquet")
    row = pandas.read_parquet(tmp_path / "a.parquet").iloc[0]
    assert isinstance(row.messages, np.ndarray)
    assert ours(template, row.messages, row.tools) == theirs(template, RESULT, [simple])


def test_a_callers_mistake_is_not_blamed_on_the_file(model):
    for messages, reason in (
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url; llamacy takes text"),
        ([{"role": "user", "content": None}], "no text"),
    ):
        with pytest.raises(ValueError, match=reason) as caught:
            llamacy.chat(model, messages)
        assert not isinstance(caught.value, llamacy.ModelFileError)


def test_the_options_of_chat(model):
    def prompt(*arguments, **options):
        context = llamacy.Context(model)
        llamacy.chat(context, *arguments, max_tokens=1, **options)
        return model.tokenizer.decode(context.memory.tokens(0))

    assert prompt(PLAIN, system="Be brief.") == prompt(SYSTEM) == prompt(np.array(SYSTEM))
    shared = [
        {"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]} for m in PLAIN
    ]
    assert prompt(shared) == prompt(PLAIN)
    assert prompt(PLAIN[:2], continue_final_message=True).endswith("assistant\nThe Nile.")
    with pytest.raises(ValueError, match="system message already"):
        prompt(SYSTEM, system="Hi")
    with pytest.raises(ValueError, match="does not show the model the tool tide"):
        prompt(PLAIN, tools=[tide])
